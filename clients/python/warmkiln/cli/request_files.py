"""A file of many requests: lines of prompts, JSON, or a table.

A fault that could make other lines be misread refuses the file. Any other fails only its entry.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmkiln.cli import arguments, infotext, request_json, request_tables, request_values
from warmkiln.errors import InvalidArgumentError
from warmkiln.text_files import decode_text

_JSON_ENDINGS, _TABLE_ENDINGS = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")


@dataclass(frozen=True)
class Entry:
    place: str  # for messages
    given: object  # a prompt, a request's fields, or the error that reading them gave
    folder: Path  # where its images are

    def fields(self) -> dict[str, Any]:
        if isinstance(self.given, InvalidArgumentError):
            raise self.given
        given = {"prompt": self.given} if isinstance(self.given, str) else self.given
        if not isinstance(given, dict):
            raise InvalidArgumentError("it must be a prompt, or an object of a request's fields")
        return request_values.typed(given, self.folder)


def read_entries(source: str) -> list[Entry]:
    """A dash is standard input."""
    path = Path(source)
    text = decode_text(arguments.read_input("--from", source), "replace")
    try:
        entries = [Entry(*each, path.parent) for each in _requests(text, path.suffix.lower())]
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{arguments.input_name(source)}: {error}") from None
    if not entries:
        raise InvalidArgumentError(f"{arguments.input_name(source)} has no prompts: check --from")
    return entries


def _requests(text: str, ending: str) -> Iterator[tuple[str, object]]:
    if ("\0" in text and "\ufffd" in text) or text.startswith("{\\rtf"):
        raise InvalidArgumentError("it is not plain text: save it as CSV or text, in UTF-8")
    text = arguments.unwrapped(text)
    lines = [stripped for each in text.split("\n") if (stripped := each.strip())]
    if not lines:
        return iter(())
    if ending in _JSON_ENDINGS:
        return _from_json(text)
    if ending in _TABLE_ENDINGS:
        return _from_a_table(text)
    if request_tables.is_meant_as_a_table(lines):
        return _from_a_table(text)
    return _from_json(text) if request_json.is_meant_as_json(lines) else _from_lines(text)


def _from_json(text: str) -> Iterator[tuple[str, object]]:
    items = 0
    for line, value in request_json.values_in(text):
        if isinstance(value, list):
            yield from ((f"item {at}", each) for at, each in enumerate(value, items + 1))
            items += len(value)
        else:
            yield f"line {line}", value


def _from_a_table(text: str) -> Iterator[tuple[str, object]]:
    return ((f"line {line}", row) for line, row in request_tables.rows_in(text))


def _from_lines(text: str) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if infotext.continues_a_block(line):
            raise InvalidArgumentError(
                f"line {number} is part of a block of AUTOMATIC1111's parameters: "
                "give one block to --parameters"
            )
        if line:
            yield f"line {number}", _from_a_line(line)


def _from_a_line(line: str) -> object:
    if re.match(r"--\w", line):
        return InvalidArgumentError('it has flags: write it as JSON, as in {"prompt": "a cat"}')
    try:
        return request_json.value_of(line, "it") if request_json.is_like_an_object(line) else line
    except InvalidArgumentError as error:
        return error
