"""The line to one cache. After an outage no request waits for it, until a probe gets an answer."""

import asyncio
import logging
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import TypeVar

import grpc

from warmkiln import CacheClient
from warmkiln.errors import WarmkilnError
from warmkiln_hosting.background import surviving
from warmkiln_hosting.watched import Watched
from warmkiln_service.engines.warnings import warn

log = logging.getLogger(__name__)

T = TypeVar("T")
_THREADS = 8
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.25, 8
_OUTAGES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.UNAUTHENTICATED,
)


def is_outage(error: WarmkilnError) -> bool:
    return error.code in _OUTAGES


class CacheConnection:
    def __init__(self, clients: Watched[CacheClient], name: str, consequence: str) -> None:
        """`name` and `consequence` word the warning that callers get."""
        self.client = clients.current()
        self._clients = clients
        self._name = name
        self._consequence = consequence
        # Its own, so that a cache that hangs cannot hold up requests whose engines are loaded.
        self._threads = ThreadPoolExecutor(_THREADS, "cache-client")
        self._outage: WarmkilnError | None = None
        self._probing: asyncio.Task[None] | None = None

    @property
    def is_up(self) -> bool:
        return self._outage is None

    def close(self) -> None:
        if self._probing:
            self._probing.cancel()
        self.client.close()
        self._threads.shutdown(cancel_futures=True)

    async def call(self, work: Callable[[CacheClient], T], *, insist: bool = False) -> T:
        def in_thread() -> T:
            self._check_up(insist)  # it may have failed while this waited for a thread
            return work(self.client)

        with self.in_use(insist=insist):
            return await asyncio.wrap_future(self._threads.submit(copy_context().run, in_thread))

    async def aside(self, work: Callable[[CacheClient], T]) -> T:
        """For a call that no engine depends on. Its failure starts no outage."""
        self._check_up(insist=False)
        return await asyncio.wrap_future(self._threads.submit(work, self.client))

    @contextmanager
    def in_use(self, *, insist: bool = False) -> Iterator[None]:
        """Fails at once during an outage, unless told to insist, and notices when one begins."""
        self._check_up(insist)
        try:
            yield
        except WarmkilnError as error:
            if is_outage(error) and self.is_up:
                log.warning("%s failed: %s", self._name, error)
                self._outage = error
                self._probing = asyncio.create_task(self._probe(), context=Context())
            raise

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Whatever the cache does wrong inside becomes a warning."""
        try:
            yield
        except WarmkilnError as error:
            self.warn(error)

    def warn(self, error: WarmkilnError) -> None:
        if is_outage(error):
            warning = f"{self._name} failed ({error.code.name}): {self._consequence}"
        else:
            warning = f"{self._name} failed ({error.code.name}): {error}"
            log.warning("%s", warning)
        warn(warning)

    def _check_up(self, insist: bool) -> None:
        if (outage := self._outage) and not insist:
            raise type(outage)(str(outage))

    async def _probe(self) -> None:
        rest = _FIRST_REST_SECONDS
        while self._outage:
            await asyncio.sleep(rest * random.uniform(0.5, 1))  # so that a fleet does not stampede
            rest = min(2 * rest, _LONGEST_REST_SECONDS)
            with surviving(f"probing {self._name}"):
                if await self._answers():
                    log.info("%s answers again", self._name)
                    self._outage = None

    async def _answers(self) -> bool:
        if (renewed := self._clients.current()) is not self.client:  # credentials rotated
            self.client.close()
            self.client = renewed
        try:
            await self.call(lambda cache: cache.lookup({"probe": ""}, peek=True), insist=True)
        except WarmkilnError as error:
            return not is_outage(error)
        return True
