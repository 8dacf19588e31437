"""A request's body, as JSON or as a form, in the shape that JSON has."""

import json
import re
import sys
from collections.abc import Iterable
from typing import Any

from starlette.requests import Request

from warmkiln.errors import InvalidArgumentError, quoted

MAX_FILES, MAX_FIELDS = 64, 256
_FORMS = "multipart/form-data"
# OpenAI's clients flatten a list of objects into parts such as loras[][name].
_PART_NAME = re.compile(r"(?P<name>[^\[]+)(?P<list>\[\])?(?:\[(?P<key>[^\[\]]+)\])?")


async def read_body(caller: Request) -> dict[str, Any]:
    """A file is bytes."""
    if caller.headers.get("content-type", "").startswith(_FORMS):
        # A part may be a data URL. The body as a whole has its limit already.
        limits = {"max_files": MAX_FILES, "max_fields": MAX_FIELDS, "max_part_size": sys.maxsize}
        async with caller.form(**limits) as form:
            parts = form.multi_items()
            return _nested([(k, v if isinstance(v, str) else await v.read()) for k, v in parts])
    try:
        given = json.loads(await caller.body())
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise InvalidArgumentError(
            f'send a JSON object, such as {{"prompt": "a red circle"}}, or {_FORMS}'
        )
    return given


def _nested(parts: Iterable[tuple[str, object]]) -> dict[str, Any]:
    columns: dict[str, dict[str | None, list[object]]] = {}  # by name, and then by key
    lists = set[str]()
    for part, value in parts:
        if not (match := _PART_NAME.fullmatch(part)):
            raise InvalidArgumentError(
                f"the form has a part {quoted(part)}: name it as in image[] or loras[][name]"
            )
        columns.setdefault(match["name"], {}).setdefault(match["key"], []).append(value)
        if match["list"]:
            lists.add(match["name"])
    items = {name: _items(name, each) for name, each in columns.items()}
    return {name: each if name in lists or each[1:] else each[0] for name, each in items.items()}


def _items(name: str, columns: dict[str | None, list[object]]) -> list[object]:
    plain = columns.pop(None, [])
    if len({len(each) for each in columns.values()}) > 1:
        raise InvalidArgumentError(
            f"a form does not show which item of {quoted(name)} a value is for: "
            "give all the same keys, or send the list as JSON text",
            field=name,
        )
    rows = zip(*columns.values(), strict=True)
    return [*plain, *(dict(zip(columns, row, strict=True)) for row in rows)]
