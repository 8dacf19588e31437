"""The ways to write a file's name, and how closely each of them says which file is meant."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

ANCHOR = "./"  # before a path from the top of the operator's folder
# What AUTOMATIC1111 and ComfyUI put after a name: a file's ending, and its short hash.
_DECORATION = re.compile(r"(\.(safetensors|sft|gguf|ckpt|pth?|bin))( \[[0-9a-f]{8,12}\])?$", re.I)
# Is given the paths of a folder's files. For each thing that they offer, it gives its path, which
# for a folder ends in a slash, and its stem: the path that names it without an ending.
Naming = Callable[[Sequence[str]], Iterable[tuple[str, str]]]


def by_ending(endings: tuple[str, ...]) -> Naming:
    def naming(paths: Sequence[str]) -> Iterator[tuple[str, str]]:
        return ((each, each.rpartition(".")[0]) for each in paths if each.lower().endswith(endings))

    return naming


def as_text(path: str) -> str:
    """Or else it could not be sent."""
    return os.fsencode(path).decode(errors="replace")


def plain(name: str) -> str:
    """Without the differences that systems and tools make."""
    composed = unicodedata.normalize("NFC", name).replace("\\", "/")
    return _DECORATION.sub(lambda found: found[1].lower(), composed)


@dataclass(frozen=True, eq=False)
class Shelf:
    """A folder whose files are named by their paths inside it."""

    folder: Path
    naming: Naming
    prefix: str = ""  # its path from the top, with a slash, if it is not the top itself
    links: tuple[str, ...] = ()  # other such paths, which lead to it too
    is_further: bool = False  # then its files take no name from another shelf's


@dataclass(frozen=True, slots=True)
class NamedFile:
    shelf: Shelf
    inner: str
    stem: str

    @property
    def path(self) -> Path:
        return self.shelf.folder / self.inner

    @property
    def anchored(self) -> str:
        """The name that no other file can have."""
        return as_text(ANCHOR + self.shelf.prefix + self.inner)

    @property
    def home(self) -> str:
        """The folder that it is in."""
        return as_text(self.shelf.prefix + self.stem).rpartition("/")[0]

    @property
    def bare(self) -> str:
        return as_text(self.stem).rpartition("/")[2]

    def own_names(self) -> list[str]:
        """Those that have its folder in them. The plainest is first."""
        paths = (as_text(self.stem), as_text(self.inner))
        starts = ("", self.shelf.prefix)
        return [*(start + each for each in paths for start in starts), self.anchored]

    def spellings(self) -> Iterator[tuple[tuple[int, int], str]]:
        """Each with its rank. A name means the file for which it has the lowest."""
        inner = as_text(self.inner)
        stem = as_text(self.stem)
        prefixes = self.shelf.prefix, *self.shelf.links
        ending = "/" if inner.endswith("/") else Path(inner).suffix
        paths = (inner, stem + ending, stem)
        bare = stem.rpartition("/")[2]
        own, short = (4, 5) if self.shelf.is_further else (1, 3)
        groups = {
            0: [ANCHOR + prefix + each for prefix in prefixes for each in paths],
            own: paths,
            2: [prefix + each for prefix in prefixes for each in paths if prefix],
            short: [bare + ending, bare],
        }
        for group, names in groups.items():
            yield from (((group, at), name) for at, name in enumerate(names))
