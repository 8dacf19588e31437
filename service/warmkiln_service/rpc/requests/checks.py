"""Checks of single fields. Each error names the field and the nearest valid value."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from warmkiln.errors import InvalidArgumentError, WarmkilnError

T = TypeVar("T")


def check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        nearest = "" if math.isnan(value) else f"; the nearest is {low if value < low else high}"
        raise InvalidArgumentError(
            f"{field} is {value}, and must be from {low} to {high}{nearest}", field=field
        )


def nearest_multiple(value: float, multiple: int) -> int:
    """Halves go up."""
    return max(multiple, math.floor(round(value / multiple, 9) + 0.5) * multiple)


def check_multiple(field: str, value: int, multiple: int, limit: int) -> None:
    highest = limit // multiple * multiple
    nearest = min(nearest_multiple(value, multiple), highest)
    if value != nearest:
        raise InvalidArgumentError(
            f"{field} is {value}, and must be a multiple of {multiple} from {multiple} to "
            f"{highest}; the nearest is {nearest}",
            field=field,
        )


def check_count(field: str, count: int, most: int) -> None:
    if count > most:
        raise InvalidArgumentError(f"there are {count} {field}: send at most {most}", field=field)


def choice(field: str, number: int, choices: Mapping[int, T]) -> T:
    if number not in choices:
        raise InvalidArgumentError(
            f"{field} is {number}, and this server knows 0 to {max(choices)}", field=field
        )
    return choices[number]


@contextmanager
def inside(path: str) -> Iterator[None]:
    try:
        yield
    except WarmkilnError as error:
        field = f"{path}.{error.field}" if error.field else path
        raise type(error)(f"{path}: {error}", field=field) from None
