"""Settings from three places: flags override WARMKILN_* variables, which override a TOML file."""

import argparse
import codecs
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln_cache.hosting.server import split_address

CONFIG_VERSION = 1
MAX_TEXT_FILE_BYTES = 1 << 20
_MIN_SIZE = 1024  # below it, someone has left the unit out, and would have everything evicted
_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def _valid_address(address: str) -> str:
    split_address(address)
    return address


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("give a number, not true or false")
    return value


def _not_empty(value: object) -> object:
    if value == "":
        raise ValueError("give a path, or leave the setting out")
    return value


def _absolute(path: Path | None) -> Path | None:
    try:
        return path and path.expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{quoted(str(path))} starts with an unknown user's home") from None


def _all_absolute(paths: tuple[Path, ...]) -> tuple[Path | None, ...]:
    return tuple(map(_absolute, paths))


def _as_tuple(value: object) -> object:
    return (value,) if isinstance(value, str | Path) else value


def _in_bytes(value: object) -> int:
    match = _SIZE.fullmatch(str(value).strip())
    size = 0
    if match:
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if not _MIN_SIZE <= size <= 1 << 62:
        raise ValueError(f"{quoted(str(value))} is not a size of 1KiB or more, such as 20GiB")
    return size


Address = Annotated[str, AfterValidator(_valid_address)]
Count = Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=1, le=1 << 62)]
Size = Annotated[int, BeforeValidator(_in_bytes)]
Folder = Annotated[Path, BeforeValidator(_not_empty), AfterValidator(_absolute)]
File = Annotated[Path | None, BeforeValidator(_not_empty), AfterValidator(_absolute)]
Files = Annotated[tuple[Path, ...], BeforeValidator(_as_tuple), AfterValidator(_all_absolute)]
_SEVERAL_PATHS = tuple[Path, ...]
_PATHS = (Path, Path | None, _SEVERAL_PATHS)


class ServerSettings(BaseModel, frozen=True):
    data_dir: Folder = Field(
        default_factory=lambda: platformdirs.user_cache_path("warmkiln"),
        description="where all state is kept (default: the user's cache directory)",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="debug, info, warning or error"
    )


SettingsT = TypeVar("SettingsT", bound=BaseModel)
Layer = dict[str, tuple[Any, str]]  # a setting's name -> its value, and where that was given


def add_flags(
    parser: argparse.ArgumentParser, kind: type[BaseModel], leave_out: Collection[str] = ()
) -> None:
    """A flag for each setting that has a description."""
    for name, field in kind.model_fields.items():
        if not field.description or name in leave_out:
            continue
        if field.annotation is bool:
            action = argparse.BooleanOptionalAction
            parser.add_argument(_flag(name), action=action, help=field.description)
            continue
        shown = field.default is not None and field.default_factory is None
        is_file = field.annotation in _PATHS and field.annotation is not Path
        parser.add_argument(
            _flag(name),
            action="append" if field.annotation == _SEVERAL_PATHS else "store",
            metavar="FILE"
            if is_file and not name.endswith("_dir")
            else name.split("_")[-1].upper(),
            help=field.description + (f" (default: {field.default})" if shown else ""),
        )


def from_flags(kind: type[BaseModel], given: argparse.Namespace) -> Layer:
    values = {name: getattr(given, name, None) for name in kind.model_fields}
    return {name: (value, _flag(name)) for name, value in values.items() if value is not None}


def from_environment(kind: type[BaseModel], prefix: str, environment: Mapping[str, str]) -> Layer:
    # An unknown variable is no error: Kubernetes sets WARMKILN_* ones for a Service of that name.
    variables = {name: prefix + name.upper() for name in kind.model_fields}
    return {
        name: (environment[variable].strip(), variable)
        for name, variable in variables.items()
        if environment.get(variable, "").strip()
    }


def from_file(kind: type[BaseModel], path: Path) -> Layer:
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
        if kind.model_fields[name].annotation in _PATHS:
            table[name] = _beside(path, table[name])
    return {name: (value, f"{name} in {path}") for name, value in table.items()}


def resolve(kind: type[SettingsT], *layers: Layer) -> SettingsT:
    """Later layers win."""
    merged = {name: entry for layer in layers for name, entry in layer.items()}
    try:
        return kind.model_validate({name: value for name, (value, _) in merged.items()})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise InvalidArgumentError(f"{merged[name][1]}: {problem_in(error)}", field=name) from None


def problem_in(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "value_error":
        return first["msg"].removeprefix("Value error, ")
    return f"{first['msg'].replace('Input', 'it')}, not {quoted(str(first['input']))}"


def decode_text(data: bytes) -> str:
    """Windows editors add a byte order mark, and PowerShell writes UTF-16."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig")


def read_text(path: Path, flag: str) -> str:
    """A small file that someone wrote, with every line ending as \\n."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_FILE_BYTES + 1)
        if len(data) > MAX_TEXT_FILE_BYTES:
            raise InvalidArgumentError(f"{path} is over 1 MiB: check {flag}")
        return decode_text(data).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}; check {flag}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"{path}, line {line}, is not UTF-8: save it as that") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, "--config"))
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgumentError(f"{path} is not valid TOML: {error}") from None


def _beside(file: Path, value: object) -> object:
    """A path in a config file is relative to that file, wherever the server is started."""
    if isinstance(value, list):
        return [_beside(file, each) for each in value]
    is_relative = isinstance(value, str) and value and not value.startswith("~")
    return file.parent / str(value) if is_relative else value


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
