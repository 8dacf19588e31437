"""Wan 2.2's two experts come as two files with the same tensors, which only their names tell."""

import re
from pathlib import Path

from warmkiln.errors import FailedPreconditionError

_BEFORE_NOISE = re.compile(r"(high|low)(?=[\W_]?noise)", re.IGNORECASE)
_ALONE = re.compile(r"(?<![a-z])(high|low)(?![a-z])", re.IGNORECASE)
_OTHER = {"high": "low", "low": "high"}


def expert_files(file: Path, low_noise: Path | None) -> tuple[Path, Path]:
    """That for high noise, and that for low. With no `low_noise`, `file` may be either."""
    said = _level_in(file)
    if low_noise:
        if _is(said, "low") or _is(_level_in(low_noise), "high") or file.samefile(low_noise):
            raise FailedPreconditionError(
                f"its source is {file.name}, and its transformer_2 is {low_noise.name}: give the "
                "high-noise expert as the source, and the low-noise one as `transformer_2`"
            )
        return file, low_noise
    fix = "give the high-noise one as the source, and set the model's `transformer_2` to the other"
    if not said:
        raise FailedPreconditionError(
            f"{file} is one of two experts, and its name does not say which: {fix}"
        )
    word = _OTHER[said[0].lower()]
    spelt = word.upper() if said[0].isupper() else word.title() if said[0].istitle() else word
    other = file.with_name(file.name[: said.start()] + spelt + file.name[said.end() :])
    if not other.is_file():
        raise FailedPreconditionError(
            f"{file} is one of two experts, and {other.name} is not beside it: put that there, "
            f"or {fix}"
        )
    return (file, other) if word == "low" else (other, file)


def _level_in(file: Path) -> re.Match[str] | None:
    return _BEFORE_NOISE.search(file.name) or _ALONE.search(file.name)


def _is(said: re.Match[str] | None, level: str) -> bool:
    return bool(said and said[0].lower() == level)
