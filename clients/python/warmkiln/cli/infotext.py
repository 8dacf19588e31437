"""AUTOMATIC1111's block of parameters: a prompt, `Negative prompt: ...`, and `Steps: 28, ...`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from warmkiln.errors import InvalidArgumentError

# Prose has steps, sizes and models. It does not list three of these, with one of the first three.
_TELLING = r"sampler:\s?[^,\n]{1,64}+|cfg\sscale:\s?[0-9][0-9.]{0,8}|seed:\s?-?[0-9]{1,20}"
_SETTING = (
    rf"\b(?:{_TELLING}|steps:\s?[0-9]{{1,4}}|size:\s?[0-9]{{1,5}}[x×][0-9]{{1,5}}"
    r"|clip\sskip:\s?[0-9]{1,2}|(?:schedule\stype|model\shash|model):\s?[^,\n]{1,128}+)"
)
_RUN = re.compile(rf"{_SETTING}(?:[^\S\n]{{0,8}}+[,\n]\s{{0,8}}+{_SETTING}){{2,}}", re.IGNORECASE)
_USUAL_START = re.compile(
    r"Steps:\s[0-9]{1,4},\sSampler:\s|^Steps:\s[^\n]*,\s(?:Sampler|CFG\sscale|Seed):\s",
    re.MULTILINE,
)
_NEGATIVE_LINE = re.compile(r"^[ \t]*negative prompt:", re.IGNORECASE | re.MULTILINE)
_NEGATIVE = re.compile(r"Negative\sprompt:")  # pasted into one line, a block loses its breaks
_NAME = re.compile(r"[\s,]*([^:,\n]*):?[^\S\n]*")
_PLAIN_VALUE = re.compile(r"(?:[^,\n]|(?<=[0-9]),(?=[0-9]))*")


@dataclass(frozen=True)
class Infotext:
    prompt: str
    negative_prompt: str
    settings: tuple[tuple[str, str], ...]  # names and values


def has_settings(text: str) -> bool:
    return _settings_start(text) is not None


def is_a_block(text: str) -> bool:
    return has_settings(text) or bool(_NEGATIVE_LINE.search(text))


def continues_a_block(line: str) -> bool:
    """Whether it belongs to a prompt on an earlier line."""
    return ":" in line and (bool(_NEGATIVE_LINE.match(line)) or _settings_start(line) == 0)


def parse(text: str) -> Infotext:
    # The page that shows a picture's text has this heading above it.
    text = text.strip().removeprefix("parameters\n")
    start = _settings_start(text)
    prompts, settings = (text, "") if start is None else (text[:start], text[start:])
    if _NEGATIVE_LINE.search(settings):
        raise InvalidArgumentError(
            "it has a negative prompt after its settings: give it one picture's parameters"
        )
    label = _NEGATIVE_LINE.search(prompts) or _NEGATIVE.search(prompts)
    first, second = (prompts[: label.start()], prompts[label.end() :]) if label else (prompts, "")
    return Infotext(first.strip(), second.strip(), tuple(_pairs(settings)))


def _settings_start(text: str) -> int | None:
    runs = (each for each in _RUN.finditer(text) if re.search(_TELLING, each[0], re.IGNORECASE))
    found = next(runs, None), _USUAL_START.search(text)
    starts = sorted(each.start() for each in found if each)
    # One at a line's start comes first, as a prompt may end with such as "model: red".
    return min(starts, key=lambda at: at > 0 and text[at - 1] != "\n", default=None)


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    at = 0
    while at < len(text) and (name := _NAME.match(text, at)):
        value, at = _value_at(text, name.end())
        if name[1].strip() or value:
            yield " ".join(name[1].split()), value


def _value_at(text: str, at: int) -> tuple[str, int]:
    """It, and its end. One with a comma is a JSON string, and Civitai adds lists and objects."""
    if text.startswith(('"', "[{", "{"), at):
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, at)
            return value if isinstance(value, str) else text[at:end], end
    plain = _PLAIN_VALUE.match(text, at)
    assert plain  # it may be empty
    return " ".join(plain[0].split()), plain.end()
