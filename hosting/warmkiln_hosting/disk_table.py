"""A diskcache index that can be thrown away: whatever it holds can be worked out again."""

import errno
import logging
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diskcache
from diskcache.core import MODE_RAW

log = logging.getLogger(__name__)

# What sqlite says when the machine has failed, and the file may be whole.
_OF_THE_MACHINE = (
    *("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN"),
    *("SQLITE_READONLY", "SQLITE_NOMEM", "SQLITE_BUSY"),
)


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
        self._folder = folder
        try:
            self._open(folder)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            log.warning("the index in %s is damaged (%s); starting it again", folder, error)
            shutil.rmtree(folder)
            self._open(folder)

    def _open(self, folder: Path) -> None:
        settings = {"eviction_policy": "none", "cull_limit": 0, "sqlite_synchronous": 2}
        with self._as_os_errors():
            self._table = diskcache.Cache(str(folder), disk=_BytesOnly, **settings)
            for name in self._table:  # meet any damage now, while it can still be repaired
                self._table.get(name)

    def get(self, name: str) -> bytes | None:
        with self._as_os_errors():
            value: bytes | None = self._table.get(name, retry=True)
        return value

    def set(self, name: str, value: bytes) -> None:
        with self._as_os_errors():
            self._table.set(name, value, retry=True)

    def delete(self, name: str) -> None:
        with self._as_os_errors():
            self._table.delete(name, retry=True)

    def newest_first(self) -> Iterator[str]:
        yield from reversed(self._table)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """One sync for many changes. Stay in one thread inside it."""
        with self._as_os_errors(), self._table.transact(retry=True):
            yield

    def close(self) -> None:
        self._table.close()

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if not getattr(error, "sqlite_errorname", "").startswith(_OF_THE_MACHINE):
                raise
            problem = f"the disk is full or cannot be written ({error})"
            raise OSError(errno.ENOSPC, problem, str(self._folder)) from None
