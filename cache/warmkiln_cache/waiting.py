"""Wakes those who wait on a key when its entry or its lease changes."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from warmkiln.errors import ResourceExhaustedError

MAX_WAITERS = 10_000


class Waiters:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._bells: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self._count = 0
        self.closed = False

    def wake(self, name: str | None) -> None:
        """From any thread. None wakes everyone."""
        self._loop.call_soon_threadsafe(self._ring, name)

    def close(self) -> None:
        self.closed = True
        self._ring(None)

    @contextmanager
    def bell(self, name: str) -> Iterator[asyncio.Event]:
        if self._count >= MAX_WAITERS:
            raise ResourceExhaustedError(
                f"{MAX_WAITERS} callers already wait for builds: try again", retry_after=10
            )
        bell = asyncio.Event()
        self._bells[name].add(bell)
        self._count += 1
        try:
            yield bell
        finally:
            self._count -= 1
            self._bells[name].remove(bell)
            if not self._bells[name]:
                del self._bells[name]

    def _ring(self, name: str | None) -> None:
        for bells in self._bells.values() if name is None else [self._bells.get(name, ())]:
            for bell in bells:
                bell.set()
