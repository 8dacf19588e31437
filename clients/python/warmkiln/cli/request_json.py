"""JSON in any layout, and the cause if it is only nearly that."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from warmkiln.errors import InvalidArgumentError, quoted

_OBJECT = r"""\{\s*(["'“]|\w+\s*:|\}?$)"""  # and unlike {red|blue}
_STRING = r"""("([^"\\]|\\.)*"|'[^']*'|“[^”]*”)"""
_LIKE_AN_OBJECT = re.compile(_OBJECT)
_LIKE_A_LIST = re.compile(rf"\[\s*({_OBJECT}|{_STRING}\s*(,|\]?$))")  # and unlike [red] cat
_BRACKETS = re.compile(r"[\[\]{}][\[\]{},;\s]*")
_SPACE = re.compile(r"\s*")
_COMMENTS = "//", "/*", "#"


def is_like_an_object(line: str) -> bool:
    return bool(_LIKE_AN_OBJECT.match(line))


def is_meant_as_json(lines: Sequence[str]) -> bool:
    """Whether they are one JSON text, as against prompts with a line of JSON here and there."""
    others = [each for each in lines if not each.startswith(_COMMENTS)]
    return any(map(_is_a_part, others)) or (bool(others) and all(map(is_like_an_object, others)))


def _is_a_part(line: str) -> bool:
    """Of a list, or of an object over several lines."""
    if is_like_an_object(line):
        return line.count("{") > line.count("}") and not line.endswith("}")
    return bool(_LIKE_A_LIST.match(line) or _BRACKETS.fullmatch(line))


def values_in(text: str) -> Iterator[tuple[int, Any]]:
    """Each with the number of its first line."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    line = 1
    start = 0
    end = 0
    while (after := _past_space(text, end)) < len(text):
        line = line + text.count("\n", start, after)
        start = after
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = _outside_a_value(text, start) if error.pos == start else _cause(error)
            place = f"line {error.lineno}, column {error.colno}"
            raise InvalidArgumentError(f"{place}: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"line {line}: {_cause(error)}") from None
        yield line, value


def value_of(text: str, subject: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        place = f", at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InvalidArgumentError(f"{subject} is not valid JSON{place}: {_cause(error)}") from None


def _past_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two."""
    if len(made := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"an object has {quoted(name)} twice: keep one")
    return made


def _outside_a_value(text: str, at: int) -> str:
    if text.startswith(_COMMENTS, at):
        return "JSON has no comments: remove it"
    if text[at] == ",":
        return "there is a comma outside a list: remove it, or put all the items in [ ]"
    start = quoted(text[at : at + 100].partition("\n")[0], 40)
    return f"{start} is not JSON, and the rest of the file is: remove it, or put it in quotes"


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "its brackets are too deep"
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    before = error.doc[: error.pos].rstrip()
    rest = error.doc[error.pos :]
    if not rest.strip():
        return "it ends before its brackets are closed"
    if before.endswith(",") and rest[0] in "]}":
        return f"there is a comma before {rest[0]}: remove it"
    if rest.startswith(_COMMENTS):
        return "JSON has no comments: remove it"
    if rest[0] in "'“”" or "property name" in error.msg:
        return "a name or a text must be in straight double quotes"
    if rest.startswith(("True", "False", "None")):
        return "JSON writes true, false and null"
    if "',' delimiter" in error.msg:
        return "a comma is missing, or a quote inside a text lacks its backslash"
    return error.msg.removesuffix(" at").removesuffix(" starting").lower()
