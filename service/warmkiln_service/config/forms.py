"""Lists and tables as a flag or a variable gives them, in one string."""

from typing import Annotated

from pydantic import BeforeValidator

from warmkiln.errors import quoted


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def as_table(value: object, form: str) -> object:
    """`form` is how to write an entry, such as COMPONENT=METHOD."""
    if not isinstance(value, str):
        return value
    table = {}
    for pair in filter(str.strip, value.split(",")):
        name, equals, entry = (piece.strip() for piece in pair.partition("="))
        if not equals or name in table:
            thing = form.partition("=")[0].lower()
            raise ValueError(f"write each {thing} once, as {form}, not {quoted(pair)}")
        table[name] = entry
    return table


Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
