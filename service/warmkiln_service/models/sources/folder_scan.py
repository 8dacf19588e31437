"""The files under a folder at one moment, and a cheap way to learn that they have changed."""

import os
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

MAX_REPEATED = 100_000  # a few folders that link to each other make millions of paths
_SECOND, _TICK = 10**9, 20 * 10**6  # in nanoseconds


class _Folder(NamedTuple):
    inner: str  # empty, or with a slash at its end
    chain: tuple[str, ...]  # the real folders on the way to it, and itself


class FolderScan:
    """People link one tool's folders into another's, so links are followed, but not in circles."""

    def __init__(self, root: Path, most_files: float = float("inf")) -> None:
        self.files: list[str] = []  # by their paths inside it
        self.repeated: list[str] = []  # further paths to those, through links to folders
        self._root = root
        self._stamps = dict[str, object]()
        top = _Folder("", (os.path.realpath(root),))
        seen = {*top.chain}
        new = [top]
        again = deque[_Folder]()
        spent = 0
        while new and len(self.files) <= most_files:
            files, folders = self._read(new.pop())
            self.files += files
            unseen: list[_Folder] = []
            for each in folders:
                (again if each.chain[-1] in seen else unseen).append(each)
                seen.add(each.chain[-1])
            new += reversed(unseen)
        self.is_cut = len(self.files) > most_files
        while again and spent < MAX_REPEATED and not self.is_cut:
            files, folders = self._read(again.popleft())
            self.repeated += files
            again += folders
            spent += len(files) + len(folders)

    @property
    def folder_count(self) -> int:
        return len(self._stamps)

    def is_outdated(self) -> bool:
        """A folder's times change when a name in it comes or goes. No folder is read for this."""
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def _read(self, folder: _Folder) -> tuple[list[str], list[_Folder]]:
        path = str(self._root / folder.inner)
        files = []
        folders = []
        stamp = _stamp(path)
        self._stamps[path] = "unsettled" if stamp and _is_recent(stamp[-1]) else stamp
        try:
            with os.scandir(path) as found:
                shown = [each for each in found if not each.name.startswith(".")]
        except OSError:  # it has gone, or is not ours to read
            return [], []
        for entry in sorted(shown, key=lambda each: each.name):
            if entry.is_symlink() and not _stamp(entry.path):
                self._stamps[entry.path] = None  # what it points to may come back
            elif not entry.is_dir():
                files.append(folder.inner + entry.name)
            elif (real := os.path.realpath(entry)) not in folder.chain:
                folders.append(_Folder(f"{folder.inner}{entry.name}/", (*folder.chain, real)))
        return files, folders


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = Path(path).stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns, found.st_ctime_ns


def _is_recent(changed: int) -> bool:
    """If so, a further change may get the same time. Some file systems keep only seconds."""
    return abs(time.time_ns() - changed) < (_TICK if changed % _SECOND else 2 * _SECOND)
