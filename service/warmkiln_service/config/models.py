"""What an operator can set for each model, and how those settings are written."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints, ValidationError

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln_hosting.settings import Count, problem_in
from warmkiln_service.config.forms import Names
from warmkiln_service.config.memory import OffloadSettings
from warmkiln_service.config.recipe import Precision

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
MAX_GUIDANCE_SCALE = 100
MAX_MASK_BLUR = 256
MIN_FLOW_SHIFT, MAX_FLOW_SHIFT = 0.01, 100
MIN_FPS, MAX_FPS = 1, 120
Spacing = Literal["leading", "trailing", "linspace", "simple"]
TEXT_ENCODERS = "text_encoder", "text_encoder_2", "text_encoder_3"
TOKENIZERS = "tokenizer", "tokenizer_2", "tokenizer_3"
VIDEO_FILES = "transformer_2", "image_encoder"
_PLACES = ("source", "config", "prior", "vae", *VIDEO_FILES, *TEXT_ENCODERS, *TOKENIZERS)


def _for_every_component(value: object) -> object:
    return {"default": value} if isinstance(value, str) else value


class RequestDefaults(BaseModel, frozen=True):
    width: Count | None = None
    height: Count | None = None
    steps: Count | None = None
    guidance_scale: float | None = Field(None, ge=-MAX_GUIDANCE_SCALE, le=MAX_GUIDANCE_SCALE)
    scheduler: str | None = None
    negative_prompt: str | None = None
    clip_skip: int | None = Field(None, ge=0)
    prior_steps: Count | None = None
    keep_unmasked: bool | None = None
    mask_blur: int | None = Field(None, ge=0, le=MAX_MASK_BLUR)
    timestep_spacing: Spacing | None = None
    guidance_rescale: float | None = Field(None, ge=0, le=1)
    flow_shift: float | None = Field(None, ge=MIN_FLOW_SHIFT, le=MAX_FLOW_SHIFT)
    frames: Count | None = None
    fps: float | None = Field(None, ge=MIN_FPS, le=MAX_FPS)
    guidance_scale_2: float | None = Field(None, ge=-MAX_GUIDANCE_SCALE, le=MAX_GUIDANCE_SCALE)


class ModelSettings(OffloadSettings, frozen=True):
    source: str
    revision: str = ""
    variant: str = Field(default="", pattern=r"^\w*$")
    config: str = ""  # for a single file
    prior: str = ""
    vae: str = ""
    # Files in place of the model's own weights.
    text_encoder: str = ""
    text_encoder_2: str = ""
    text_encoder_3: str = ""
    # Further files of a Wan that is a single file.
    transformer_2: str = ""
    image_encoder: str = ""
    # Folders or hub ids.
    tokenizer: str = ""
    tokenizer_2: str = ""
    tokenizer_3: str = ""
    # Which published model a single file is.
    flavor: Annotated[str, StringConstraints(to_lower=True, max_length=64)] = ""
    prediction_type: Literal["epsilon", "v_prediction"] | None = None
    distilled: bool | None = None
    # These are the server's own unless they are set.
    safety_checker: bool | None = None
    partial_loras: bool | None = None
    preview_vae: str = ""
    backend: str = ""
    components: Names | None = None
    precision: Annotated[
        dict[str, Literal["auto", Precision]], BeforeValidator(_for_every_component)
    ] = Field(default_factory=dict)
    defaults: RequestDefaults = Field(default_factory=lambda: RequestDefaults.model_validate({}))


Entry = str | ModelSettings  # a source alone, or with more


def in_full(entry: Entry) -> ModelSettings:
    return ModelSettings(source=entry) if isinstance(entry, str) else entry


def from_pairs(pairs: Iterable[str], origin: str, things: str) -> dict[str, str]:
    named: dict[str, str] = {}
    for pair in pairs:
        name, equals, source = (piece.strip() for piece in pair.partition("="))
        if not equals:
            if not NAME.fullmatch(name):
                raise InvalidArgumentError(
                    f"{origin}: {quoted(pair)} needs a name for callers to use: write NAME=SOURCE"
                )
            source = name
        if name in named:
            raise InvalidArgumentError(
                f"{origin}: two {things} are named {quoted(name)}: rename one"
            )
        named[name] = source
    return named


def from_tables(tables: object, file: Path, things: str) -> dict[str, Entry]:
    """Only a model takes more than a source."""
    shape = f'write each one as [{things}.NAME] with source = "SOURCE"'
    if not isinstance(tables, dict):
        raise InvalidArgumentError(f"{file}: {shape}")
    entries = {}
    for name, given in tables.items():
        table = dict(given) if isinstance(given, dict) else {"source": given}
        known = ModelSettings.model_fields if things == "models" else ["source"]
        for key, value in table.items():
            if key not in known:
                is_dotted = isinstance(value, dict) and "source" not in table
                dotted = f'a name with a dot needs quotes: [{things}."{name}.{key}"]'
                advice = dotted if is_dotted else suggestion(key, known)
                raise InvalidArgumentError(
                    f"{file}: unknown key {quoted(key)} in {things}.{name}; {advice}"
                )
        if not isinstance(table.get("source"), str):
            raise InvalidArgumentError(f"{file}: {things}.{name} has no source: {shape}")
        for key in _PLACES:
            if isinstance(place := table.get(key), str):
                table[key] = beside(file, place.strip(), is_a_path=things == "loras")
        entries[name] = _entry(table, f"{file}: {things}.{name}")
    return entries


def with_changes(models: Mapping[str, Entry], changes: Iterable[str]) -> dict[str, Entry]:
    """Each change is NAME.KEY=VALUE."""
    changed = dict(models)
    for change in changes:
        path, equals, value = (piece.strip() for piece in change.partition("="))
        name = max((each for each in models if path.startswith(f"{each}.")), key=len, default="")
        if not equals or not name:
            raise InvalidArgumentError(
                f"--model-setting: write {quoted(change)} as NAME.KEY=VALUE, "
                f"where NAME is one of {', '.join(models)}"
            )
        table = in_full(changed[name]).model_dump(exclude_unset=True)
        key, _, inner = path.removeprefix(f"{name}.").partition(".")
        if key not in ModelSettings.model_fields:
            advice = suggestion(key, ModelSettings.model_fields)
            raise InvalidArgumentError(f"--model-setting: unknown key {quoted(key)}; {advice}")
        held = table.get(key)
        table[key] = {**(held if isinstance(held, dict) else {}), inner: value} if inner else value
        changed[name] = _entry(table, f"--model-setting: {name}")
    return changed


def _entry(table: Mapping[str, Any], origin: str) -> Entry:
    defaults = table.get("defaults")
    for key in defaults if isinstance(defaults, dict) else ():
        if key not in RequestDefaults.model_fields:
            advice = suggestion(key, RequestDefaults.model_fields)
            raise InvalidArgumentError(
                f"{origin}.defaults has the unknown key {quoted(key)}; {advice}"
            )
    try:
        settings = ModelSettings.model_validate(table)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InvalidArgumentError(f"{origin}.{quoted(place)[1:-1]}: {problem_in(error)}") from None
    return settings if len(table) > 1 else settings.source


def beside(file: Path, source: str, is_a_path: bool) -> str:
    """A folder in a config file is relative to that file, wherever the server is started."""
    if source in ("", "demo") or source.startswith("~"):
        return source
    nearby = os.path.join(file.parent, source)  # noqa: PTH118 - Path would drop a leading "./"
    return nearby if is_a_path or source.startswith(".") or os.path.lexists(nearby) else source
