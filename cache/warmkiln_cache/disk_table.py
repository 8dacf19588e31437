"""A diskcache index that can be thrown away: whatever it holds can be worked out again."""

import logging
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import diskcache
from diskcache.core import MODE_RAW

log = logging.getLogger(__name__)


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """diskcache unpickles what it reads, and does not sync values that it keeps in files."""

    def put(self, key: str) -> tuple[str, bool]:
        return key, True

    def get(self, key: object, raw: bool) -> str:
        if not raw or not isinstance(key, str):
            raise sqlite3.DatabaseError("the index holds a key that is not text")
        return key

    def store(self, value: bytes, read: bool, key: object = None) -> tuple[int, int, None, Any]:
        return 0, MODE_RAW, None, sqlite3.Binary(value)

    def fetch(self, mode: int, filename: object, value: object, read: bool) -> bytes:
        if mode != MODE_RAW or not isinstance(value, bytes):
            raise sqlite3.DatabaseError("the index holds a value that is not inline bytes")
        return value


class DiskTable:
    """Text keys to bytes, in the order in which they were first set."""

    def __init__(self, folder: Path) -> None:
        try:
            self._open(folder)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            log.warning("the index in %s is damaged (%s); starting it again", folder, error)
            shutil.rmtree(folder)
            self._open(folder)

    def _open(self, folder: Path) -> None:
        self._table = diskcache.Cache(
            str(folder), disk=_BytesOnly, eviction_policy="none", cull_limit=0, sqlite_synchronous=2
        )
        for name in self._table:  # meet any damage now, while it can still be repaired
            self._table.get(name)

    def get(self, name: str) -> bytes | None:
        value: bytes | None = self._table.get(name, retry=True)
        return value

    def set(self, name: str, value: bytes) -> None:
        self._table.set(name, value, retry=True)

    def delete(self, name: str) -> None:
        self._table.delete(name, retry=True)

    def newest_first(self) -> Iterator[str]:
        yield from reversed(self._table)

    def batch(self) -> AbstractContextManager[None]:
        """One sync for many changes. Stay in one thread inside it."""
        transaction: AbstractContextManager[None] = self._table.transact(retry=True)
        return transaction

    def close(self) -> None:
        self._table.close()
