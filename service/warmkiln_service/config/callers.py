"""Named callers: their shares, their limits, and what each is granted."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln_hosting.settings import Count, Folder, Number, Size, beside, problem_in

MAX_CALLERS, MAX_PATTERNS = 1024, 1024
_LONGEST_NAME, _LONGEST_PATTERN = 63, 1024


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _as_patterns(value: object) -> object:
    if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
        raise ValueError('give a list of patterns, such as ["sdxl", "acme/*"]')
    if len(value) > MAX_PATTERNS:
        raise ValueError(f"give at most {MAX_PATTERNS} patterns")
    for each in value:
        if not 0 < len(each.strip()) <= _LONGEST_PATTERN:
            raise ValueError(f"a pattern has 1 to {_LONGEST_PATTERN} characters")
    return tuple(_composed(each.strip()) for each in value)


Patterns = Annotated[tuple[str, ...], BeforeValidator(_as_patterns)]


class CallerSettings(BaseModel, frozen=True, extra="forbid"):
    token_file: Folder
    weight: Annotated[Number, Field(ge=0.001, le=1_000_000)] = 1
    max_requests: Count | None = None
    device_seconds_per_hour: Annotated[Number, Field(gt=0, le=1e9)] | None = None
    max_waiting_jobs: Count | None = None  # unset, these two are the server's
    max_stored_size: Size | None = None
    models: Patterns = ()
    loras: Patterns = ()
    embeddings: Patterns = ()
    add_ons: Patterns = ()


@dataclass(frozen=True)
class Grant:
    """The names of one kind that one caller may see."""

    caller: str
    patterns: tuple[str, ...]

    def __contains__(self, name: object) -> bool:
        name = _composed(str(name))
        # A file's name often has brackets, so one that is written out in full is granted too.
        return any(name == each or fnmatchcase(name, each) for each in self.patterns)


@dataclass(frozen=True)
class Caller:
    """With no name, it is the operator, or everyone on a server that has no callers."""

    name: str = ""
    settings: CallerSettings | None = None

    @property
    def weight(self) -> float:
        return self.settings.weight if self.settings else 1

    def grant(self, kind: str) -> Grant:
        """`kind` is one of the four lists."""
        return Grant(self.name, getattr(self.settings, kind) if self.settings else ("*",))


ANYONE = Caller()


def _as_callers(tables: object) -> object:
    if not isinstance(tables, Mapping):
        raise ValueError("write each as a table [callers.NAME], in the config file")
    if len(tables) > MAX_CALLERS:
        raise ValueError(f"name at most {MAX_CALLERS} callers")
    return {name: _as_caller(name, table) for name, table in tables.items()}


def _as_caller(name: str, table: object) -> CallerSettings:
    if not (name.isprintable() and name == name.strip() and 0 < len(name) <= _LONGEST_NAME):
        raise ValueError(
            f"the name {quoted(name)} must be 1 to {_LONGEST_NAME} printable characters, "
            "with no space at either end"
        )
    if not isinstance(table, Mapping):
        raise ValueError(f"write {name} as a table [callers.NAME], with a token_file")
    for key, value in table.items():
        if key not in CallerSettings.model_fields:
            dotted = f'a name with a dot needs quotes: [callers."{name}.{key}"]'
            known = suggestion(key, CallerSettings.model_fields)
            advice = dotted if isinstance(value, Mapping) else known
            raise ValueError(f"{name} has the unknown key {quoted(key)}; {advice}")
    if "token_file" not in table:
        raise ValueError(f"{name} has no token_file: give it one")
    try:
        return CallerSettings.model_validate(table)
    except ValidationError as error:
        raise ValueError(f"{name}.{error.errors()[0]['loc'][0]}: {problem_in(error)}") from None


CallerTables = Annotated[dict[str, CallerSettings], BeforeValidator(_as_callers)]


def callers_in(file: Path, tables: Any) -> Any:
    """With their token files beside it. What has the wrong form stays, for its check to refuse."""
    if tables == {}:  # as a template with no customers gives
        raise InvalidArgumentError(
            f"{file}: [callers] is empty, which would let anyone in: name one, or leave it out"
        )
    for table in tables.values() if isinstance(tables, dict) else ():
        if isinstance(table, dict) and "token_file" in table:
            table["token_file"] = beside(file, table["token_file"])
    return tables
