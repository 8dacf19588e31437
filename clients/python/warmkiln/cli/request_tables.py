"""A spreadsheet's rows as requests. Its header names the fields, and shows the separator."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from warmkiln.cli import request_json
from warmkiln.cli.request_values import FIELDS
from warmkiln.errors import InvalidArgumentError, quoted, suggestion

_SEPARATORS = "\t,;"  # a table of one column gets the first, so its prompts may have commas
_LINES_SEARCHED = 20
_LONGEST_HEADER = 4096
_EXCELS_HINT = re.compile(r"sep=.", re.IGNORECASE)
_TOTALS = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_JSON_IN_A_CELL = re.compile(r'\{\s*"|\[\s*[{"\]]')

Row = dict[str, object] | InvalidArgumentError


def is_meant_as_a_table(lines: Sequence[str]) -> bool:
    has_a_header = any(_is_a_header(each) for each in lines[:_LINES_SEARCHED])
    return has_a_header or (bool(lines) and all("\t" in each for each in lines))


def rows_in(text: str) -> Iterator[tuple[int, Row]]:
    """Each with the number of its first line."""
    file = io.StringIO(text)
    above, header = _header_in(file)
    separator = _separator_of(header)
    names = _checked(_names(header, separator))
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for cells in reader:
            if any(each.strip() for each in cells):
                yield line, _row(names, [each.strip() for each in cells], separator)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InvalidArgumentError(
            f"line {line} cannot be read ({error}): put a cell that has a quote in quotes, "
            "and double each one inside it"
        ) from None


def _header_in(file: io.StringIO) -> tuple[int, str]:
    """Its line's number, and its text. The file is left at the next line."""
    filled = (
        (number, line)
        for number, line in enumerate(file, 1)
        if line.strip(_SEPARATORS + " \n") and not _EXCELS_HINT.fullmatch(line.strip())
    )
    for at, (number, line) in zip(range(_LINES_SEARCHED), filled, strict=False):
        if _is_a_header(line) or "prompt" in _names(line, _separator_of(line)):
            if at:
                raise InvalidArgumentError(
                    f"line {number} names the columns: remove what is above it"
                )
            return number, line
    raise InvalidArgumentError(
        "its first row must name the columns, as in prompt,seed,width. If each line is just a "
        "prompt, save it as a .txt file with no tabs"
    )


def _is_a_header(line: str) -> bool:
    """As against a prompt, which may be a list of words such as "model, strength, gym"."""
    names = _names(line, _separator_of(line))
    known = sum(each in FIELDS for each in names)
    is_prose = ", " in line
    if "prompt" in names:
        return known > 1 or not is_prose
    return known > max(1, len(names) / 2) and not is_prose


def _separator_of(header: str) -> str:
    return max(_SEPARATORS, key=header.count)


def _names(header: str, separator: str) -> list[str]:
    cells = header.split(separator) if len(header) <= _LONGEST_HEADER else []
    return [re.sub(r"[\s-]+", "_", each.strip().strip('"').strip().lower()) for each in cells]


def _checked(names: list[str]) -> list[str]:
    for name in filter(None, names):
        if name not in FIELDS:
            raise InvalidArgumentError(
                f"unknown column {quoted(name)}: rename or remove it; {suggestion(name, FIELDS)}"
            )
        if names.count(name) > 1:
            raise InvalidArgumentError(f"it has the column {name!r} twice: keep one")
    if "prompt" not in names:
        raise InvalidArgumentError("it has no column 'prompt': add one")
    return names


def _row(names: Sequence[str], cells: Sequence[str], separator: str) -> Row:
    """An empty cell leaves its field to the flags."""
    if any(cells[len(names) :]):
        return InvalidArgumentError(
            f"it has {len(cells)} cells, and the header has {len(names)}: "
            f"put a text that has {separator!r} in quotes"
        )
    fields: dict[str, object] = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if not cell:
            continue
        if not name:
            return InvalidArgumentError(f"column {number} has no name: give it one, or remove it")
        is_nested = FIELDS[name].message_type or FIELDS[name].is_repeated
        try:
            is_json = is_nested and _JSON_IN_A_CELL.match(cell)
            fields[name] = request_json.value_of(cell, name) if is_json else cell
        except InvalidArgumentError as error:
            return error
    if len(fields) > 1 and _TOTALS.fullmatch(str(fields.get("prompt"))):
        return InvalidArgumentError("it is a row of totals: remove it")
    return fields
