"""Fetches, rebinds or builds an engine. Callers who want the same one share the work.

The loader, the queue and the cache each return a result or raise. This tells the registry.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from warmkiln.cache_client import Hit, Miss
from warmkiln.errors import (
    BuildFailedError,
    FailedPreconditionError,
    UnavailableError,
    WarmkilnError,
)
from warmkiln.v1.cache_pb2 import Lease
from warmkiln_hosting.background import log_failure, surviving
from warmkiln_hosting.tasks import join
from warmkiln_service.engines.build.budget import BuildBudgetSpentError
from warmkiln_service.engines.build.queue import Build, BuildQueue
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.cache.leases import NobodyBuildsError, Published
from warmkiln_service.engines.entries import (
    EngineEntry,
    EngineMiss,
    EngineOutcome,
    EngineState,
    EngineUse,
    Plan,
)
from warmkiln_service.engines.keys.keyed import SpecT
from warmkiln_service.engines.loading.plans import PlanLoader
from warmkiln_service.engines.registry import EngineRegistry
from warmkiln_service.engines.warnings import collect_warnings, collected_warnings, warn

log = logging.getLogger(__name__)

T = TypeVar("T", bound=EngineUse[Any] | EngineMiss[Any])
_REPUBLISH_SECONDS = 2


class EngineResolver(Generic[SpecT]):
    """All of this runs on the event loop."""

    def __init__(
        self,
        registry: EngineRegistry[SpecT],
        loader: PlanLoader[SpecT],
        queue: BuildQueue[SpecT],
        cache: EngineCache,
    ) -> None:
        self._registry = registry
        self._loader = loader
        self._queue = queue
        self._cache = cache
        self._lookups: dict[str, asyncio.Task[EngineUse[SpecT] | EngineMiss[SpecT]]] = {}
        self._builds: dict[str, tuple[Build[SpecT], asyncio.Task[EngineUse[SpecT]]]] = {}
        self._plan_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._republishing = asyncio.create_task(self._republish())

    @property
    def busy(self) -> set[str]:
        """The digests of the engines that are being looked up or built."""
        return self._lookups.keys() | self._builds.keys()

    async def close(self) -> None:
        tasks = [self._republishing, *self._lookups.values()]
        tasks += (task for _, task in self._builds.values())
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    async def find(self, spec: SpecT) -> EngineUse[SpecT] | EngineMiss[SpecT]:
        """The engine, if it can be had without a build."""
        if use := self._registry.use(spec):
            return use
        entry = self._registry.touch(spec)
        digest = spec.digest
        if digest in self._builds:
            return EngineMiss(spec, entry.mismatch)
        if digest not in self._lookups:
            lookup = self._look_up(entry.spec)
            self._lookups[digest] = self._start(lookup, lambda: self._lookups.pop(digest))
        found = await asyncio.shield(self._lookups[digest])
        # The entry may be of another model with the same weights, whose name a miss must not give.
        return replace(found, spec=spec) if isinstance(found, EngineMiss) else found

    def start_build(
        self, miss: EngineMiss[SpecT], on_a_miss: bool = False, *, waits: bool = False
    ) -> asyncio.Future[EngineUse[SpecT]]:
        """Starts or joins the build, which goes on if the result is cancelled."""
        entry = self._registry.touch(miss.spec)
        digest = miss.spec.digest
        if digest not in self._builds:
            build = Build(entry.spec, on_a_miss)
            if not entry.engine:
                self._check_can_build(entry, build)
                self._registry.set_mismatch(entry.spec, miss.mismatch)
            task = self._start(self._run_build(build), lambda: self._builds.pop(digest))
            self._builds[digest] = build, task
        build, task = self._builds[digest]
        build.on_a_miss &= on_a_miss
        build.is_awaited |= waits or not on_a_miss
        return join(task)

    async def inspect(self, spec: SpecT) -> EngineEntry[SpecT]:
        """Where an engine stands. It loads nothing, and changes nothing."""
        if (entry := self._registry.entry(spec)).state is not EngineState.MISSING:
            return replace(entry, spec=spec) if spec.sizes else entry
        found = await self._cache.lookup(spec.key, peek=True)
        has_plan = (
            isinstance(found, Hit)
            or self._registry.plan(spec) is not None
            or isinstance(await self._cache.lookup(spec.plan_key, peek=True), Hit)
        )
        state = EngineState.CACHED if has_plan else EngineState.MISSING
        return EngineEntry(spec, state, mismatch=found.mismatch if isinstance(found, Miss) else ())

    def can_build(self, spec: SpecT) -> bool:
        return not (self._registry.entry(spec).failed_recently or self._cannot_build(spec))

    async def _resolve_miss(self, build: Build[SpecT]) -> EngineUse[SpecT]:
        """A miss's life: queue, look again, get the fleet's lease, compile, check and publish."""
        spec = build.spec
        registry = self._registry
        unwanted = ""

        def on_waiting() -> None:
            registry.enter(spec, EngineState.WAITING)

        while True:
            with self._queue.join() as slot:
                if use := await self._fetch_or_rebind(spec, again=True):
                    return use
                lease = await self._queue.acquire_lease(build, slot, unwanted, on_waiting)
                if isinstance(lease, Published):  # another replica built it meanwhile
                    unwanted = lease.digest  # if the next look fails, that plan was of no use
                    continue
                registry.enter(spec, EngineState.QUEUED)
                async with self._queue.running(build, slot, lease, registry.retry_seconds(spec)):
                    registry.enter(spec, EngineState.BUILDING)
                    mismatch = registry.entry(spec).mismatch
                    plan = await self._loader.compile(spec, mismatch, lambda: build.is_awaited)
                    build.is_compiled = True
                    if self._loader.cannot_load(spec):
                        return await self._publish_unchecked(spec, plan, lease)
                    registry.enter(spec, EngineState.CHECKING)
                    engine = await self._loader.check(spec, await self._loader.open(spec, plan))
                    is_published = await self._cache.publish(spec, engine, lease)
                    return registry.install(spec, engine, EngineOutcome.BUILT, is_published)

    async def _run_build(self, build: Build[SpecT]) -> EngineUse[SpecT]:
        spec = build.spec
        registry = self._registry
        if lookup := self._lookups.get(spec.digest):  # another caller's, which may yet succeed
            await asyncio.wait([lookup])
        if use := registry.use(spec):
            return use
        if not registry.entry(spec).failed_recently:
            registry.enter(spec, EngineState.QUEUED)
        # Another model of this replica's may be building the same plan.
        async with self._plan_locks.setdefault(spec.plan_digest, asyncio.Lock()):
            if registry.entry(spec).failed_recently:
                raise BuildFailedError(registry.entry(spec).error)
            try:
                return await self._resolve_miss(build)
            except (NobodyBuildsError, BuildBudgetSpentError):
                registry.enter(spec, EngineState.MISSING)
                raise
            except Exception as error:
                registry.fail(spec, error)
                raise BuildFailedError(registry.entry(spec).error) from error

    async def _look_up(self, spec: SpecT) -> EngineUse[SpecT] | EngineMiss[SpecT]:
        registry = self._registry
        # The cache's answer replaces this, but the cache may be away.
        registry.set_mismatch(spec, registry.nearest_mismatch(spec))
        if registry.entry(spec).state is not EngineState.FAILED:
            registry.enter(spec, EngineState.FETCHING)
        try:
            if use := await self._fetch_or_rebind(spec):
                return use
        except Exception as error:  # noqa: BLE001 - kept, logged and reported to each caller
            registry.fail(spec, error)
        entry = registry.entry(spec)
        registry.enter(spec, EngineState.FAILED if entry.failure else EngineState.MISSING)
        return EngineMiss(spec, entry.mismatch)

    async def _fetch_or_rebind(
        self, spec: SpecT, *, again: bool = False
    ) -> EngineUse[SpecT] | None:
        registry = self._registry
        if self._loader.cannot_load(spec):
            # Reading the plan back shows that it is whole, and keeps a local copy.
            has_plan = await self._loader.download(spec.plan_key)
            return self._unchecked(spec, EngineOutcome.FETCHED) if has_plan else None
        found = await self._cache.lookup(spec.key, follow_up=again)
        if isinstance(found, Miss):
            registry.set_mismatch(spec, found.mismatch or registry.entry(spec).mismatch)
            if not (found.build and found.build.failure):
                registry.fleet_has_no_failure(spec)
        if isinstance(found, Hit) and (engine := await self._loader.fetch(spec, found)):
            registry.set_mismatch(spec, ())
            return registry.install(spec, engine, EngineOutcome.FETCHED, is_published=True)
        # A plan that failed its check with these weights would only fail it again.
        return None if registry.entry(spec).failed_recently else await self._rebind(spec)

    async def _rebind(self, spec: SpecT) -> EngineUse[SpecT] | None:
        """From a plan that was built for other weights."""
        registry = self._registry
        loader = self._loader
        plan = registry.plan(spec)
        if not (opened := await (loader.open(spec, plan) if plan else loader.fetch_plan(spec))):
            return None
        registry.set_mismatch(spec, ("model_hash",))
        registry.enter(spec, EngineState.CHECKING)
        engine = await loader.check(spec, opened)
        is_published = await self._cache.publish(spec, engine, None)
        return registry.install(spec, engine, EngineOutcome.REBOUND, is_published)

    async def _publish_unchecked(
        self, spec: SpecT, plan: Plan, lease: Lease | None
    ) -> EngineUse[SpecT]:
        if not await self._cache.publish(spec, plan, lease):
            raise UnavailableError(f"the cache did not take the plan for {spec.unnamed}")
        return self._unchecked(spec, EngineOutcome.BUILT)

    def _unchecked(self, spec: SpecT, outcome: EngineOutcome) -> EngineUse[SpecT]:
        """This machine can build the plan and cannot run it, as for a GPU that it lacks."""
        self._registry.enter(spec, EngineState.CACHED)
        reason = self._loader.cannot_load(spec)
        warn(f"the plan for {spec.unnamed} is cached, and unchecked: {reason}")
        return EngineUse(spec, outcome)

    def _cannot_build(self, spec: SpecT) -> str:
        return self._loader.cannot_build(spec) if self._queue.builds else ""

    def _check_can_build(self, entry: EngineEntry[SpecT], build: Build[SpecT]) -> None:
        if entry.failed_recently:
            raise BuildFailedError(entry.error)
        if reason := self._cannot_build(entry.spec):
            raise FailedPreconditionError(reason)
        self._queue.check_room(len(self._builds))
        self._queue.check_budget(build)

    def _start(self, work: Awaitable[T], forget: Callable[[], object]) -> asyncio.Task[T]:
        async def run() -> T:
            try:
                with collect_warnings():
                    return replace(await work, warnings=collected_warnings())
            finally:
                forget()
                self._registry.trim(self.busy)

        task = asyncio.create_task(run())
        log_failure(task, "getting an engine")
        return task

    async def _republish(self) -> None:
        while True:
            await asyncio.sleep(_REPUBLISH_SECONDS)
            with surviving("publishing earlier builds"):
                try:
                    if self._cache.takes_entries:
                        await self._publish_late()
                except (WarmkilnError, OSError) as error:
                    log.warning("could not publish earlier builds, and will try again: %s", error)

    async def _publish_late(self) -> None:
        """Offers the cache what it has not yet taken."""
        for entry in self._registry.entries():
            if entry.published or not entry.engine:
                continue
            try:
                if not await self._cache.publish(entry.spec, entry.engine, None):
                    continue
            except OSError:
                log.exception("cannot read the plan for %s, so it stays here", entry.spec)
            self._registry.set_published(entry.spec)
        await self._cache.publish_owed()
