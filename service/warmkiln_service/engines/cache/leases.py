"""Settles with the fleet who builds a plan: takes its lease, or waits for whoever has."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, closing
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from warmkiln.cache_client import BuildEvents, CacheClient
from warmkiln.errors import (
    AbortedError,
    BuildFailedError,
    DeadlineExceededError,
    FailedPreconditionError,
    UnavailableError,
    WarmkilnError,
)
from warmkiln.transport import HEARTBEAT_SECONDS, MAX_FAILURE_CHARACTERS
from warmkiln.v1.cache_pb2 import AcquireBuildResponse, Lease
from warmkiln_hosting.background import surviving
from warmkiln_service.engines.cache.connection import CacheConnection, is_outage
from warmkiln_service.engines.keys.keyed import Keyed
from warmkiln_service.engines.warnings import collect_warnings, collected_warnings

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.25


class Published(NamedTuple):
    digest: str  # of the plan's manifest


class FleetFailureError(BuildFailedError):
    """This build failed on some replica, and the cache remembers that for `retry_after` s."""


class NobodyBuildsError(FailedPreconditionError):
    """This replica never builds, and no other has."""


@dataclass(frozen=True)
class LeaseSettings:
    holder: str
    builds: bool
    lease_seconds: int
    wait_seconds: int  # how long one that never builds waits for another to start
    max_waits: int


class BuildLeases:
    """`unwanted` is the digest of a manifest that this replica could not use."""

    def __init__(self, connection: CacheConnection, terms: LeaseSettings) -> None:
        self.builds = terms.builds
        self._connection = connection
        self._terms = terms
        # One for each wait or lease, so that no renewal queues behind a download.
        self._threads = ThreadPoolExecutor(2 * terms.max_waits, "cache-leases")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def acquire(
        self,
        spec: Keyed,
        unwanted: str,
        is_awaited: Callable[[], bool],
        on_waiting: Callable[[], None],
    ) -> Lease | Published | None:
        """None if the cache cannot settle it, and this replica should build for itself."""
        # If the cache only restarts, replicas should not all build what it may have, or soon get.
        another_builds = False
        heard_at = time.monotonic()
        async with aclosing(self._events(spec, unwanted, watch_only=False)) as events:
            async for event in events:
                if isinstance(event, WarmkilnError):
                    can_wait = another_builds or not is_awaited()
                    is_brief = time.monotonic() - heard_at < self._terms.lease_seconds
                    if not (can_wait and is_brief and is_outage(event)):
                        self._connection.warn(event)
                        break
                elif event.HasField("lease"):
                    return event.lease
                elif published := _ending(event):
                    return published
                else:
                    another_builds = True
                    heard_at = time.monotonic()
                on_waiting()
        return None

    async def await_another(self, spec: Keyed, unwanted: str) -> Published:
        """Waits for as long as someone is building, and `wait_seconds` for someone to start."""
        wait_seconds = self._terms.wait_seconds
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(wait_seconds) as limit:

                def hear(event: AcquireBuildResponse | WarmkilnError) -> None:
                    if isinstance(event, WarmkilnError):
                        self._connection.warn(event)
                    elif event.HasField("waiting"):
                        limit.reschedule(loop.time() + HEARTBEAT_SECONDS + wait_seconds)

                return await self.until_published(spec, unwanted, hear)
        except TimeoutError:
            raise NobodyBuildsError(
                f"this replica never builds, and no other started on {spec.unnamed} "
                f"within {wait_seconds} s"
                f"{''.join(f' ({warning})' for warning in collected_warnings()[:1])}: "
                "call Compile on a replica that builds, with the same settings and hardware"
            ) from None

    async def until_published(
        self,
        spec: Keyed,
        unwanted: str,
        hear: Callable[[AcquireBuildResponse | WarmkilnError], None] = lambda event: None,
    ) -> Published:
        async with aclosing(self._events(spec, unwanted, watch_only=True)) as events:
            while True:
                hear(event := await anext(events))
                if not isinstance(event, WarmkilnError) and (published := _ending(event)):
                    return published

    @asynccontextmanager
    async def holding(self, lease: Lease | None) -> AsyncIterator[None]:
        if lease is None:
            yield
            return
        renewing = asyncio.create_task(self._keep_renewing(lease))
        try:
            yield
        finally:
            renewing.cancel()
            await self._insist(partial(self._connection.client.release_build, lease))

    async def report_failure(
        self, lease: Lease, failure: str, retry_seconds: int, only_these_weights: bool
    ) -> bool:
        """Ends the lease. Says whether the cache heard."""
        return await self._insist(
            lambda: self._connection.client.release_build(
                lease,
                failure[:MAX_FAILURE_CHARACTERS],
                retry_seconds=retry_seconds,
                only_for_purpose=only_these_weights,
            )
        )

    async def _keep_renewing(self, lease: Lease) -> None:
        while True:
            await asyncio.sleep(self._terms.lease_seconds / 4)
            with surviving("renewing a lease"):
                try:
                    await self._insist(partial(self._connection.client.renew_build, lease))
                except AbortedError:
                    log.warning("the lease on %s has ended; building on", lease.key_digest[:12])
                    return

    async def _insist(self, call: Callable[[], None]) -> bool:
        """Even during an outage: one that is over by now should not cost a lease."""
        try:
            with self._connection.in_use(insist=True):
                await asyncio.wrap_future(self._threads.submit(copy_context().run, call))
        except AbortedError:
            raise
        except WarmkilnError as error:
            with collect_warnings():  # it is logged, and is of no concern to a caller
                self._connection.warn(error)
            return False
        return True

    async def _events(
        self, spec: Keyed, unwanted: str, watch_only: bool
    ) -> AsyncGenerator[AcquireBuildResponse | WarmkilnError, None]:
        """Without end: after an error it connects again."""
        acquire = partial(
            CacheClient.acquire_build,
            key=spec.plan_key,
            holder=self._terms.holder,
            lease_seconds=self._terms.lease_seconds,
            unwanted_digest=unwanted,
            purpose=spec.digest,
            watch_only=watch_only,
        )
        while True:
            try:
                with self._connection.in_use(), closing(acquire(self._connection.client)) as stream:
                    while True:
                        yield await self._next(stream)
            except WarmkilnError as error:
                yield error
                await asyncio.sleep(_RECONNECT_SECONDS if is_outage(error) else HEARTBEAT_SECONDS)

    async def _next(self, stream: BuildEvents) -> AcquireBuildResponse:
        seconds = self._connection.client.timeout + HEARTBEAT_SECONDS
        waiting = asyncio.wrap_future(self._threads.submit(lambda: next(stream, None)))
        try:
            async with asyncio.timeout(seconds):
                event = await waiting
        except TimeoutError:
            raise DeadlineExceededError(f"no word of a build came for {seconds:g} s") from None
        if event is None:
            raise UnavailableError("the cache ended a stream before the build had ended")
        return event


def _ending(event: AcquireBuildResponse) -> Published | None:
    if event.HasField("failed"):
        told = f"on {event.failed.holder}, {event.failed.failure}"  # any writer's text
        plain = "".join(each for each in told if each.isprintable() or each == "\n")
        raise FleetFailureError(plain, retry_after=event.failed.remaining_seconds)
    return Published(event.published) if event.published else None
