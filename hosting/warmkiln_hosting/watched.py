"""What files hold, read again when they change: certificates and tokens rotate under a server."""

import logging
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from warmkiln.errors import WarmkilnError

log = logging.getLogger(__name__)

T = TypeVar("T")


class Watched(Generic[T]):
    def __init__(self, files: Iterable[Path | None], read: Callable[[], T]) -> None:
        self._files = [each for each in files if each]
        self._read = read
        self._lock = threading.Lock()
        self._seen = self._look()
        self._value = read()

    def current(self) -> T:
        """The last good value: a certificate and its key are seldom replaced at one instant."""
        with self._lock:
            if (seen := self._look()) != self._seen:
                self._seen = seen
                try:
                    self._value = self._read()
                    log.info("read %s again", ", ".join(each.name for each in self._files))
                except WarmkilnError as error:
                    log.error("%s. What was read before stays in use", error)
            return self._value

    def _look(self) -> list[object]:
        return list(map(_identity, self._files))


def identity_of(path: Path) -> list[int]:
    # ctime shows an overwrite even when mtime was put back.
    found = path.stat()
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]


def _identity(path: Path) -> object:
    try:
        return identity_of(path)
    except OSError as error:  # reading it will say so
        return error.errno
