"""Which entries have to go. Nothing goes unless that makes enough room."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from warmkiln_cache.index import Index

DEFAULT_MAX_SIZE = 20 << 30
DEFAULT_MAX_ENTRIES = 250_000


@dataclass(frozen=True)
class CacheLimits:
    max_size: int = DEFAULT_MAX_SIZE
    max_entries: int = DEFAULT_MAX_ENTRIES


@dataclass(frozen=True)
class Arrival:
    """An entry that is about to be committed, and what it adds."""

    name: str = ""
    blobs: Collection[str] = ()
    added_bytes: int = 0
    added_entries: int = 0


def choose_victims(
    index: Index, limits: CacheLimits, arrival: Arrival, last_use: Callable[[str], float]
) -> tuple[list[str], float]:
    """The entries to evict, least recently used first, and the bytes that would still lack."""
    excess_bytes = index.size + arrival.added_bytes - limits.max_size
    excess_entries = len(index.entries) + arrival.added_entries - limits.max_entries
    victims = list[str]()
    released = Counter[str]()
    freed = set[str]()
    candidates = _oldest_first(index, arrival.name, last_use)
    while excess_bytes > 0 or excess_entries > 0:
        if (name := next(candidates, None)) is None:
            return victims, math.inf if excess_entries > 0 else excess_bytes
        victims.append(name)
        excess_bytes -= index.entries[name].info.size
        excess_entries -= 1
        for digest in index.entries[name].blobs:
            released[digest] += 1
            if released[digest] == index.namers[digest] and digest not in arrival.blobs:
                freed.add(digest)
                excess_bytes -= index.blob_sizes.get(digest, 0)
    # A plan's own entry is seldom looked up while engines that name its blobs are. Evicting it
    # would free next to nothing, and cost the next fine-tune a build.
    spared = set()
    for name in reversed(victims):
        entry = index.entries[name]
        if freed.isdisjoint(entry.blobs) and excess_bytes + entry.info.size <= 0 > excess_entries:
            spared.add(name)
            excess_bytes += entry.info.size
            excess_entries += 1
    return [name for name in victims if name not in spared], 0


def _oldest_first(index: Index, arriving: str, last_use: Callable[[str], float]) -> Iterator[str]:
    heap = [(entry.used, name) for name, entry in index.entries.items()]
    heapq.heapify(heap)
    while heap:
        used, name = heapq.heappop(heap)
        if name == arriving or name in index.pins:
            continue
        if any(map(index.is_read, index.entries[name].blobs)):
            continue
        if (later := last_use(name)) > used:  # another server may know of a later use
            heapq.heappush(heap, (later, name))
        else:
            yield name
