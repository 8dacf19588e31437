"""Settings from three places: flags override WARMKILN_* variables, which override a TOML file."""

import argparse
import codecs
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln_cache.hosting.server import split_address

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 1 << 20


def _valid_address(address: str) -> str:
    split_address(address)
    return address


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("give a number, not true or false")
    return value


def _not_empty(value: object) -> object:
    if value == "":
        raise ValueError("give a folder, or leave the setting out")
    return value


Address = Annotated[str, AfterValidator(_valid_address)]
Count = Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=1, le=1 << 62)]
Folder = Annotated[
    Path, BeforeValidator(_not_empty), AfterValidator(lambda path: path.expanduser().absolute())
]


class ServerSettings(BaseModel, frozen=True):
    data_dir: Folder = Field(
        default_factory=lambda: platformdirs.user_cache_path("warmkiln"),
        description="where all state is kept (default: the user's cache directory)",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="debug, info, warning or error"
    )


SettingsT = TypeVar("SettingsT", bound=ServerSettings)
Layer = dict[str, tuple[Any, str]]  # a setting's name -> its value, and where that was given


def add_flags(parser: argparse.ArgumentParser, kind: type[ServerSettings]) -> None:
    """A flag for each setting that has a description."""
    for name, field in kind.model_fields.items():
        if field.description:
            shown = field.default is not None and field.default_factory is None
            meaning = field.description + (f" (default: {field.default})" if shown else "")
            parser.add_argument(_flag(name), metavar=name.split("_")[-1].upper(), help=meaning)


def from_flags(kind: type[ServerSettings], given: argparse.Namespace) -> Layer:
    values = {name: getattr(given, name, None) for name in kind.model_fields}
    return {name: (value, _flag(name)) for name, value in values.items() if value is not None}


def from_environment(
    kind: type[ServerSettings], prefix: str, environment: Mapping[str, str]
) -> Layer:
    # An unknown variable is no error: Kubernetes sets WARMKILN_* ones for a Service of that name.
    variables = {name: prefix + name.upper() for name in kind.model_fields}
    return {
        name: (environment[variable].strip(), variable)
        for name, variable in variables.items()
        if environment.get(variable, "").strip()
    }


def from_file(kind: type[ServerSettings], path: Path) -> Layer:
    table = _read_toml(path)
    version = table.pop("version", CONFIG_VERSION)
    if str(version) != str(CONFIG_VERSION):
        raise InvalidArgumentError(
            f"{path} has version {version!r}, and this warmkiln reads {CONFIG_VERSION}: "
            f"upgrade warmkiln, or write `version = {CONFIG_VERSION}`"
        )
    for name in table:
        if name not in kind.model_fields:
            raise InvalidArgumentError(
                f"{path}: unknown key {quoted(name)}; {suggestion(name, kind.model_fields)}"
            )
    if isinstance(folder := table.get("data_dir"), str) and folder:
        table["data_dir"] = path.parent / Path(folder).expanduser()
    return {name: (value, f"{name} in {path}") for name, value in table.items()}


def resolve(kind: type[SettingsT], *layers: Layer) -> SettingsT:
    """Later layers win."""
    merged = {name: entry for layer in layers for name, entry in layer.items()}
    try:
        return kind.model_validate({name: value for name, (value, _) in merged.items()})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if first["type"] == "value_error":
            problem = first["msg"].removeprefix("Value error, ")
        else:
            problem = f"{first['msg'].replace('Input', 'it')}, not {quoted(str(first['input']))}"
        raise InvalidArgumentError(f"{merged[name][1]}: {problem}", field=name) from None


def decode_text(data: bytes) -> str:
    """Windows editors add a byte order mark, and PowerShell writes UTF-16."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise InvalidArgumentError(f"{path} is over 1 MiB: give --config a TOML file")
        return tomllib.loads(decode_text(data).replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot read {path}: {error.strerror}; check --config"
        ) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"{path}, line {line}, is not UTF-8: save it as that") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgumentError(f"{path} is not valid TOML: {error}") from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
