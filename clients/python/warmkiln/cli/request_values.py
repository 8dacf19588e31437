"""A request's values as files have them: numbers in quotes, 4.0 for 4, and images by name."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from warmkiln.cli.arguments import NUMBER
from warmkiln.errors import InvalidArgumentError, quoted
from warmkiln.v1.inference_pb2 import GenerateRequest

FIELDS: Mapping[str, Any] = MappingProxyType(dict(GenerateRequest.DESCRIPTOR.fields_by_name))
# 1.000 and 1,000 may mean a thousand, and a spreadsheet's 1.23E+11 has lost a seed's digits.
_WHOLE = re.compile(r"([+-]?[0-9]{1,20})(?:[.,]0{1,2})?")
_DECIMAL = re.compile(rf"{NUMBER}(?:e[+-]?[0-9]+)?|[+-]?[0-9]+,[0-9]{{1,2}}", re.IGNORECASE)
_EXACT_BELOW = 2**53
_YES, _NO = ("true", "yes"), ("false", "no")


def typed(
    given: Mapping[str, object], folder: Path, fields: Mapping[str, Any] = FIELDS, path: str = ""
) -> dict[str, Any]:
    """As the client takes them. An unknown name is left for it to refuse."""
    return {
        name: _typed(fields[name], each, folder, path + name) if name in fields else each
        for name, each in given.items()
    }


def whole_number(name: str, given: object) -> int:
    if isinstance(given, str) and (match := _WHOLE.fullmatch(given.strip())):
        return int(match[1])
    if isinstance(given, float) and given.is_integer() and abs(given) < _EXACT_BELOW:
        return int(given)
    if isinstance(given, int) and not isinstance(given, bool):
        return given
    raise _misfit(name, given, "a whole number in plain digits, such as 20")


def number(name: str, given: object) -> float:
    if isinstance(given, str) and _DECIMAL.fullmatch(given.strip()):
        return float(given.replace(",", "."))
    if isinstance(given, int | float) and not isinstance(given, bool) and abs(given) < _EXACT_BELOW:
        return given
    raise _misfit(name, given, "a number, such as 7.5")


def text(name: str, given: object) -> str:
    if not isinstance(given, str):
        raise _misfit(name, given, "text, in quotes")
    if "\0" in given:
        raise InvalidArgumentError(f"{name} has a NUL character: remove it", field=name)
    if "\ufffd" in given:
        raise InvalidArgumentError("it is not UTF-8: save the file as that", field=name)
    return given


def _typed(field: Any, given: object, folder: Path, path: str) -> object:
    if field.is_repeated and isinstance(given, list):
        return [_one(field, each, folder, f"{path}[{at}]") for at, each in enumerate(given)]
    return None if given is None else _one(field, given, folder, path)


def _one(field: Any, given: object, folder: Path, path: str) -> object:
    if field.message_type:
        if isinstance(given, dict):
            return typed(given, folder, dict(field.message_type.fields_by_name), f"{path}.")
        if field.name == "hires" and isinstance(given, str) and given:
            return _switch(path, given) if given.isalpha() else number(path, given)
        return given
    if field.type == field.TYPE_BYTES:
        return folder / name if (name := text(path, given)) else None
    if field.type == field.TYPE_STRING:
        return text(path, given)
    if field.type == field.TYPE_BOOL:
        return _switch(path, given)
    if field.type == field.TYPE_DOUBLE:
        return number(path, given)
    return given if field.enum_type else whole_number(path, given)


def _switch(name: str, given: object) -> bool:
    word = str(given).strip().lower()
    if word not in (*_YES, *_NO, "1", "0"):
        raise _misfit(name, given, "true or false")
    return word in (*_YES, "1")


def _misfit(name: str, given: object, wanted: str) -> InvalidArgumentError:
    shown = quoted(given) if isinstance(given, str) else json.dumps(given)[:80]
    return InvalidArgumentError(f"{name} is {shown}, and must be {wanted}", field=name)
