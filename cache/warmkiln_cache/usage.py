"""How a cache is used: when each entry last was, and the counts that operators see."""

import logging
import math
import threading
import time
from collections.abc import Sequence

from google.protobuf.message import DecodeError

from warmkiln.manifests import number_in
from warmkiln.v1.cache_pb2 import GetStatsResponse, Manifest
from warmkiln_cache.index import Index
from warmkiln_cache.index_snapshot import IndexSnapshot
from warmkiln_cache.storage import USES, Storage, place

log = logging.getLogger(__name__)

_MAX_COUNTED_FIELDS = 256
_LONGEST_BUILD_SECONDS = 7 * 24 * 3600


class Recency:
    """On a bucket each use is also left as a small object, for the other servers."""

    def __init__(self, storage: Storage, index: Index, snapshot: IndexSnapshot) -> None:
        self._storage = storage
        self._index = index
        self._unshared: dict[str, float] = {}
        self.latest = 0.0  # the last use since this server started
        for name, used in snapshot.uses():
            if (entry := index.entries.get(name)) and used <= time.time():
                entry.used = used

    def touch(self, name: str) -> None:
        now = time.time()
        if entry := self._index.entries.get(name):
            entry.used = self.latest = now
        if self._storage.shared:
            self._unshared[name] = now

    def share(self) -> None:
        while self._unshared:
            name, used = self._unshared.popitem()
            self._storage.write(place(USES, name), repr(used).encode())

    def last_use(self, name: str) -> float:
        """By any server."""
        entry = self._index.entries[name]
        if self._storage.shared and (record := self._storage.read(place(USES, name))):
            try:
                entry.used = max(entry.used, float(record.data))
            except ValueError:
                log.warning("the record of the last use of %s is damaged, and is ignored", name)
        return entry.used

    def remove_leftovers(self) -> None:
        for name, _ in self._storage.listing(USES):
            if name not in self._index.entries:
                self._storage.delete(place(USES, name))

    def all(self) -> list[tuple[str, float]]:
        return [(name, entry.used) for name, entry in self._index.entries.copy().items()]


class Counters:
    def __init__(self, saved: bytes) -> None:
        self._lock = threading.Lock()
        try:
            self._counts = GetStatsResponse.FromString(saved)
        except DecodeError:
            log.warning("the cache's saved counts are damaged, and start again")
            self._counts = GetStatsResponse()

    def hit(self, manifest: Manifest) -> None:
        seconds = number_in(manifest, "build_seconds")
        with self._lock:
            self._counts.hits += 1
            if not math.isnan(seconds):
                self._counts.compile_seconds_saved += min(max(seconds, 0), _LONGEST_BUILD_SECONDS)

    def miss(self, reason: str, fields: Sequence[str]) -> None:
        with self._lock:
            self._counts.misses[reason] += 1
            mismatches = self._counts.mismatches
            for name in fields:
                if name in mismatches or len(mismatches) < _MAX_COUNTED_FIELDS:
                    mismatches[name] += 1

    def add(self, *, bytes_read: int = 0, bytes_written: int = 0, evictions: int = 0) -> None:
        with self._lock:
            self._counts.bytes_read += bytes_read
            self._counts.bytes_written += bytes_written
            self._counts.evictions += evictions

    def encoded(self) -> bytes:
        with self._lock:
            return self._counts.SerializeToString(deterministic=True)
