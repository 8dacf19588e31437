"""The files of an operator's folder, by the names that requests may use for them."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from warmkiln.errors import FailedPreconditionError, NotFoundError, quoted, suggestion

MAX_FOLDER_FILES = 100_000
# What AUTOMATIC1111 and ComfyUI put after a name: a file's ending, and its short hash.
_DECORATION = re.compile(r"\.(safetensors|sft|gguf|ckpt|pth?|bin)( \[[0-9a-f]{8,12}\])?$", re.I)
# Is given a path inside the folder. It gives its name, and its rank among files of one name.
Naming = Callable[[Path], tuple[Path, int] | None]


def by_ending(endings: tuple[str, ...]) -> Naming:
    """The first ending is preferred."""

    def naming(inner: Path) -> tuple[Path, int] | None:
        ending = inner.suffix.lower()
        return (inner.with_suffix(""), endings.index(ending)) if ending in endings else None

    return naming


class NamedFiles:
    """A file is known by its path inside the folder, and by its own name if no other has that.

    Those of `further` folders take no name from the first's, and are also known as FOLDER/PATH.
    """

    def __init__(
        self,
        root: Path | None,
        setting: str,
        kind: str,
        naming: Naming,
        further: Mapping[Path, Naming] | None = None,
    ) -> None:
        self._root, self._setting, self._kind, self._naming = root, setting, kind, naming
        self._further = further or {}
        self.whole: dict[str, Path] = {}  # as they were last listed
        self.listed: dict[str, list[Path]] = {}  # by all their names

    def refresh(self) -> None:
        whole = self._named(self._root, self._naming) if self._root else {}
        listed = _by_last_name(whole.items()) | {text: [path] for text, path in whole.items()}
        more = [
            (root.name, text, path)
            for root, naming in self._further.items()
            for text, path in self._named(root, naming).items()
        ]
        inside = dict[str, list[Path]]()
        for _, text, path in more:
            inside.setdefault(text, []).append(path)
        listed = _by_last_name((text, path) for _, text, path in more) | inside | listed
        for folder, text, path in more:
            listed.setdefault(f"{folder}/{text}", [path])
            whole.setdefault(text if listed[text] == [path] else f"{folder}/{text}", path)
        self.whole, self.listed = whole, listed

    def find(self, name: str, others: Collection[str] = ()) -> tuple[str, Path]:
        """Its whole name, and its file. `others` are further names to suggest."""
        paths = self._paths(name)
        if len(paths) != 1 or not paths[0].exists():
            self.refresh()
            paths = self._paths(name)
        if not paths:
            known = sorted({*others, *self.listed})
            advice = suggestion(name, known) if known else "this server has none"
            raise NotFoundError(f"unknown {self._kind} {quoted(name)}; {advice}")
        whole = [text for text, path in self.whole.items() if path in paths] or [name]
        if len(paths) > 1:
            raise NotFoundError(
                f"several {self._kind}s are named {quoted(name)}: use {', '.join(whole)}"
            )
        return whole[0], paths[0]

    def _paths(self, name: str) -> Sequence[Path]:
        plain = _DECORATION.sub("", name[:4096]).replace("\\", "/")
        return self.listed.get(name) or self.listed.get(plain, [])

    def _named(self, root: Path, naming: Naming) -> dict[str, Path]:
        files = list(itertools.islice(walk(root), MAX_FOLDER_FILES + 1))
        if len(files) > MAX_FOLDER_FILES:
            raise FailedPreconditionError(
                f"{self._setting} has over {MAX_FOLDER_FILES} files: the operator must remove some"
            )
        whole = dict[str, Path]()
        for (name, _), inner in sorted((found, each) for each in files if (found := naming(each))):
            text = os.fsencode(name).decode(errors="replace")  # or else it could not be sent
            whole.setdefault(text, root / inner)
        return whole


def _by_last_name(files: Iterable[tuple[str, Path]]) -> dict[str, list[Path]]:
    named = dict[str, list[Path]]()
    for text, path in files:
        named.setdefault(text.rpartition("/")[2], []).append(path)
    return named


def walk(root: Path) -> Iterator[Path]:
    """People link one tool's folders into another's, so links are followed, each folder once."""
    seen = {root.resolve()}
    for parent, folders, files in os.walk(root, followlinks=True):
        shown = sorted(name for name in folders if not name.startswith("."))
        places = {Path(parent, name).resolve(): name for name in reversed(shown)}
        folders[:] = sorted(name for place, name in places.items() if place not in seen)
        seen |= places.keys()
        inside = Path(parent).relative_to(root)
        yield from (inside / name for name in sorted(files) if not name.startswith("."))
