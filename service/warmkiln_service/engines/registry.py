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
from warmkiln_service.engines.allocations import engine_allocation
from warmkiln_service.engines.build.budget import BuildBudgetSpentError
from warmkiln_service.engines.build.queue import BuildQueue
from warmkiln_service.engines.cache.leases import FailedElsewhereError, NobodyBuildsError
from warmkiln_service.engines.entries import (
    EngineEntry,
    EngineMiss,
    EngineOutcome,
    EngineState,
    EngineUse,
    Plan,
)
from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.engines.loader import EngineLoader
from warmkiln_service.error_text import headline
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.residency import Allocation, NoRoomError

log = logging.getLogger(__name__)

T = TypeVar("T")
_REPUBLISH_SECONDS = 2


@dataclass(frozen=True)
class EngineLimits:
    max_pending_builds: int
    max_engines: int
    build_retry_seconds: int


class Registry:
    def __init__(self, loader: EngineLoader, queue: BuildQueue, limits: EngineLimits) -> None:
        self.builds = queue.builds
        self._loader = loader
        self._queue = queue
        self._limits = limits
        self._entries: OrderedDict[str, EngineEntry] = OrderedDict()  # least recently used first
        self._lookups: dict[str, asyncio.Task[EngineUse | EngineMiss]] = {}
        self._builds: dict[str, asyncio.Task[EngineUse]] = {}
        self._plan_turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._republishing = asyncio.create_task(self._republish())

    def entries(self) -> list[EngineEntry]:
        """Any thread may call it."""
        return [
            entry for entry in list(self._entries.values()) if entry.state != EngineState.MISSING
        ]

    def entry(self, spec: EngineSpec) -> EngineEntry | None:
        return self._entries.get(spec.digest)

    async def inspect(self, spec: EngineSpec, warnings: list[str]) -> EngineEntry:
        """Where an engine stands. Changes nothing."""
        entry = self.entry(spec)
        if entry is None or entry.state == EngineState.MISSING:
            entry = EngineEntry(spec, EngineState.FETCHING)
            await self._loader.inspect(entry, warnings)
        return entry

    def loaded(self, spec: EngineSpec) -> EngineUse | None:
        entry = self.entry(spec)
        if entry is None or entry.engine is None:
            return None
        return self._touch(spec).use(entry.engine, EngineOutcome.LOADED)

    async def find(self, spec: EngineSpec) -> EngineUse | EngineMiss:
        """The engine, if it can be had without a build."""
        if use := self.loaded(spec):
            return use
        entry = self._touch(spec)
        if spec.digest in self._builds:
            return EngineMiss(spec, entry.mismatch)
        if spec.digest not in self._lookups:
            self._start(self._lookups, spec.digest, self._look_up(entry))
        return await asyncio.shield(self._lookups[spec.digest])

    def start_build(
        self, missing: EngineMiss, on_a_miss: bool = False, *, waits: bool = False
    ) -> asyncio.Future[EngineUse]:
        """Start or join the build, which goes on if the result is cancelled."""
        spec = missing.spec
        if spec.digest not in self._builds:
            entry = self._touch(spec)
            entry.on_a_miss, entry.is_awaited = on_a_miss, False
            if not entry.engine:
                self._check_can_build(entry)
                entry.mismatch = missing.mismatch
            self._start(self._builds, spec.digest, self._build(entry))
        elif not on_a_miss:
            self._touch(spec).on_a_miss = False
        self._touch(spec).is_awaited |= waits or not on_a_miss
        return join(self._builds[spec.digest])

    def rebind(self, spec: EngineSpec, plan: Plan, placed: PlacedModule) -> Allocation[Runner]:
        """A loaded plan with other weights. Any thread may call it."""
        return engine_allocation(self._loader.backends[spec.backend], plan, placed)

    def unload(self, spec: EngineSpec) -> None:
        """A request that is using the engine keeps it to its end."""
        if (entry := self.entry(spec)) and entry.engine and entry.published:
            del self._entries[spec.digest]

    def copies_weights(self, spec: EngineSpec) -> bool:
        return self._loader.backends[spec.backend].capabilities.copies_weights

    def hand_over(self, successor: Callable[[EngineSpec], EngineSpec | None]) -> None:
        """An engine passes to the spec that `successor` gives, or else it is unloaded."""
        for digest, entry in list(self._entries.items()):
            if digest in self._lookups or digest in self._builds:
                continue
            if spec := successor(entry.spec):
                entry.spec = spec
            else:
                del self._entries[digest]

    def has_no_prospect(self, spec: EngineSpec) -> bool:
        entry = self.entry(spec)
        return bool((entry and entry.failed_recently) or self._unavailable_reason(spec))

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

    def _unavailable_reason(self, spec: EngineSpec) -> str:
        backend = self._loader.backends[spec.backend]
        return backend.availability().cannot_build if self.builds else ""

    def _check_can_build(self, entry: EngineEntry) -> None:
        if entry.failed_recently:
            raise BuildFailedError(entry.error)
        if unavailable := self._unavailable_reason(entry.spec):
            raise FailedPreconditionError(unavailable)
        self.check_room(len(self._builds))
        if entry.on_a_miss:
            self._queue.budget.check()

    async def _look_up(self, entry: EngineEntry) -> EngineUse | EngineMiss:
        warnings: list[str] = []
        # The cache's answer replaces this, but the cache may be away.
        entry.mismatch = self._nearest_loaded(entry.spec)
        if entry.state != EngineState.FAILED:
            entry.enter(EngineState.FETCHING)
        try:
            if use := await self._loader.without_building(entry, warnings):
                return use
        except Exception as error:  # noqa: BLE001 - kept, logged and reported to each caller
            entry.fleet_remembers = False
            self._remember_failure(entry, error)
        if entry.state != EngineState.FAILED:
            entry.enter(EngineState.FAILED if entry.failure else EngineState.MISSING)
        return EngineMiss(entry.spec, entry.mismatch, tuple(warnings))

    async def _build(self, entry: EngineEntry) -> EngineUse:
        spec, warnings = entry.spec, list[str]()
        if lookup := self._lookups.get(spec.digest):  # another caller's, which may yet succeed
            await asyncio.wait([lookup])
        if entry.engine:
            return entry.use(entry.engine, EngineOutcome.LOADED)
        if entry.failed_recently:
            raise BuildFailedError(entry.error)
        entry.enter(EngineState.QUEUED)
        turn = self._plan_turns.setdefault(spec.plan_digest, asyncio.Lock())
        async with turn:  # another model of this replica's may be building the plan
            try:
                entry.fleet_remembers = False
                return await self._queue.obtain(entry, self._next_wait(entry), warnings)
            except (NobodyBuildsError, BuildBudgetSpentError):
                entry.enter(EngineState.MISSING)
                raise
            except Exception as error:
                self._remember_failure(entry, error)
                raise BuildFailedError(entry.error) from error

    def _next_wait(self, entry: EngineEntry) -> int:
        """Each failure doubles it, so a doomed build is not repeated in a loop."""
        return min(self._limits.build_retry_seconds << min(entry.failures, 20), MAX_RETRY_SECONDS)

    def _remember_failure(self, entry: EngineEntry, error: Exception) -> None:
        if isinstance(error, BuildFailedError):
            entry.failure = str(error)
            log.warning("%s", headline(error))
        elif isinstance(error, NoRoomError):
            entry.failure = (
                f"{entry.spec} has no engine, because {error}: raise memory_budget, or build it "
                "on another replica"
            )
            log.warning("%s", entry.failure)
        else:
            log.error("could not prepare %s", entry.spec, exc_info=error)
            code = errno.errorcode.get(error.errno or 0) if isinstance(error, OSError) else None
            cause = code or type(error).__name__
            entry.failure = f"{entry.spec} could not be prepared ({cause}): see the server's log"
        if isinstance(error, FailedElsewhereError):
            entry.retry_at = time.monotonic() + (error.retry_after or 0)
            entry.fleet_remembers = self._queue.cache_is_shared
        else:
            entry.retry_at = time.monotonic() + self._next_wait(entry)
        entry.failures += 1
        entry.enter(EngineState.FAILED)

    def _nearest_loaded(self, spec: EngineSpec) -> tuple[str, ...]:
        loaded = (entry.spec.key for entry in reversed(self._entries.values()) if entry.engine)
        peers = (key for key in loaded if key["component"] == spec.key["component"])
        return tuple(nearest_mismatch(spec.key, peers))

    def _touch(self, spec: EngineSpec) -> EngineEntry:
        if spec.digest not in self._entries:
            self._entries[spec.digest] = EngineEntry(spec, EngineState.MISSING)
        self._entries.move_to_end(spec.digest)
        return self._entries[spec.digest]

    def _trim(self) -> None:
        """Each state has its own allowance, so that misses never push out a loaded engine."""
        for state in (
            EngineState.LOADED,
            EngineState.FAILED,
            EngineState.MISSING,
            EngineState.CACHED,
        ):
            held = [digest for digest, entry in self._entries.items() if entry.state == state]
            for digest in held[: -self._limits.max_engines]:
                if digest not in self._lookups and digest not in self._builds:
                    del self._entries[digest]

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
                await self._loader.publish_late(list(self._entries.values()))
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
