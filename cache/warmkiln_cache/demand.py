"""The fleet's demand: one stored record, to which each cache server adds what it is told."""

import hashlib
import logging
import threading
import time
from collections.abc import Container, Sequence

from warmkiln.v1.cache_pb2 import Demand, DemandRecord
from warmkiln_cache.demand_table import DemandTable
from warmkiln_cache.storage import DEMAND, Storage, StoredObject

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_CHECKSUM_BYTES = 32
_SWAP_ATTEMPTS = 5
_SHARED_SECONDS = 1


class FleetDemand:
    def __init__(self, storage: Storage, entries: Container[str]) -> None:
        """`entries` has the digests of the keys that are cached."""
        self._storage = storage
        self._entries = entries
        self._unsaved = DemandTable()
        self._adding = threading.Lock()
        self._saving = threading.Lock()  # so that no reader sees counts twice, or not at all
        self._wanted = list[Demand]()
        self._wanted_until = 0.0
        self._asking = threading.Lock()
        self._unusable = ""  # the version of a record that has been warned of

    def report(self, demand: Sequence[Demand]) -> None:
        with self._adding:
            self._unsaved.extend(demand)

    def listing(self) -> list[Demand]:
        listed = self._merged()
        for each in listed:
            each.cached = bool(each.plans) and not self._lacking(each.plans)
            each.wanted_plans[:] = self._lacking(each.wanted_plans)
        return listed

    def wanted(self) -> list[Demand]:
        """Every builder keeps asking, so they share counts that may be a second old."""
        with self._asking:
            if time.monotonic() >= self._wanted_until:
                self._wanted = sorted(self._merged(), key=lambda each: -each.unbuilt_misses)
                self._wanted_until = time.monotonic() + _SHARED_SECONDS
            return [
                Demand(kind=each.kind, unbuilt_misses=each.unbuilt_misses, wanted_plans=plans)
                for each in self._wanted
                if each.unbuilt_misses and (plans := self._lacking(each.wanted_plans))
            ]

    def save(self) -> None:
        with self._saving:
            with self._adding:
                taken = self._unsaved
                self._unsaved = DemandTable()
            is_saved = not taken
            try:
                is_saved = is_saved or any(self._store(taken) for _ in range(_SWAP_ATTEMPTS))
            finally:
                if not is_saved:
                    with self._adding:
                        self._unsaved = taken.then(self._unsaved)

    def _merged(self) -> list[Demand]:
        with self._saving:
            stored = self._decode(self._storage.read(DEMAND)) or DemandRecord()
            with self._adding:
                unsaved = DemandTable().then(self._unsaved)
        return _with(stored, unsaved)

    def _lacking(self, plans: Sequence[bytes]) -> list[bytes]:
        return [each for each in plans if each.hex() not in self._entries]

    def _store(self, added: DemandTable) -> bool:
        """False if another server wrote meanwhile, or if a later release's record is there."""
        if (stored := self._decode(previous := self._storage.read(DEMAND))) is None:
            return False
        data = DemandRecord(
            format_version=FORMAT_VERSION, unix_seconds=time.time(), demand=_with(stored, added)
        ).SerializeToString()
        return bool(self._storage.swap(DEMAND, hashlib.sha256(data).digest() + data, previous))

    def _decode(self, found: StoredObject | None) -> DemandRecord | None:
        """An empty record in place of a damaged one, and None for one of another version."""
        if not found:
            return DemandRecord()
        checksum = found.data[:_CHECKSUM_BYTES]
        data = found.data[_CHECKSUM_BYTES:]
        if hashlib.sha256(data).digest() != checksum:
            self._warn(found, "is damaged, so the counts start again")
            return DemandRecord()
        if (record := DemandRecord.FromString(data)).format_version != FORMAT_VERSION:
            self._warn(found, "is of a later release, and is left as it is")
            return None
        return record

    def _warn(self, found: StoredObject, problem: str) -> None:
        if found.info.version != self._unusable:
            self._unusable = found.info.version
            log.warning("the record of demand %s", problem)


def _with(stored: DemandRecord, added: DemandTable) -> list[Demand]:
    age = time.time() - stored.unix_seconds
    return DemandTable(reversed(stored.demand)).then(added, age).messages()
