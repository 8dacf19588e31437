"""A saved copy of the index and the counts, so that a restart need not read every manifest.

Nothing in it is needed. If it fails, on a full disk for one, the cache goes on without it.
"""

import logging
import sqlite3
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from warmkiln_hosting.disk_table import DiskTable

log = logging.getLogger(__name__)

_USES, _COUNTERS = "uses", "counters"
_USE = struct.Struct("<64sd")
_BATCH = 2000


class IndexSnapshot:
    def __init__(self, folder: Path) -> None:
        self._table: DiskTable | None = None
        with self._optional():
            self._table = DiskTable(folder)

    def close(self) -> None:
        if self._table:
            self._table.close()

    def manifest(self, name: str, version: str) -> bytes | None:
        known, _, data = self._get(name).partition(b"\n")
        return data if data and known == version.encode() else None

    def keep_manifests(self, manifests: Iterable[tuple[str, str, bytes]]) -> None:
        """Each has its name, its version and its bytes."""
        rows = ((name, version.encode() + b"\n" + data) for name, version, data in manifests)
        while batch := dict(islice(rows, _BATCH)):
            self._change(batch)

    def forget(self, name: str) -> None:
        self._change({name: None})

    def keep_only(self, names: Mapping[str, object]) -> None:
        with self._optional():
            known = list(self._table.newest_first()) if self._table else []
            others = (name for name in known if name not in names)
            self._change({name: None for name in others if name not in (_USES, _COUNTERS)})

    def uses(self) -> Iterator[tuple[str, float]]:
        data = self._get(_USES)
        for name, used in _USE.iter_unpack(data[: len(data) - len(data) % _USE.size]):
            yield name.decode(errors="replace"), used

    def counters(self) -> bytes:
        return self._get(_COUNTERS)

    def keep_usage(self, uses: Iterable[tuple[str, float]], counters: bytes) -> None:
        packed = b"".join(_USE.pack(name.encode(), used) for name, used in uses)
        self._change({_USES: packed, _COUNTERS: counters})

    def _get(self, name: str) -> bytes:
        with self._optional():
            if table := self._table:
                return table.get(name) or b""
        return b""

    def _change(self, rows: Mapping[str, bytes | None]) -> None:
        with self._optional():
            if rows and (table := self._table):
                with table.batch():
                    for name, value in rows.items():
                        if value is None:
                            table.delete(name)
                        else:
                            table.set(name, value)

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            log.warning("the cache's index failed (%s); the next start will repair it", error)
