"""All that a file holds is used, or is known to have no effect, or is refused by name.

What is dropped unread gives a wrong picture and no word of it: an fp8 scale, or a marker of how the
model must be sampled. So a new format fails here until someone teaches the loader about it.
"""

import re
from collections.abc import Collection, Iterable

from warmkiln.errors import FailedPreconditionError, quoted

_NAMED = 3


class UnaccountedError(FailedPreconditionError):
    pass


def unaccounted(held: Iterable[str], used: Collection[str], inert: re.Pattern[str]) -> list[str]:
    """`inert` is searched for in each name."""
    return sorted(name for name in held if name not in used and not inert.search(name))


def refuse(owner: object, kind: str, names: Collection[str], fix: str) -> None:
    """If there are any. `kind` is what each is, such as "tensor"."""
    if names:
        count = f"a {kind}" if len(names) == 1 else f"{len(names)} {kind}s"
        raise UnaccountedError(
            f"{owner} has {count} that warmkiln cannot use ({listed(names)}): {fix}"
        )


def listed(names: Collection[str]) -> str:
    first = ", ".join(quoted(each, 120) for each in list(names)[:_NAMED])
    return first + (", and more" if len(names) > _NAMED else "")
