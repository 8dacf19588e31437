"""AUTOMATIC1111's prompt grammar: weights, escapes and BREAK. Parsing takes linear time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from warmkiln.cli.arguments import NUMBER
from warmkiln.errors import InvalidArgumentError, quoted

MAX_WEIGHT = 1000
_EMPHASIS = 1.1
_CLOSERS = {"(": ")", "[": "]"}
_ESCAPED_BRACKETS = frozenset((r"\(", r"\)", r"\[", r"\]"))
# An escape, a bracket, a separator, or the text between them.
_TOKEN = re.compile(r"\\[()\[\]\\]?|[()\[\]:|]|[^\\()\[\]:|]+")
# What people write as a weight. Not all of it is one.
_WEIGHT = re.compile(r"[+-]?(?:[.0-9]+(?:e[+-]?[0-9]+)?|nan|inf(?:inity)?)", re.IGNORECASE)
_BREAK, _AND = re.compile(r"\bBREAK\b"), re.compile(r"\bAND\b")
_DIGITS_ALONE = re.compile(r"(?<!\w)[0-9]+$")
_SPACED_WEIGHT = re.compile(r"[0-2]?\.[0-9]+")
_LETTER = re.compile(r"[^\W\d_]")


class Span(NamedTuple):
    text: str
    weight: float = 1.0


Section = tuple[Span, ...]  # what stands between two BREAKs


@dataclass
class _Pair:
    """Two brackets that match, by their places among the tokens."""

    start: int
    end: int = 0
    has_words: bool = False
    has_a_bar: bool = False


@dataclass
class _Brackets:
    tokens: list[str]
    pairs: dict[int, _Pair] = field(default_factory=dict)  # by their starts

    def number_of(self, pair: _Pair) -> str:
        """What follows its last colon, if that looks like a number."""
        colon = self.tokens[max(0, pair.end - 2)]
        text = self.tokens[pair.end - 1].strip()
        has_room = pair.end - pair.start > 2
        return (
            text
            if has_room and colon == ":" and _WEIGHT.fullmatch(text) and text.strip(".")
            else ""
        )

    def text_of(self, pair: _Pair) -> str:
        return quoted("".join(self.tokens[pair.start : pair.end + 1]))


def has_marks(prompt: str) -> bool:
    """Whether it has something that only this grammar would explain."""
    brackets = _matched(prompt)
    if _BREAK.search(prompt) or not _ESCAPED_BRACKETS.isdisjoint(brackets.tokens):
        return True
    return any(_is_a_mark(brackets, each) for each in brackets.pairs.values())


def parse(prompt: str) -> tuple[Section, ...]:
    """A bracket that has no partner is text."""
    if _AND.search(prompt):
        raise InvalidArgumentError(
            "it has AND, and prompts cannot be composed: write it in lower case, or use BREAK"
        )
    sections: list[list[Span]] = [[]]
    for span in _joined(_weighted(_matched(prompt))):
        for at, text in enumerate(_BREAK.split(span.text)):
            sections += [[]] if at else []
            sections[-1] += [Span(text, span.weight)] if text.strip() else []
    return tuple(map(tuple, sections))


def _matched(prompt: str) -> _Brackets:
    """Round and square brackets are matched apart from each other, so they may overlap."""
    brackets = _Brackets(_TOKEN.findall(prompt))
    last_word = -1
    opened: dict[str, list[_Pair]] = {closer: [] for closer in _CLOSERS.values()}
    for at, token in enumerate(brackets.tokens):
        if token in _CLOSERS:
            opened[_CLOSERS[token]].append(_Pair(at))
        elif opened.get(token):
            pair = opened[token].pop()
            pair.end = at
            pair.has_words = last_word > pair.start
            brackets.pairs[pair.start] = pair
        elif token == "|" and opened["]"]:
            opened["]"][-1].has_a_bar = True
        elif _LETTER.search(token):
            last_word = at
    return brackets


def _is_a_mark(brackets: _Brackets, pair: _Pair) -> bool:
    tokens = brackets.tokens
    inner = brackets.pairs.get(pair.start + 1)
    if inner and inner.end == pair.end - 1 and tokens[inner.start] == tokens[pair.start]:
        return True
    number = brackets.number_of(pair)
    if not (number and tokens[pair.start] == "(" and pair.has_words):
        return False
    if tokens[pair.end - 1][0].isspace():  # (red: 1.2), but not (age: 25)
        return bool(_SPACED_WEIGHT.fullmatch(number))
    # Neither (at 10:30) nor (ratio 16:9).
    return not (number.isdecimal() and _DIGITS_ALONE.search(tokens[pair.end - 3][-16:]))


def _weighted(brackets: _Brackets) -> Iterator[Span]:
    """Each token that is text, with the product of the brackets around it."""
    factors = {start: _factor(brackets, pair) for start, pair in brackets.pairs.items()}
    ends = {pair.end for pair in brackets.pairs.values()}
    numbered = (each.end for each in brackets.pairs.values() if brackets.number_of(each))
    numbers = {end - back for end in numbered for back in (1, 2)}
    products = {closer: [1.0] for closer in _CLOSERS.values()}
    for at, token in enumerate(brackets.tokens):
        if at in factors:
            own = products[_CLOSERS[token]]
            own.append(own[-1] * factors[at])
        elif at in ends:
            products[token].pop()
        elif at not in numbers:
            weight = products[")"][-1] * products["]"][-1]
            if not abs(weight) <= MAX_WEIGHT:
                raise InvalidArgumentError(
                    f"its brackets give {quoted(token)} a weight of {weight:g}: "
                    f"keep it within {MAX_WEIGHT}"
                )
            yield Span(token.removeprefix("\\"), weight)


def _factor(brackets: _Brackets, pair: _Pair) -> float:
    number = brackets.number_of(pair)
    if brackets.tokens[pair.start] == "[":
        if number or pair.has_a_bar:
            raise InvalidArgumentError(
                f"it has {brackets.text_of(pair)}, and a prompt cannot "
                f"{'change at a step' if number else 'alternate'}: choose one of its parts, "
                "or put a backslash before the brackets"
            )
        return 1 / _EMPHASIS
    if not number:
        return _EMPHASIS
    mantissa = number.lower().partition("e")[0]
    if not (re.fullmatch(NUMBER, mantissa) and abs(float(number)) <= MAX_WEIGHT):
        raise InvalidArgumentError(
            f"it has {brackets.text_of(pair)}, whose weight must be a number within {MAX_WEIGHT}, "
            "such as 1.2"
        )
    return float(number)


def _joined(spans: Iterator[Span]) -> Iterator[Span]:
    """Neighbours of one weight are one text to the tokenizer."""
    for weight, alike in groupby(spans, lambda each: each.weight):
        yield Span("".join(each.text for each in alike), weight)
