"""Decides when a build may run: it needs one of this replica's slots, and the fleet's lease."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from typing import Generic, Literal

from warmkiln.context import span
from warmkiln.errors import BuildFailedError, ResourceExhaustedError
from warmkiln.v1.cache_pb2 import Lease
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.build.budget import BuildBudget
from warmkiln_service.engines.cache.leases import BuildLeases, FleetFailureError, Published
from warmkiln_service.engines.entries import LocalBuildError
from warmkiln_service.engines.keys.keyed import SpecT

OnBuild = Callable[[SpecT, str, float], None]  # told how each build ended, and its seconds


@dataclass
class Build(Generic[SpecT]):
    spec: SpecT
    on_a_miss: bool  # only Generate has asked for it
    is_awaited: bool = False  # a caller has waited for it
    is_compiled: bool = False


class BuildSlot:
    """A build's place in the queue, which it gives up while another replica builds."""

    def __init__(self, slots: asyncio.Semaphore) -> None:
        self._slots = slots
        self._taking: asyncio.Task[Literal[True]] | None = None

    def take(self) -> asyncio.Task[Literal[True]]:
        """Joins the queue at once. The result is done when the slot is held."""
        self._taking = self._taking or asyncio.create_task(self._slots.acquire())
        return self._taking

    def close(self) -> None:
        taking = self._taking
        self._taking = None
        if taking and not taking.cancel() and not taking.cancelled():
            self._slots.release()


class BuildQueue(Generic[SpecT]):
    def __init__(self, leases: BuildLeases, settings: Settings, on_build: OnBuild[SpecT]) -> None:
        self.builds = leases.builds
        self._leases = leases
        self._on_build = on_build
        self._budget = BuildBudget(settings.miss_build_seconds_per_hour)
        self._slots = asyncio.Semaphore(settings.max_builds)
        self._max_pending = settings.max_pending_builds

    def check_room(self, pending: int) -> None:
        if pending >= self._max_pending:
            raise ResourceExhaustedError(
                f"{pending} builds are pending, the max_pending_builds: try again later",
                retry_after=60,
            )

    def check_budget(self, build: Build[SpecT]) -> None:
        if build.on_a_miss:
            self._budget.check()

    @contextmanager
    def join(self) -> Iterator[BuildSlot]:
        """It does not wait. Builds start in the order in which they joined."""
        with closing(BuildSlot(self._slots)) as slot:
            if self.builds:
                slot.take()
            yield slot

    async def acquire_lease(
        self, build: Build[SpecT], slot: BuildSlot, unwanted: str, on_waiting: Callable[[], None]
    ) -> Lease | Published | None:
        """None if the cache is away. `on_waiting` is called while another replica has the lease."""

        def wait() -> None:
            slot.close()
            on_waiting()

        if not self.builds:
            wait()
            return await self._leases.await_another(build.spec, unwanted)
        # The slot comes first, or one replica would hold the leases on all that it has queued.
        if not slot.take().done() and (published := await self._queue(build, slot, unwanted)):
            return published
        return await self._leases.acquire(build.spec, unwanted, lambda: build.is_awaited, wait)

    @asynccontextmanager
    async def running(
        self, build: Build[SpecT], slot: BuildSlot, lease: Lease | None, retry_seconds: int
    ) -> AsyncIterator[None]:
        """Holds the slot and the lease. After a failure, the fleet waits for `retry_seconds`."""
        async with self._leases.holding(lease):
            await slot.take()
            self.check_budget(build)  # the builds ahead of it may have spent the rest
            try:
                with self._counted(build):
                    yield
            except LocalBuildError:
                raise
            except BuildFailedError as error:
                # A failed check may be the fault of these weights, and must not stop other models.
                if lease and await self._leases.report_failure(
                    lease, str(error), retry_seconds, only_these_weights=build.is_compiled
                ):
                    raise FleetFailureError(str(error), retry_after=retry_seconds) from error
                raise

    async def _queue(self, build: Build[SpecT], slot: BuildSlot, unwanted: str) -> Published | None:
        """Waits for a slot, unless another replica publishes the plan first."""
        watching = asyncio.create_task(self._leases.until_published(build.spec, unwanted))
        try:
            await asyncio.wait([slot.take(), watching], return_when=asyncio.FIRST_COMPLETED)
            return watching.result() if watching.done() else None
        finally:
            watching.cancel()

    @contextmanager
    def _counted(self, build: Build[SpecT]) -> Iterator[None]:
        started = time.monotonic()
        result = "failed"
        try:
            with span("build") as current:
                current.set_attributes({"engine": str(build.spec), "key": build.spec.digest})
                yield
            result = "built"
        finally:
            seconds = time.monotonic() - started
            self._on_build(build.spec, result, seconds)
            if build.on_a_miss:
                self._budget.spend(seconds)
