"""Keeps a cache within its limits: refuses what cannot fit, evicts, and removes unnamed blobs."""

import logging
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from warmkiln.errors import ResourceExhaustedError
from warmkiln_cache.eviction import Arrival, CacheLimits, choose_victims
from warmkiln_cache.index_sync import IndexSync
from warmkiln_cache.storage import BLOBS, MANIFESTS, place
from warmkiln_cache.usage import Counters, Recency

log = logging.getLogger(__name__)

MAX_UNNAMED_BLOBS = 10_000
_RETRY_SECONDS = 10


class Capacity:
    def __init__(
        self, index_sync: IndexSync, limits: CacheLimits, recency: Recency, counters: Counters
    ) -> None:
        self.limits = limits
        self._index_sync = index_sync
        self._index = index_sync.index
        self._recency = recency
        self._counters = counters
        self._arriving_bytes = 0
        self._admitting = threading.Lock()

    def check_could_fit(self, digests: Collection[str], size: int) -> None:
        """Refuse blobs that would not fit even with every unpinned entry gone."""
        limit = self.limits.max_size
        pinned = self._index.pinned()
        if size > limit:
            raise ResourceExhaustedError(
                f"{size} bytes is more than the whole cache, {limit}: raise its --max-size",
                field="size",
            )
        others = {digest for entry in pinned for digest in entry.blobs}.difference(digests)
        taken = sum(self._index.blob_sizes.get(digest, 0) for digest in others)
        if size + taken > limit:
            raise ResourceExhaustedError(
                f"{size} bytes do not fit in {limit} beside {taken} that are pinned: "
                "unpin some entries, or raise the cache's --max-size",
                field="size",
            )

    @contextmanager
    def admitting(self, digest: str, size: int) -> Iterator[None]:
        """Count an upload while it lasts. It evicts nothing until it has proved to be whole."""
        self.check_could_fit([digest], size)
        with self._admitting:
            crowded = len(self._index.unnamed) >= MAX_UNNAMED_BLOBS
            if crowded or self._arriving_bytes + size > self.limits.max_size:
                raise ResourceExhaustedError(
                    "too many uploads are under way, or wait for their manifests: try again",
                    retry_after=_RETRY_SECONDS,
                )
            self._arriving_bytes += size
        try:
            yield
        finally:
            with self._admitting:
                self._arriving_bytes -= size

    def tidy(self) -> None:
        """Catch up with what has expired, been unpinned, or been left by a crash."""
        index = self._index
        limits = self.limits
        too_full = index.size > limits.max_size or len(index.entries) > limits.max_entries
        if too_full or index.garbage(time.time()):
            with self._index_sync.changing():
                self.evict(self._plan(Arrival())[0])

    # The rest must be called inside `IndexSync.changing`.

    def victims_for(self, arrival: Arrival) -> list[str]:
        victims, lacking = self._plan(arrival)
        if lacking:
            raise ResourceExhaustedError(
                "the cache is full of what is pinned or being read; nothing was stored. "
                "Try again, unpin some entries, or raise its --max-size or --max-entries",
                retry_after=_RETRY_SECONDS,
            )
        return victims

    def evict(self, victims: Sequence[str]) -> None:
        for name in victims:
            log.info("evicting %s", name[:12])
            self._index_sync.delete(place(MANIFESTS, name))
            self._counters.add(evictions=1)
        self.collect()

    def collect(self, keeping: Collection[str] = ()) -> None:
        for digest in self._index.garbage(time.time()):
            if digest not in keeping:
                self._index_sync.delete(place(BLOBS, digest))

    def _plan(self, arrival: Arrival) -> tuple[list[str], float]:
        """As a last resort, blobs that wait for their manifests go: they can be sent again."""
        self.collect(keeping=arrival.blobs)
        index = self._index
        sizes = self._index.blob_sizes
        choose = partial(choose_victims, index, self.limits, arrival, self._recency.last_use)
        victims, lacking = choose()
        oldest_first = sorted(index.unnamed, key=index.unnamed.__getitem__)
        waiting = [d for d in oldest_first if d not in arrival.blobs and not index.is_read(d)]
        if not 0 < lacking <= sum(sizes[digest] for digest in waiting):
            return victims, lacking
        for digest in waiting:
            if lacking > 0:
                lacking -= sizes[digest]
                self._index_sync.delete(place(BLOBS, digest))
        return choose()
