"""What a cache holds, in memory. One thread changes it at a time; any may read it."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warmkiln.v1.cache_pb2 import Manifest
from warmkiln_cache.nearest import NearestKeys
from warmkiln_cache.storage import Info

GRACE_SECONDS = 900  # how long a new blob may wait for its manifest


@dataclass(slots=True)
class Entry:
    info: Info  # its manifest's
    blobs: tuple[str, ...]
    used: float
    key_number: int


class Index:
    """An entry's name is the digest of its key."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.blob_sizes: dict[str, int] = {}
        self.namers: Counter[str] = Counter()  # how many entries name each blob
        self.unnamed: dict[str, float] = {}  # stored blobs that none names, and when each may go
        self.pins: set[str] = set()
        self.keys = NearestKeys()
        self.blob_bytes = 0
        self.manifest_bytes = 0
        self._readers: Counter[str] = Counter()
        self._counting_readers = threading.Lock()

    @property
    def size(self) -> int:
        return self.blob_bytes + self.manifest_bytes

    def set_entry(self, name: str, manifest: Manifest, info: Info) -> None:
        used = self.entries[name].used if name in self.entries else info.modified
        self.drop_entry(name)
        blobs = tuple({sys.intern(blob.digest) for blob in manifest.blobs})
        self.entries[name] = Entry(info, blobs, used, self.keys.add(manifest.key.fields))
        self.manifest_bytes += info.size
        for digest in blobs:
            self.namers[digest] += 1
            self.unnamed.pop(digest, None)

    def drop_entry(self, name: str) -> None:
        if entry := self.entries.pop(name, None):
            self.keys.remove(entry.key_number)
            self.manifest_bytes -= entry.info.size
            for digest in entry.blobs:
                if _count_down(self.namers, digest) and digest in self.blob_sizes:
                    self.unnamed[digest] = 0

    def set_blob(self, digest: str, info: Info) -> None:
        self.blob_bytes += info.size - self.blob_sizes.get(digest, 0)
        self.blob_sizes[sys.intern(digest)] = info.size
        if digest not in self.namers:
            self.unnamed[digest] = info.modified + GRACE_SECONDS

    def drop_blob(self, digest: str) -> None:
        self.blob_bytes -= self.blob_sizes.pop(digest, 0)
        self.unnamed.pop(digest, None)

    def garbage(self, now: float) -> list[str]:
        waiting = self.unnamed.copy().items()
        return [digest for digest, until in waiting if until <= now and not self.is_read(digest)]

    def pinned(self) -> list[Entry]:
        return [entry for name in self.pins.copy() if (entry := self.entries.get(name))]

    def is_read(self, digest: str) -> bool:
        return digest in self._readers

    @contextmanager
    def reading(self, digest: str) -> Iterator[None]:
        with self._counting_readers:
            self._readers[digest] += 1
        try:
            yield
        finally:
            with self._counting_readers:
                _count_down(self._readers, digest)


def _count_down(counts: Counter[str], name: str) -> bool:
    """Whether that was the last."""
    counts[name] -= 1
    if not counts[name]:
        del counts[name]
    return name not in counts
