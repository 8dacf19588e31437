"""Objects as files, in a folder that this process has locked."""

import os
import threading
from collections.abc import Iterator
from pathlib import Path

from warmkiln_cache.storage import (
    BLOBS,
    LEASES,
    MANIFESTS,
    MAX_RECORD_BYTES,
    PINS,
    Info,
    ObjectReader,
    StoredObject,
    parse_place,
)
from warmkiln_hosting.files import StagedFile, remove_durably, write_atomically


class Disk:
    shared = False

    def __init__(self, folder: Path, staging: Path) -> None:
        self._folder = folder
        self._staging = staging
        self._swapping = threading.Lock()
        for name in (BLOBS, MANIFESTS, PINS, LEASES):
            (folder / name).mkdir(exist_ok=True)

    def info(self, path: str) -> Info | None:
        try:
            return _info((self._folder / path).stat())
        except FileNotFoundError:
            return None

    def read(self, path: str) -> StoredObject | None:
        try:
            with (self._folder / path).open("rb") as file:
                info = _info(os.fstat(file.fileno()))
                return StoredObject(file.read(min(info.size, MAX_RECORD_BYTES)), info)
        except FileNotFoundError:
            return None

    def write(self, path: str, data: bytes) -> None:
        write_atomically(self._folder / path, data, self._staging)

    def swap(self, path: str, data: bytes, previous: StoredObject | None) -> StoredObject | None:
        with self._swapping:
            if self.read(path) != previous:
                return None
            self.write(path, data)
            return self.read(path)

    def delete(self, path: str) -> None:
        remove_durably(self._folder / path)

    def listing(self, folder: str) -> Iterator[tuple[str, Info]]:
        for shard in (self._folder / folder).glob("??/"):
            for file in list(os.scandir(shard)):
                if file.is_file() and parse_place(f"{folder}/{shard.name}/{file.name}"):
                    try:
                        yield file.name, _info(file.stat())
                    except FileNotFoundError:  # removed since the scan
                        continue

    def open(self, path: str, offset: int) -> ObjectReader:
        file = (self._folder / path).open("rb", buffering=0)
        file.seek(offset)
        if hasattr(os, "posix_fadvise"):  # a wider read-ahead
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        return file

    def adopt(self, path: str, staged: StagedFile) -> None:
        staged.publish(self._folder / path)


def _info(found: os.stat_result) -> Info:
    return Info(found.st_size, found.st_mtime, f"{found.st_ino}-{found.st_ctime_ns}")
