"""Finds the copies and conversions in the weight store that no process has mapped."""

import fcntl
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Unused:
    path: Path  # a file or a folder
    size: int
    last_used: float

    def remove(self) -> None:
        (shutil.rmtree if self.path.is_dir() else Path.unlink)(self.path)


def unused_among(paths: Iterable[Path], uses: Path) -> Iterator[Unused]:
    """`uses` has an empty file with the name of each, whose time is that of its last use."""
    for path in paths:
        files = [each for each in (path, *path.rglob("*")) if each.is_file()]
        if any(map(_is_mapped, files)):
            with suppress(OSError):  # the disk may be full
                (uses / path.name).touch()
        else:
            latest = max(each.stat().st_mtime for each in (path, uses / path.name) if each.exists())
            yield Unused(path, sum(each.stat().st_size for each in files), latest)


def beyond(limit: int, unused: Iterable[Unused]) -> Iterator[Unused]:
    """What does not fit, when the most recently used are kept."""
    for each in sorted(unused, key=lambda each: -each.last_used):
        if (limit := limit - each.size) < 0:
            yield each


def _is_mapped(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
