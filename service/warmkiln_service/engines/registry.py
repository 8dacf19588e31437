"""A replica's engines. Callers who want the same one share one lookup and one build.

All of this runs on the event loop, so it needs no locks.
"""

import asyncio
import errno
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from warmkiln.errors import (
    BuildFailedError,
    FailedPreconditionError,
    ResourceExhaustedError,
    WarmkilnError,
)
from warmkiln.manifests import nearest_mismatch
from warmkiln.transport import MAX_RETRY_SECONDS
from warmkiln_service.backends.base import Runner
from warmkiln_service.engines.allocations import engine_tenant
from warmkiln_service.engines.build.budget import AllowanceSpentError
from warmkiln_service.engines.build.queue import Foreman
from warmkiln_service.engines.cache.leases import FailedElsewhereError, NobodyBuildsError
from warmkiln_service.engines.entries import Missing, Outcome, Plan, Record, State, Use
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.loader import Workshop
from warmkiln_service.error_text import headline
from warmkiln_service.memory.placed_modules import Berth
from warmkiln_service.memory.residency import NoRoomError, Tenant

log = logging.getLogger(__name__)

T = TypeVar("T")
_REPUBLISH_SECONDS = 2


@dataclass(frozen=True)
class EngineLimits:
    max_pending_builds: int
    max_engines: int
    build_retry_seconds: int


class Registry:
    def __init__(self, workshop: Workshop, foreman: Foreman, limits: EngineLimits) -> None:
        self.builds = foreman.builds
        self._workshop = workshop
        self._foreman = foreman
        self._limits = limits
        self._records: OrderedDict[str, Record] = OrderedDict()  # least recently used first
        self._lookups: dict[str, asyncio.Task[Use | Missing]] = {}
        self._builds: dict[str, asyncio.Task[Use]] = {}
        self._plan_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._republishing = asyncio.create_task(self._republish())

    def records(self) -> list[Record]:
        """Any thread may call it."""
        return [record for record in list(self._records.values()) if record.state != State.MISSING]

    def record(self, need: Need) -> Record | None:
        return self._records.get(need.digest)

    async def inspect(self, need: Need, warnings: list[str]) -> Record:
        """Where an engine stands. Changes nothing."""
        record = self.record(need)
        if record is None or record.state == State.MISSING:
            record = Record(need, State.FETCHING)
            await self._workshop.inspect(record, warnings)
        return record

    def loaded(self, need: Need) -> Use | None:
        record = self.record(need)
        if record is None or record.engine is None:
            return None
        return self._touch(need).use(record.engine, Outcome.LOADED)

    async def find(self, need: Need) -> Use | Missing:
        """The engine, if it can be had without a build."""
        if use := self.loaded(need):
            return use
        record = self._touch(need)
        if need.digest in self._builds:
            return Missing(need, record.mismatch)
        if need.digest not in self._lookups:
            self._start(self._lookups, need.digest, self._look_up(record))
        return await asyncio.shield(self._lookups[need.digest])

    def start_build(
        self, missing: Missing, on_a_miss: bool = False, *, waits: bool = False
    ) -> asyncio.Future[Use]:
        """Start or join the build, which goes on if the result is cancelled."""
        need = missing.need
        if need.digest not in self._builds:
            record = self._touch(need)
            record.on_a_miss, record.is_awaited = on_a_miss, False
            if not record.engine:
                self._check_can_build(record)
                record.mismatch = missing.mismatch
            self._start(self._builds, need.digest, self._build(record))
        elif not on_a_miss:
            self._touch(need).on_a_miss = False
        self._touch(need).is_awaited |= waits or not on_a_miss
        return join(self._builds[need.digest])

    def rebind(self, need: Need, plan: Plan, berth: Berth) -> Tenant[Runner]:
        """A loaded plan with other weights. Any thread may call it."""
        return engine_tenant(self._workshop.backends[need.backend], plan, berth)

    def unload(self, need: Need) -> None:
        """A request that is using the engine keeps it to its end."""
        if (record := self.record(need)) and record.engine and record.published:
            del self._records[need.digest]

    def copies_weights(self, need: Need) -> bool:
        return self._workshop.backends[need.backend].manner.copies_weights

    def hand_over(self, heir: Callable[[Need], Need | None]) -> None:
        """An engine passes to the need that `heir` gives for its own, or else it is unloaded."""
        for digest, record in list(self._records.items()):
            if digest in self._lookups or digest in self._builds:
                continue
            if need := heir(record.need):
                record.need = need
            else:
                del self._records[digest]

    def has_no_prospect(self, need: Need) -> bool:
        record = self.record(need)
        return bool((record and record.failed_recently) or self._obstacle(need))

    def check_room(self, pending: int) -> None:
        if pending >= self._limits.max_pending_builds:
            raise ResourceExhaustedError(
                f"{pending} builds are pending, the max_pending_builds: try again later",
                retry_after=60,
            )

    async def close(self) -> None:
        tasks = [self._republishing, *self._lookups.values(), *self._builds.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    def _obstacle(self, need: Need) -> str:
        backend = self._workshop.backends[need.backend]
        return backend.availability().cannot_build if self.builds else ""

    def _check_can_build(self, record: Record) -> None:
        if record.failed_recently:
            raise BuildFailedError(record.error)
        if obstacle := self._obstacle(record.need):
            raise FailedPreconditionError(obstacle)
        self.check_room(len(self._builds))
        if record.on_a_miss:
            self._foreman.allowance.check()

    async def _look_up(self, record: Record) -> Use | Missing:
        warnings: list[str] = []
        # The cache's answer replaces this, but the cache may be away.
        record.mismatch = self._nearest_loaded(record.need)
        if record.state != State.FAILED:
            record.enter(State.FETCHING)
        try:
            if use := await self._workshop.without_building(record, warnings):
                return use
        except Exception as error:  # noqa: BLE001 - kept, logged and reported to each caller
            record.fleet_remembers = False
            self._remember_failure(record, error)
        if record.state != State.FAILED:
            record.enter(State.FAILED if record.failure else State.MISSING)
        return Missing(record.need, record.mismatch, tuple(warnings))

    async def _build(self, record: Record) -> Use:
        need, warnings = record.need, list[str]()
        if lookup := self._lookups.get(need.digest):  # another caller's, which may yet succeed
            await asyncio.wait([lookup])
        if record.engine:
            return record.use(record.engine, Outcome.LOADED)
        if record.failed_recently:
            raise BuildFailedError(record.error)
        record.enter(State.QUEUED)
        turn = self._plan_turns.setdefault(need.plan_digest, asyncio.Lock())
        async with turn:  # another model of this replica's may be building the plan
            try:
                record.fleet_remembers = False
                return await self._foreman.obtain(record, self._next_wait(record), warnings)
            except (NobodyBuildsError, AllowanceSpentError):
                record.enter(State.MISSING)
                raise
            except Exception as error:
                self._remember_failure(record, error)
                raise BuildFailedError(record.error) from error

    def _next_wait(self, record: Record) -> int:
        """Each failure doubles it, so a doomed build is not repeated in a loop."""
        return min(self._limits.build_retry_seconds << min(record.failures, 20), MAX_RETRY_SECONDS)

    def _remember_failure(self, record: Record, error: Exception) -> None:
        if isinstance(error, BuildFailedError):
            record.failure = str(error)
            log.warning("%s", headline(error))
        elif isinstance(error, NoRoomError):
            record.failure = (
                f"{record.need} has no engine, because {error}: raise memory_budget, or build it "
                "on another replica"
            )
            log.warning("%s", record.failure)
        else:
            log.error("could not prepare %s", record.need, exc_info=error)
            code = errno.errorcode.get(error.errno or 0) if isinstance(error, OSError) else None
            cause = code or type(error).__name__
            record.failure = f"{record.need} could not be prepared ({cause}): see the server's log"
        if isinstance(error, FailedElsewhereError):
            record.retry_at = time.monotonic() + (error.retry_after or 0)
            record.fleet_remembers = self._foreman.cache_is_shared
        else:
            record.retry_at = time.monotonic() + self._next_wait(record)
        record.failures += 1
        record.enter(State.FAILED)

    def _nearest_loaded(self, need: Need) -> tuple[str, ...]:
        loaded = (record.need.key for record in reversed(self._records.values()) if record.engine)
        peers = (key for key in loaded if key["component"] == need.key["component"])
        return tuple(nearest_mismatch(need.key, peers))

    def _touch(self, need: Need) -> Record:
        if need.digest not in self._records:
            self._records[need.digest] = Record(need, State.MISSING)
        self._records.move_to_end(need.digest)
        return self._records[need.digest]

    def _trim(self) -> None:
        """Each state has its own allowance, so that misses never push out a loaded engine."""
        for state in (State.LOADED, State.FAILED, State.MISSING, State.CACHED):
            held = [digest for digest, record in self._records.items() if record.state == state]
            for digest in held[: -self._limits.max_engines]:
                if digest not in self._lookups and digest not in self._builds:
                    del self._records[digest]

    def _start(
        self, table: dict[str, asyncio.Task[T]], digest: str, work: Coroutine[Any, Any, T]
    ) -> None:
        async def run() -> T:
            try:
                return await work
            finally:
                del table[digest]
                self._trim()

        table[digest] = asyncio.create_task(run())
        table[digest].add_done_callback(_collect)

    async def _republish(self) -> None:
        while True:
            await asyncio.sleep(_REPUBLISH_SECONDS)
            try:
                await self._workshop.publish_late(list(self._records.values()))
            except (WarmkilnError, OSError) as error:
                log.warning("could not publish earlier builds, and will try again: %s", error)


def join(work: asyncio.Task[T]) -> asyncio.Future[T]:
    """Cancelling the result leaves the work running."""
    joined = asyncio.shield(work)
    joined.add_done_callback(_collect)
    return joined


def _collect(future: asyncio.Future[Any]) -> None:
    """A background build's failure is in its record; asyncio need not report it as lost."""
    if not future.cancelled():
        future.exception()
