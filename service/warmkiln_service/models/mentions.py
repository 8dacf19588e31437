"""Where a prompt names an embedding."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_PREFIX = "embedding:"
_WORD = re.compile(r"\w+|\S")  # OneTrainer's names are like <this>
_START = re.compile(rf"{_PREFIX}(?=\S)|{_WORD.pattern}", re.IGNORECASE)
_UP_TO_A_GAP = re.compile(r"[^\s,]*")
_ENDING = re.compile(r"(\.(safetensors|pt|bin))?(?:(?<!\w)|(?!\w))", re.IGNORECASE)


class Mention(NamedTuple):
    name: str
    text: str  # as it is written
    is_explicit: bool


class NameIndex:
    def __init__(self, names: Iterable[str]) -> None:
        # By their first word, with the longest first.
        self._starting = defaultdict[str, list[str]](list)
        for name in sorted(names, key=len, reverse=True):
            if word := _WORD.match(name):
                self._starting[word[0].lower()].append(name)

    def name_at(self, text: str, at: int) -> tuple[str, int]:
        """And where it ends. As in AUTOMATIC1111, it may be in any letter case."""
        word = _WORD.match(text, at)
        for name in self._starting.get(word[0].lower(), ()) if word else ():
            is_there = text[at : at + len(name)].lower() == name.lower()
            if is_there and (ending := _ENDING.match(text, at + len(name))):
                return name, ending.end()
        return "", at


def split(text: str, indexes: Sequence[NameIndex]) -> Iterator[str | Mention]:
    """The longest name wins, and then that of the first index."""
    done = 0
    for start in (each for each in _START.finditer(text) if each.start() >= done):
        is_explicit = start[0].lower() == _PREFIX
        at = start.end() if is_explicit else start.start()
        name, end = max((each.name_at(text, at) for each in indexes), key=lambda found: found[1])
        if is_explicit and not name and (rest := _UP_TO_A_GAP.match(text, start.end())):
            name, end = rest[0].rstrip(".") or rest[0], rest.end()
        if name or is_explicit:
            yield text[done : start.start()]
            yield Mention(name, text[start.start() : end], is_explicit)
            done = end
    yield text[done:]
