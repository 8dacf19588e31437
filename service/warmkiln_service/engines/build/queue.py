"""Sees that a missing engine gets built once: here when a slot is free, or by another replica."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Literal

from warmkiln.context import span
from warmkiln.errors import BuildFailedError
from warmkiln.v1.cache_pb2 import Lease
from warmkiln_service.engines.build.budget import Allowance
from warmkiln_service.engines.cache.leases import Claims, Published
from warmkiln_service.engines.entries import Record, State, Use
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.loader import Workshop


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


class Foreman:
    def __init__(
        self,
        workshop: Workshop,
        claims: Claims,
        max_builds: int,
        cache_is_shared: bool,
        allowance: Allowance,
        on_build: Callable[[Need, str, float], None],
    ) -> None:
        """`on_build` is told how each build ended, and its seconds."""
        self.allowance, self._on_build = allowance, on_build
        self.builds = claims.builds
        self.cache_is_shared = cache_is_shared
        self._workshop = workshop
        self._claims = claims
        self._slots = asyncio.Semaphore(max_builds)

    async def obtain(self, record: Record, retry_seconds: int, warnings: list[str]) -> Use:
        """If the build fails here, the fleet is told to leave it for `retry_seconds`."""
        unwanted = ""
        while True:
            with closing(_Slot(self._slots)) as slot:
                if self.builds:
                    slot.take()  # before the lookup, so that builds start in the order asked for
                if use := await self._workshop.without_building(record, warnings, again=True):
                    return use
                claim = await self._claim(record, unwanted, slot, warnings)
                if not isinstance(claim, Published):
                    return await self._build(record, claim, slot, retry_seconds, warnings)
                unwanted = claim.digest  # if we come round again, it was of no use

    async def _claim(
        self, record: Record, unwanted: str, slot: _Slot, warnings: list[str]
    ) -> Lease | Published | None:
        def on_waiting() -> None:
            slot.close()
            if record.state is not State.WAITING:
                record.enter(State.WAITING)

        if not self.builds:
            on_waiting()
            return await self._claims.await_another(record.need, unwanted, warnings)
        # The slot comes first, or one replica would hold the leases on all that it has queued.
        if not slot.take().done() and (published := await self._queue(record, unwanted, slot)):
            return published
        return await self._claims.claim(
            record.need, unwanted, lambda: record.is_awaited, on_waiting, warnings
        )

    async def _queue(self, record: Record, unwanted: str, slot: _Slot) -> Published | None:
        """Wait for a slot, unless another replica publishes the plan first."""
        watching = asyncio.create_task(self._claims.until_published(record.need, unwanted))
        try:
            await asyncio.wait([slot.take(), watching], return_when=asyncio.FIRST_COMPLETED)
            return watching.result() if watching.done() else None
        finally:
            watching.cancel()

    async def _build(
        self,
        record: Record,
        lease: Lease | None,
        slot: _Slot,
        retry_seconds: int,
        warnings: list[str],
    ) -> Use:
        async with self._claims.holding(lease):
            if record.state is State.WAITING:
                record.enter(State.QUEUED)
            await slot.take()
            if record.on_a_miss:
                self.allowance.check()  # the builds ahead of it may have spent the rest
            try:
                with self._counted(record):
                    return await self._workshop.build(record, lease, warnings)
            except BuildFailedError as error:
                # A failed check may be the fault of these weights, and must not stop other models.
                checked = record.state is State.CHECKING
                if lease and await self._claims.report_failure(
                    lease, str(error), retry_seconds, only_these_weights=checked
                ):
                    record.fleet_remembers = self.cache_is_shared
                raise

    @contextmanager
    def _counted(self, record: Record) -> Iterator[None]:
        started, result = time.monotonic(), "failed"
        try:
            with span("build") as current:
                current.set_attributes({"engine": str(record.need), "key": record.need.digest})
                yield
            result = "built"
        finally:
            seconds = time.monotonic() - started
            self._on_build(record.need, result, seconds)
            if record.on_a_miss:
                self.allowance.spend(seconds)
