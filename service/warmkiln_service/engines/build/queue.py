"""Sees that a missing engine gets built once: here when a slot is free, or by another replica."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Literal

from warmkiln.context import span
from warmkiln.errors import BuildFailedError
from warmkiln.v1.cache_pb2 import Lease
from warmkiln_service.engines.build.budget import BuildBudget
from warmkiln_service.engines.cache.leases import BuildLeases, Published
from warmkiln_service.engines.entries import EngineEntry, EngineState, EngineUse
from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.engines.loader import EngineLoader


class _Slot:
    """One engine's hold on a build slot, which it gives up while another replica builds."""

    def __init__(self, slots: asyncio.Semaphore) -> None:
        self._slots = slots
        self._taking: asyncio.Task[Literal[True]] | None = None

    def take(self) -> asyncio.Task[Literal[True]]:
        """Joins the queue at once. The result is done when the slot is held."""
        self._taking = self._taking or asyncio.create_task(self._slots.acquire())
        return self._taking

    def close(self) -> None:
        taking, self._taking = self._taking, None
        if taking and not taking.cancel() and not taking.cancelled():
            self._slots.release()


class BuildQueue:
    def __init__(
        self,
        loader: EngineLoader,
        leases: BuildLeases,
        max_builds: int,
        cache_is_shared: bool,
        budget: BuildBudget,
        on_build: Callable[[EngineSpec, str, float], None],
    ) -> None:
        """`on_build` is told how each build ended, and its seconds."""
        self.budget, self._on_build = budget, on_build
        self.builds = leases.builds
        self.cache_is_shared = cache_is_shared
        self._loader = loader
        self._leases = leases
        self._slots = asyncio.Semaphore(max_builds)

    async def obtain(
        self, entry: EngineEntry, retry_seconds: int, warnings: list[str]
    ) -> EngineUse:
        """If the build fails here, the fleet is told to leave it for `retry_seconds`."""
        unwanted = ""
        while True:
            with closing(_Slot(self._slots)) as slot:
                if self.builds:
                    slot.take()  # before the lookup, so that builds start in the order asked for
                if use := await self._loader.without_building(entry, warnings, again=True):
                    return use
                grant = await self._acquire(entry, unwanted, slot, warnings)
                if not isinstance(grant, Published):
                    return await self._build(entry, grant, slot, retry_seconds, warnings)
                unwanted = grant.digest  # if we come round again, it was of no use

    async def _acquire(
        self, entry: EngineEntry, unwanted: str, slot: _Slot, warnings: list[str]
    ) -> Lease | Published | None:
        def on_waiting() -> None:
            slot.close()
            if entry.state is not EngineState.WAITING:
                entry.enter(EngineState.WAITING)

        if not self.builds:
            on_waiting()
            return await self._leases.await_another(entry.spec, unwanted, warnings)
        # The slot comes first, or one replica would hold the leases on all that it has queued.
        if not slot.take().done() and (published := await self._queue(entry, unwanted, slot)):
            return published
        return await self._leases.acquire(
            entry.spec, unwanted, lambda: entry.is_awaited, on_waiting, warnings
        )

    async def _queue(self, entry: EngineEntry, unwanted: str, slot: _Slot) -> Published | None:
        """Wait for a slot, unless another replica publishes the plan first."""
        watching = asyncio.create_task(self._leases.until_published(entry.spec, unwanted))
        try:
            await asyncio.wait([slot.take(), watching], return_when=asyncio.FIRST_COMPLETED)
            return watching.result() if watching.done() else None
        finally:
            watching.cancel()

    async def _build(
        self,
        entry: EngineEntry,
        lease: Lease | None,
        slot: _Slot,
        retry_seconds: int,
        warnings: list[str],
    ) -> EngineUse:
        async with self._leases.holding(lease):
            if entry.state is EngineState.WAITING:
                entry.enter(EngineState.QUEUED)
            await slot.take()
            if entry.on_a_miss:
                self.budget.check()  # the builds ahead of it may have spent the rest
            try:
                with self._counted(entry):
                    return await self._loader.build(entry, lease, warnings)
            except BuildFailedError as error:
                # A failed check may be the fault of these weights, and must not stop other models.
                checked = entry.state is EngineState.CHECKING
                if lease and await self._leases.report_failure(
                    lease, str(error), retry_seconds, only_these_weights=checked
                ):
                    entry.fleet_remembers = self.cache_is_shared
                raise

    @contextmanager
    def _counted(self, entry: EngineEntry) -> Iterator[None]:
        started, result = time.monotonic(), "failed"
        try:
            with span("build") as current:
                current.set_attributes({"engine": str(entry.spec), "key": entry.spec.digest})
                yield
            result = "built"
        finally:
            seconds = time.monotonic() - started
            self._on_build(entry.spec, result, seconds)
            if entry.on_a_miss:
                self.budget.spend(seconds)
