"""The three ways to get an engine that is not loaded: fetch it, rebind a plan, or build one."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from torch import nn

from warmkiln.cache_client import Hit, Miss
from warmkiln.errors import UnavailableError
from warmkiln.manifests import number_in
from warmkiln.v1.cache_pb2 import Lease
from warmkiln_service.backends.base import Backend, Runner
from warmkiln_service.backends.choices import Choices
from warmkiln_service.engines.allocations import build_reservation, engine_allocation, reserving
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.entries import (
    Engine,
    EngineEntry,
    EngineOutcome,
    EngineState,
    EngineUse,
    Plan,
)
from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.engines.scratch import Scratch
from warmkiln_service.engines.verification import verify, warm
from warmkiln_service.memory.placement import Lifetime
from warmkiln_service.memory.request_memory import RequestMemory
from warmkiln_service.memory.residency import Allocation, NoRoomError, Reservation, Residency
from warmkiln_service.pipeline.working_memory import working_bytes
from warmkiln_service.recipe import Precision
from warmkiln_service.scheduling.device_thread import DeviceThread

log = logging.getLogger(__name__)


class PlanBuilder(Protocol):
    async def build(self, spec: EngineSpec, destination: Path) -> None: ...


class _OpenedPlan(NamedTuple):
    plan: Plan
    engine: Allocation[Runner]
    started: float  # when binding began


class EngineLoader:
    """Each way fills in the record's engine, and says how it came by it."""

    def __init__(
        self,
        backends: Mapping[str, Backend[Any]],
        builder: PlanBuilder,
        cache: EngineCache,
        scratch: Scratch,
        device_thread: DeviceThread,
        residency: Residency,
        offload_dir: Path,
    ) -> None:
        self._residency = residency
        self._offload_dir = offload_dir
        self.backends = backends
        self._builder = builder
        self._cache = cache
        self._scratch = scratch
        self._device_thread = device_thread
        self._plans: WeakValueDictionary[str, Plan] = WeakValueDictionary()

    async def without_building(
        self, entry: EngineEntry, warnings: list[str], *, again: bool = False
    ) -> EngineUse | None:
        if self._only_builds(entry.spec):
            return await self._fetch_plan(entry, warnings)
        found = await self._cache.lookup(entry.spec.key, warnings, follow_up=again)
        if isinstance(found, Miss):
            entry.mismatch = found.mismatch or entry.mismatch
            if entry.fleet_remembers and not (found.build and found.build.failure):
                entry.retry_at, entry.fleet_remembers = 0, False  # an operator has cleared it
        if isinstance(found, Hit) and (use := await self._fetch(entry, found, warnings)):
            return use
        # A plan that failed its check with these weights would only fail it again.
        return None if entry.failed_recently else await self._rebind(entry, warnings)

    async def inspect(self, entry: EngineEntry, warnings: list[str]) -> None:
        """Set the record's state to CACHED or MISSING, and load nothing."""
        peek = partial(self._cache.lookup, warnings=warnings, peek=True)
        found = await peek(entry.spec.key)
        entry.mismatch = found.mismatch if isinstance(found, Miss) else ()
        has_plan = (
            isinstance(found, Hit)
            or entry.spec.plan_digest in self._plans
            or isinstance(await peek(entry.spec.plan_key), Hit)
        )
        entry.enter(EngineState.CACHED if has_plan else EngineState.MISSING)

    async def build(
        self, entry: EngineEntry, lease: Lease | None, warnings: list[str]
    ) -> EngineUse:
        entry.enter(EngineState.BUILDING)
        differs = f"; it differs in {', '.join(entry.mismatch)}" if entry.mismatch else ""
        log.info("building %s%s", entry.spec, differs)
        plan = Plan(self._scratch.new_folder())
        await self._inherit(entry.spec, plan, warnings)
        async with reserving(
            self._residency, build_reservation(entry.spec, self._backend(entry.spec))
        ):
            await self._builder.build(entry.spec, plan.folder)
        plan.build_seconds = time.monotonic() - entry.since
        if self._only_builds(entry.spec):
            if not await self._cache.publish(entry.spec, plan, lease, warnings):
                raise UnavailableError(f"the cache did not take the plan for {entry.spec}")
            return self._unchecked(entry, EngineOutcome.BUILT, warnings)
        started = time.monotonic()
        entry.enter(EngineState.CHECKING)
        bound = _OpenedPlan(plan, await self._open(entry.spec, plan), started)
        return await self._check_and_publish(entry, bound, EngineOutcome.BUILT, lease, warnings)

    async def publish_late(self, entries: Iterable[EngineEntry]) -> None:
        """Offer the cache what it has not yet taken."""
        if not self._cache.takes_entries:
            return
        for entry in entries:
            if entry.engine and not entry.published:
                try:
                    entry.published = await self._cache.publish(entry.spec, entry.engine, None, [])
                except OSError:
                    log.exception("cannot read the plan for %s, so it stays here", entry.spec)
                    entry.published = True
        await self._cache.publish_owed()

    def _only_builds(self, spec: EngineSpec) -> str:
        return self._backend(spec).availability().cannot_load

    def _backend(self, spec: EngineSpec) -> Backend[Any]:
        return self.backends[spec.backend]

    async def _fetch_plan(self, entry: EngineEntry, warnings: list[str]) -> EngineUse | None:
        """Reading it back shows that it is whole, and keeps a local copy."""
        found = await self._cache.lookup(entry.spec.plan_key, warnings)
        plan = Plan(self._scratch.new_folder())
        if isinstance(found, Hit) and await self._cache.download(found, plan, warnings):
            return self._unchecked(entry, EngineOutcome.FETCHED, warnings)
        return None

    def _unchecked(
        self, entry: EngineEntry, outcome: EngineOutcome, warnings: list[str]
    ) -> EngineUse:
        spec = entry.spec
        entry.enter(EngineState.CACHED)
        warnings.append(f"the plan for {spec} is cached, and unchecked: {self._only_builds(spec)}")
        return EngineUse(spec, outcome, warnings=tuple(warnings))

    async def _inherit(self, spec: EngineSpec, plan: Plan, warnings: list[str]) -> None:
        """What other builds left, such as the ONNX graph."""
        for key, _ in spec.shared:
            found = await self._cache.lookup(key, warnings, follow_up=True)
            if isinstance(found, Hit):
                other = Plan(self._scratch.new_folder())
                if await self._cache.download(found, other, warnings):
                    for file in other.files():
                        file.replace(plan.folder / file.name)

    async def _fetch(self, entry: EngineEntry, hit: Hit, warnings: list[str]) -> EngineUse | None:
        if not (bound := await self._download(entry.spec, hit, warnings)):
            return None
        plan, allocation, started = bound
        entry.mismatch = ()
        engine = Engine(plan, allocation, number_in(hit.manifest, "relative_error"))
        self._install(entry, engine)
        return entry.use(engine, EngineOutcome.FETCHED, time.monotonic() - started, warnings)

    async def _rebind(self, entry: EngineEntry, warnings: list[str]) -> EngineUse | None:
        spec, started = entry.spec, time.monotonic()
        bound = None
        if plan := self._plans.get(spec.plan_digest):
            bound = _OpenedPlan(plan, await self._open(spec, plan), started)
        elif isinstance(
            hit := await self._cache.lookup(spec.plan_key, warnings, follow_up=True), Hit
        ):
            bound = await self._download(spec, hit, warnings)
        if not bound:
            return None
        entry.mismatch = ("model_hash",)
        entry.enter(EngineState.CHECKING)
        return await self._check_and_publish(entry, bound, EngineOutcome.REBOUND, None, warnings)

    async def _download(
        self, spec: EngineSpec, hit: Hit, warnings: list[str]
    ) -> _OpenedPlan | None:
        plan = Plan(self._scratch.new_folder())
        plan.build_seconds = number_in(hit.manifest, "build_seconds")
        if not await self._cache.download(hit, plan, warnings):
            return None
        started = time.monotonic()
        try:
            allocation = await self._open(spec, plan)
            await self._bind_if_there_is_room(spec, allocation)
            return _OpenedPlan(plan, allocation, started)
        except (OSError, ValueError, KeyError) as error:
            await self._cache.discard(hit, f"{spec} did not load: {error!r}", warnings)
            return None

    async def _open(self, spec: EngineSpec, plan: Plan) -> Allocation[Runner]:
        backend, weights = self._backend(spec), spec.placed.weights

        def load() -> Allocation[Runner]:
            copies_fp32 = (
                backend.capabilities.copies_weights and spec.recipe.of_graph().precision == "fp32"
            )
            if weights and copies_fp32 and weights.device.type == "cpu":
                weights.widen_on_disk(self._offload_dir)
            if plan.loaded is None:
                plan.loaded = backend.load(plan.folder)
                plan.choices = Choices.read(plan.folder)
                plan.size = sum(file.stat().st_size for file in plan.files())
            return engine_allocation(backend, plan, spec.placed)

        return await asyncio.to_thread(load)

    async def _bind_if_there_is_room(self, spec: EngineSpec, engine: Allocation[Runner]) -> None:
        """Otherwise its first call does."""
        reservation = Reservation(
            {engine: spec.placed.placement.lifetime}, "call", spec.working_bytes
        )
        with suppress(NoRoomError):
            async with reserving(self._residency, reservation):
                run = await asyncio.to_thread(engine.value)
                if self._backend(spec).capabilities.starts_cold:
                    await asyncio.wrap_future(self._device_thread.submit(partial(warm, spec, run)))
        await self._tidy(spec, engine)

    async def _check(self, spec: EngineSpec, plan: Plan, engine: Allocation[Runner]) -> float:
        """Eager PyTorch streams its layers, so that the weights are not in memory twice."""
        placed, is_quantized = spec.placed, bool({"int8", "int4"} & plan.choices.rewrites.keys())
        reference = await asyncio.to_thread(spec.call.placed_at, "fp32")
        working = working_bytes(spec.call, 4)

        def eager(precision: Precision) -> AbstractContextManager[nn.Module]:
            return RequestMemory(self._residency).eager(
                spec.call.placed_at(precision), working, low_memory=True
            )

        lifetimes: dict[Allocation[Any], Lifetime] = {
            placed.low_memory: "brief",
            reference.low_memory: "brief",
        }
        reservation = Reservation(
            {engine: placed.placement.lifetime, **lifetimes},
            "check",
            working + reference.least.window,
        )
        try:
            async with reserving(self._residency, reservation):
                run = await asyncio.to_thread(engine.value)
                check = partial(verify, spec, eager, run, is_quantized)
                return await asyncio.wrap_future(self._device_thread.submit(check))
        finally:
            await asyncio.to_thread(self._residency.dismiss, lifetimes)
            await self._tidy(spec, engine)

    async def _tidy(self, spec: EngineSpec, engine: Allocation[Runner]) -> None:
        """With an engine, torch's copy can go. It comes back from the files if it is needed."""
        placed = spec.placed
        brief = [engine] if placed.placement.lifetime == "brief" else []
        await asyncio.to_thread(self._residency.dismiss, [placed.eager, *brief])
        if placed.weights and self._backend(spec).capabilities.copies_weights:
            await asyncio.to_thread(placed.weights.let_go)

    async def _check_and_publish(
        self,
        entry: EngineEntry,
        bound: _OpenedPlan,
        outcome: EngineOutcome,
        lease: Lease | None,
        warnings: list[str],
    ) -> EngineUse:
        plan, allocation, started = bound
        error = await self._check(entry.spec, plan, allocation)
        engine, seconds = Engine(plan, allocation, error), time.monotonic() - started
        entry.published = await self._cache.publish(entry.spec, engine, lease, warnings)
        self._install(entry, engine)
        return entry.use(engine, outcome, seconds, warnings)

    def _install(self, entry: EngineEntry, engine: Engine) -> None:
        self._plans[entry.spec.plan_digest] = engine.plan
        entry.engine, entry.failure, entry.retry_at = engine, "", 0
        entry.enter(EngineState.LOADED)
        log.info("loaded the engine for %s", entry.spec)
