"""The warm-up list: each entry is one Compile call, which the server makes before it is ready."""

import argparse
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from warmkiln import calls
from warmkiln.cli import arguments
from warmkiln.errors import WarmkilnError, quoted, suggestion
from warmkiln.v1.inference_pb2 import CompileRequest
from warmkiln_hosting.settings import Count, beside, problem_in
from warmkiln_service.config.forms import Names

MAX_ENTRIES = 256
_SHORT = re.compile(r"(?:([^:]+):)?([^:@]+)(?:@([0-9+]+))?")
_IMAGES = "init_image", "mask_image", "reference_images", "image"


def _size(value: object) -> tuple[int, int]:
    try:
        return arguments.size(str(value))
    except argparse.ArgumentTypeError as error:
        raise ValueError(str(error)) from None


def _several(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


_Sizes = tuple[Annotated[tuple[int, int], BeforeValidator(_size)], ...]


class Warmup(BaseModel, frozen=True):
    model: str = ""
    sizes: Annotated[_Sizes, BeforeValidator(_several)] = ()
    batch_sizes: Annotated[tuple[Count, ...], BeforeValidator(_several)] = ()
    guided: bool | None = None
    prompt_tokens: Count | None = None
    deep_cache: bool | None = None
    components: Names = Field(default_factory=tuple)
    requests: Annotated[tuple[dict[str, Any], ...], BeforeValidator(_several)] = ()
    profiles: Annotated[tuple[dict[str, Any], ...], BeforeValidator(_several)] = ()
    kinds: Annotated[tuple[dict[str, Any], ...], BeforeValidator(_several)] = ()

    @property
    def models(self) -> list[str]:
        """Those that it names. An empty name is the default's."""
        examples = *self.requests, *self.kinds
        refiners = (each.get("refiner") for each in examples)
        named = [each.get("model") if isinstance(each, dict) else each for each in refiners]
        named += (each.get("model") for each in examples)
        own = [] if self.kinds and all(e.get("model") for e in examples) else [self.model]
        return [*own, *(each for each in named if each and isinstance(each, str))]

    def request(self) -> CompileRequest:
        options: Any = self.model_dump(exclude={"sizes", "batch_sizes"})
        return calls.compile_request(self.sizes, self.batch_sizes, options)


def with_paths_beside(file: Path, value: Any) -> Any:
    """An example's images are relative to the config file, as its other paths are."""
    if isinstance(value, list):
        return [with_paths_beside(file, each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _paths(file, each) if key in _IMAGES else with_paths_beside(file, each)
        for key, each in value.items()
    }


def _paths(file: Path, value: Any) -> Any:
    return (
        [beside(file, each) for each in value] if isinstance(value, list) else beside(file, value)
    )


def _entries(value: Any) -> list[Warmup]:
    given: Any = _several(
        list(filter(str.strip, value.split(","))) if isinstance(value, str) else value
    )
    if len(given) > MAX_ENTRIES:
        raise ValueError(f"give at most {MAX_ENTRIES} entries")
    entries = []
    for index, each in enumerate(given):
        try:
            entries.append(_entry(each))
        except ValidationError as error:
            raise ValueError(
                f"entry {index}, {error.errors()[0]['loc'][0]}: {problem_in(error)}"
            ) from None
        except (ValueError, WarmkilnError) as error:
            raise ValueError(f"entry {index}: {error}") from None
    return entries


def _entry(given: object) -> Warmup:
    if isinstance(given, str) and (short := _SHORT.fullmatch(given.strip())):
        batches = short[3].split("+") if short[3] else []
        given = {"model": short[1] or "", "sizes": short[2], "batch_sizes": batches}
    if not isinstance(given, dict | Warmup):
        raise ValueError(f"write {quoted(str(given))} as a table, or as MODEL:512x512@1+2+4")
    for key in given if isinstance(given, dict) else ():
        if key not in Warmup.model_fields:
            raise ValueError(f"unknown key {quoted(key)}; {suggestion(key, Warmup.model_fields)}")
    entry = Warmup.model_validate(given)
    entry.request()  # so that a bad one is reported before models load
    return entry


Warmups = Annotated[tuple[Warmup, ...], BeforeValidator(_entries)]
