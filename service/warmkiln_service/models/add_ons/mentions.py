"""Where a prompt names an embedding."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_PREFIX = "embedding:"
_WORD = re.compile(r"\w+|\S")  # OneTrainer's names are like <this>
_START = re.compile(rf"{_PREFIX}(?=\S)|{_WORD.pattern}", re.IGNORECASE)
_UP_TO_A_GAP = re.compile(r"[^\s,]*")
_INSIDE_A_WORD = re.compile(r"(?<=\w)\w")
# Where a known name is only a part of what is written, as `hands` is of `hands-v2`.
_JOINED_BEFORE = re.compile(r"(?<=\w[-/\\])")
_JOINED_AFTER = re.compile(r"[-./\\]\w")
_GOES_ON = re.compile(r"[-./\\+@#~=&(\[]+\w")  # after the prefix, no prose is expected


class Mention(NamedTuple):
    name: str
    text: str  # as it is written
    is_explicit: bool
    is_joined: bool = False  # to more of a name, so that another file may be meant


class NameIndex:
    """As in AUTOMATIC1111, a name may be in any letter case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set[str]()
        lengths = defaultdict[str, set[int]](set)
        for name in names:
            if word := _WORD.match(name):
                self._names.add(folded(name))
                lengths[word[0].lower()].add(len(name))
        # By their first word, with the longest first.
        self._lengths = {word: sorted(each, reverse=True) for word, each in lengths.items()}

    def end_of_name(self, text: str, at: int) -> int:
        """`at`, if none starts there."""
        word = _WORD.match(text, at)
        for length in self._lengths.get(word[0].lower(), ()) if word else ():
            end = min(at + length, len(text))
            if folded(text[at:end]) in self._names and not _INSIDE_A_WORD.match(text, end):
                return end
        return at


def folded(name: str) -> str:
    return name.replace("\\", "/").lower()


def split(text: str, indexes: Sequence[NameIndex]) -> Iterator[str | Mention]:
    """The longest name wins."""
    done = 0
    for start in (each for each in _START.finditer(text) if each.start() >= done):
        is_explicit = start[0].lower() == _PREFIX
        at = start.end() if is_explicit else start.start()
        end = max(each.end_of_name(text, at) for each in indexes)
        if is_explicit and (end == at or _GOES_ON.match(text, end)):
            rest = _UP_TO_A_GAP.match(text, end)
            end += len(rest[0].rstrip(".") or rest[0]) if rest else 0
        if end > at or is_explicit:
            is_joined = not is_explicit and _is_joined(text, at, end)
            yield text[done : start.start()]
            yield Mention(text[at:end], text[start.start() : end], is_explicit, is_joined)
            done = end
    yield text[done:]


def _is_joined(text: str, start: int, end: int) -> bool:
    """A name like <this> shows where it starts and ends."""
    is_joined = _JOINED_BEFORE.match(text, start) or _JOINED_AFTER.match(text, end)
    return bool(is_joined) and text[start] != "<"
