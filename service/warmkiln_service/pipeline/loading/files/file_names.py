"""What a file's name and its metadata say of the model in it."""

import re
from collections.abc import Mapping
from pathlib import Path

_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)")
_SECOND_DOWNLOAD = re.compile(r" ?\(\d+\)$")
_PRECISION = re.compile(
    r"\b((nv|mx|b)?(fp?|nf|int|uint) (4|6|8|16|32)|e [45] m [23]( fn)?|w \d a \d+"
    r"|i?q \d( [01]| k( (xl|[sml]))?| xx?s| nl| [sm])?"
    r"|scaled|mixed|conv ?rot|bnb|ud|pruned|full precision|comfy ?(ui)?)\b"
)
_DESCRIPTIONS = "modelspec.architecture", "modelspec.title", "general.name", "general.finetune"
_LONGEST = 256


def plain(text: str) -> str:
    """Its words and numbers in lower case, less those that only tell its precision."""
    words = _BETWEEN_WORDS.sub(" ", _SECOND_DOWNLOAD.sub("", text[:_LONGEST])).lower()
    return " ".join(_PRECISION.sub("", " ".join(words.split())).split())


def descriptions(path: Path, metadata: Mapping[str, str]) -> dict[str, list[str]]:
    """Plain texts, by where they are from. A link has its target's name too."""
    return {
        "metadata": [plain(metadata[key]) for key in _DESCRIPTIONS if key in metadata],
        "name": [plain(path.stem), plain(path.resolve().stem)],
    }


def saying(words: str, described: Mapping[str, list[str]]) -> str:
    """Where those words are said, if they are. They are a regular expression."""
    for origin, texts in described.items():
        if words and any(re.search(rf"\b(?:{words})\b", text) for text in texts):
            return origin
    return ""
