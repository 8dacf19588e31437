"""The files on some shelves, by their spellings. It follows the disk with no scan for each call."""

import time
from collections.abc import Sequence

from warmkiln_service.models.sources.folder_scan import FolderScan
from warmkiln_service.models.sources.spellings import ANCHOR, NamedFile, Shelf, plain

MAX_FOLDER_FILES = 100_000
_FEW_FOLDERS, _PAUSE_SECONDS = 256, 1  # more folders than that are not checked for every call
_TRUSTED_SECONDS = 5  # a bucket that is mounted as a disk shows no change in its folders' times


class Listing:
    """It keeps files that have gone, because a copy of one may still be served."""

    def __init__(self, shelves: Sequence[Shelf]) -> None:
        self.present: dict[NamedFile, bool] = {}  # whether its path is a further one, by a link
        self.known: set[NamedFile] = set()
        self.version = 0  # goes up when `present` changes
        self._shelves = shelves
        self._scans = list[FolderScan]()
        self._spelt: dict[str, list[NamedFile]] = {}
        self._checked = self._scanned = float("-inf")

    @property
    def is_cut(self) -> bool:
        """There are too many files. It then has those that it had before."""
        return any(each.is_cut for each in self._scans)

    def spelt_like(self, name: str) -> Sequence[NamedFile]:
        """In any letter case."""
        return self._spelt.get(_key(name), ())

    def update(self, thoroughly: bool = False) -> None:
        now = time.monotonic()
        is_large = sum(each.folder_count for each in self._scans) > _FEW_FOLDERS
        if is_large and not thoroughly and now < self._checked + _PAUSE_SECONDS:
            return
        is_old = thoroughly and now > self._scanned + _TRUSTED_SECONDS
        if is_old or not self._scans or any(each.is_outdated() for each in self._scans):
            self._scan()
            self._scanned = time.monotonic()
        self._checked = time.monotonic()

    def _scan(self) -> None:
        self._scans = [FolderScan(each.folder, MAX_FOLDER_FILES) for each in self._shelves]
        if self.is_cut:
            return
        present: dict[NamedFile, bool] = {}
        for shelf, scan in zip(self._shelves, self._scans, strict=True):
            offered = list(shelf.naming([*scan.files, *scan.repeated]))
            firsts = set(shelf.naming(scan.files) if scan.repeated else offered)
            present |= {NamedFile(shelf, *each): each not in firsts for each in offered}
        for file in present.keys() - self.known:
            self.known.add(file)
            for key in map(_key, {each.removeprefix(ANCHOR) for _, each in file.spellings()}):
                self._spelt.setdefault(key, []).append(file)
        self.version += present != self.present
        self.present = present


def _key(name: str) -> str:
    return plain(name).removeprefix(ANCHOR).lower()
