"""Threads and memory for reading requests, whose images can be large."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from warmkiln_hosting.allocator import return_freed_memory
from warmkiln_service.memory.eviction import Item
from warmkiln_service.memory.limits import RAM
from warmkiln_service.memory.residency import (
    POLL_SECONDS,
    Allocation,
    Label,
    Reservation,
    Residency,
)

T = TypeVar("T")
Room = Callable[[int], AbstractContextManager[None]]  # waits for that many bytes of RAM
_LINGER_SECONDS = 1  # gRPC holds a request until it has sent the reply
_UNCOUNTED_BYTES = 32 << 20  # or else a small image would wait behind the large ones


class RequestDecoder:
    def __init__(self, residency: Residency, threads: int) -> None:
        """With a thread for every open call, one that waits for room holds up no other."""
        self._residency = residency
        self._threads = ThreadPoolExecutor(threads, "reader")
        self._had_large_images = False

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def run(self, read: Callable[[Room], T]) -> T:
        has_left = threading.Event()
        work = partial(copy_context().run, read, partial(self._room, has_left))
        try:
            return await asyncio.wrap_future(self._threads.submit(work))
        finally:
            has_left.set()

    def on_idle(self) -> None:
        """Large requests leave a large heap. Other ones' heap is kept, for the next to reuse."""
        if self._had_large_images:
            self._had_large_images = False
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, return_freed_memory)

    @contextmanager
    def _room(self, has_left: threading.Event, size: int) -> Iterator[None]:
        if size <= _UNCOUNTED_BYTES:
            yield
            return
        items = frozenset([Item(object(), RAM, size)])
        allocation = Allocation(Label("a request", "images", "decoding"), items, lambda: None)
        reservation = Reservation({allocation: "kept"}, "check")
        try:
            while not self._residency.take(reservation):
                if has_left.wait(POLL_SECONDS):
                    raise CancelledError
            yield
        finally:
            self._residency.release(reservation)
            self._had_large_images = True
            return_freed_memory()
