"""A file of many requests: a prompt, or a JSON object of a request's fields, on each line."""

import json
import re
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmkiln.errors import InvalidArgumentError
from warmkiln.text_files import decode_text

MAX_FILE_BYTES = 256 << 20
IMAGE_FIELDS = "init_image", "mask_image", "reference_images", "image"
_LIKE_JSON = re.compile(r"""\{\s*(["'“]|\w+\s*:|\}?$)""")  # and unlike {red|blue}
_FENCE = re.compile(r"```\w*")  # from a chat or a page of Markdown


@dataclass(frozen=True)
class Entry:
    place: str  # for messages
    given: object  # a line, or one item of a file that is all JSON
    folder: Path  # where its images are
    is_json: bool = False  # it is a line, and its file's name says so

    def fields(self) -> dict[str, Any]:
        if isinstance(self.given, dict):
            return dict(_with_paths(self.given, self.folder))
        if not isinstance(line := self.given, str):
            raise InvalidArgumentError("it must be a prompt, or an object of a request's fields")
        if "\ufffd" in line or "\0" in line:
            raise InvalidArgumentError("it is not UTF-8: save the file as that")
        if re.match(r"--\w", line):
            raise InvalidArgumentError('it has flags: write it as JSON, as in {"prompt": "a cat"}')
        if not (self.is_json or _LIKE_JSON.match(line)):
            return {"prompt": line}
        try:
            given = json.loads(line)
            return dict(
                _with_paths(given if isinstance(given, dict) else {"prompt": given}, self.folder)
            )
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg}, at column {error.colno}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            raise InvalidArgumentError(f"it is not valid JSON: {cause}") from None


def read_entries(source: str) -> list[Entry]:
    """A dash is standard input."""
    path = Path(source)
    try:
        with nullcontext(sys.stdin.buffer) if source == "-" else path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}; check --from") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidArgumentError(f"{path} is over 256 MiB: split it")
    entries = _entries(decode_text(data, "replace"), path)
    if not entries:
        raise InvalidArgumentError(f"{path} has no prompts: check --from")
    return entries


def _entries(text: str, path: Path) -> list[Entry]:
    whole = None
    with suppress(ValueError, RecursionError):  # then it is lines
        whole = json.loads(text) if "\ufffd" not in text else None
    if isinstance(whole, list):
        return [Entry(f"item {n}", each, path.parent) for n, each in enumerate(whole, 1)]
    if isinstance(whole, dict):
        return [Entry("line 1", whole, path.parent)]
    lines = (each.strip().lstrip("\ufeff") for each in text.split("\n"))
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return [
        Entry(f"line {number}", each, path.parent, is_json)
        for number, each in enumerate(lines, 1)
        if each and not _FENCE.fullmatch(each)
    ]


def _with_paths(value: Any, folder: Path, is_an_image: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _with_paths(each, folder, key in IMAGE_FIELDS) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_paths(each, folder, is_an_image) for each in value]
    return folder / value if is_an_image and isinstance(value, str) and value else value
