"""The files of an operator's folder, by the names that requests may use for them."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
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
    """A file is known by its path inside the folder, and by its own name if no other has that."""

    def __init__(self, root: Path | None, setting: str, kind: str, naming: Naming) -> None:
        self._root, self._setting, self._kind, self._naming = root, setting, kind, naming
        self.whole: dict[str, Path] = {}  # as they were last listed
        self.listed: dict[str, list[Path]] = {}  # by both names

    def refresh(self) -> None:
        named = ((found, inner) for inner in self._files() if (found := self._naming(inner)))
        whole, short = dict[str, Path](), dict[str, list[Path]]()
        for (name, _), inner in sorted(named):
            text = os.fsencode(name).decode(errors="replace")  # or else it could not be sent
            whole.setdefault(text, Path(self._root or "", inner))
        for text, path in whole.items():
            short.setdefault(text.rpartition("/")[2], []).append(path)
        self.whole, self.listed = whole, short | {text: [path] for text, path in whole.items()}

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

    def _files(self) -> Iterator[Path]:
        for count, inner in zip(itertools.count(1), _walk(self._root) if self._root else ()):
            if count > MAX_FOLDER_FILES:
                raise FailedPreconditionError(
                    f"{self._setting} has over {MAX_FOLDER_FILES} files: "
                    "the operator must remove some"
                )
            yield inner


def _walk(root: Path) -> Iterator[Path]:
    """People link one tool's folders into another's, so links are followed, each folder once."""
    seen = {root.resolve()}
    for parent, folders, files in os.walk(root, followlinks=True):
        shown = sorted(name for name in folders if not name.startswith("."))
        places = {Path(parent, name).resolve(): name for name in reversed(shown)}
        folders[:] = sorted(name for place, name in places.items() if place not in seen)
        seen |= places.keys()
        inside = Path(parent).relative_to(root)
        yield from (inside / name for name in sorted(files) if not name.startswith("."))
