"""Settings from three places: flags override WARMKILN_* variables, which override a TOML file."""

import argparse
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from warmkiln.credentials import read_tls
from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln.text_files import read_text
from warmkiln.transport import Tls
from warmkiln_hosting.addresses import split_address
from warmkiln_hosting.watched import Watched

CONFIG_VERSION = 1
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\ufeff]")
_MOST_ODD_SPACES = 1000
_MIN_SIZE = 1024  # below it, someone has left the unit out, and would have everything evicted
_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def _valid_address(address: str) -> str:
    split_address(address)
    return address


def _valid_collector(url: str) -> str:
    if not (match := re.fullmatch(r"https?://([^/@]+)/?", url)):
        raise ValueError("write it as http://HOST:PORT or https://HOST:PORT")
    split_address(match[1])
    return url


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
Number = Annotated[float, BeforeValidator(_not_a_boolean)]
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
    log_format: Literal["text", "json"] = Field(default="text", description="text or json")
    metrics_listen: Address | None = Field(
        default=None, description="HOST:PORT for /metrics, /livez and /readyz (default: none)"
    )
    otlp_endpoint: Annotated[str, AfterValidator(_valid_collector)] | None = Field(
        default=None, description="where traces go, by OTLP over gRPC: http://HOST:4317"
    )


class TlsSettings(BaseModel, frozen=True):
    tls_cert: File = Field(default=None, description="this server's certificate chain")
    tls_key: File = Field(default=None, description="its private key")
    tls_client_ca: File = Field(default=None, description="admit only clients that this CA signed")

    def tls(self) -> Watched[Tls] | None:
        files = self.tls_client_ca, self.tls_cert, self.tls_key
        if self.tls_client_ca and not self.tls_cert:
            raise InvalidArgumentError("--tls-client-ca needs TLS: add --tls-cert and --tls-key")
        flags = "--tls-client-ca", "--tls-cert", "--tls-key"
        return Watched(files, lambda: read_tls(*files, flags)) if any(files) else None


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
            table[name] = beside(path, table[name])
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


def _read_toml(path: Path) -> dict[str, Any]:
    """Editors and web pages put in spaces that TOML lacks. Only one that it stops at is changed."""
    lines = read_text(path, "--config").split("\n")
    mended = 0
    while True:
        try:
            return tomllib.loads("\n".join(lines))
        except tomllib.TOMLDecodeError as error:
            place = re.search(r"\(at line (\d+), column (\d+)\)$", str(error))
            row, column = (int(place[1]) - 1, int(place[2]) - 1) if place else (0, len(lines[0]))
            found = lines[row][column : column + 1]
            if not _ODD_SPACE.fullmatch(found) or mended == _MOST_ODD_SPACES:
                cause = f"; replace {found!a}" if not found.isascii() else ""
                raise InvalidArgumentError(f"{path} is not valid TOML: {error}{cause}") from None
        lines[row] = f"{lines[row][:column]} {lines[row][column + 1 :]}"
        mended = mended + 1


def beside(file: Path, value: object) -> object:
    """A path in a config file is relative to that file, wherever the server is started."""
    if isinstance(value, list):
        return [beside(file, each) for each in value]
    is_relative = isinstance(value, str) and value and not value.startswith("~")
    return file.parent / str(value) if is_relative else value


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
