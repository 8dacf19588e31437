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
from warmkiln_service.engines.allocations import build_hold, engine_tenant, holding
from warmkiln_service.engines.cache.client import SharedCache
from warmkiln_service.engines.entries import Engine, Outcome, Plan, Record, State, Use
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.scratch import Scratch
from warmkiln_service.engines.verification import verify, warm
from warmkiln_service.memory.placement import Stay
from warmkiln_service.memory.request_memory import Guest
from warmkiln_service.memory.residency import Hold, NoRoomError, Residency, Tenant
from warmkiln_service.pipeline.working_memory import working_bytes
from warmkiln_service.recipe import Precision
from warmkiln_service.scheduling.device_thread import DeviceThread

log = logging.getLogger(__name__)


class PlanBuilder(Protocol):
    async def build(self, need: Need, destination: Path) -> None: ...


class _Bound(NamedTuple):
    plan: Plan
    engine: Tenant[Runner]
    started: float  # when binding began


class Workshop:
    """Each way fills in the record's engine, and says how it came by it."""

    def __init__(
        self,
        backends: Mapping[str, Backend[Any]],
        builder: PlanBuilder,
        cache: SharedCache,
        scratch: Scratch,
        executor: DeviceThread,
        residency: Residency,
        offload_dir: Path,
    ) -> None:
        self._residency = residency
        self._offload_dir = offload_dir
        self.backends = backends
        self._builder = builder
        self._cache = cache
        self._scratch = scratch
        self._executor = executor
        self._plans: WeakValueDictionary[str, Plan] = WeakValueDictionary()

    async def without_building(
        self, record: Record, warnings: list[str], *, again: bool = False
    ) -> Use | None:
        if self._only_builds(record.need):
            return await self._fetch_plan(record, warnings)
        found = await self._cache.lookup(record.need.key, warnings, follow_up=again)
        if isinstance(found, Miss):
            record.mismatch = found.mismatch or record.mismatch
            if record.fleet_remembers and not (found.build and found.build.failure):
                record.retry_at, record.fleet_remembers = 0, False  # an operator has cleared it
        if isinstance(found, Hit) and (use := await self._fetch(record, found, warnings)):
            return use
        # A plan that failed its check with these weights would only fail it again.
        return None if record.failed_recently else await self._rebind(record, warnings)

    async def inspect(self, record: Record, warnings: list[str]) -> None:
        """Set the record's state to CACHED or MISSING, and load nothing."""
        peek = partial(self._cache.lookup, warnings=warnings, peek=True)
        found = await peek(record.need.key)
        record.mismatch = found.mismatch if isinstance(found, Miss) else ()
        has_plan = (
            isinstance(found, Hit)
            or record.need.plan_digest in self._plans
            or isinstance(await peek(record.need.plan_key), Hit)
        )
        record.enter(State.CACHED if has_plan else State.MISSING)

    async def build(self, record: Record, lease: Lease | None, warnings: list[str]) -> Use:
        record.enter(State.BUILDING)
        differs = f"; it differs in {', '.join(record.mismatch)}" if record.mismatch else ""
        log.info("building %s%s", record.need, differs)
        plan = Plan(self._scratch.new_folder())
        await self._inherit(record.need, plan, warnings)
        async with holding(self._residency, build_hold(record.need, self._backend(record.need))):
            await self._builder.build(record.need, plan.folder)
        plan.build_seconds = time.monotonic() - record.since
        if self._only_builds(record.need):
            if not await self._cache.publish(record.need, plan, lease, warnings):
                raise UnavailableError(f"the cache did not take the plan for {record.need}")
            return self._unchecked(record, Outcome.BUILT, warnings)
        started = time.monotonic()
        record.enter(State.CHECKING)
        bound = _Bound(plan, await self._open(record.need, plan), started)
        return await self._check_and_publish(record, bound, Outcome.BUILT, lease, warnings)

    async def publish_late(self, records: Iterable[Record]) -> None:
        """Offer the cache what it has not yet taken."""
        if not self._cache.takes_entries:
            return
        for record in records:
            if record.engine and not record.published:
                try:
                    record.published = await self._cache.publish(
                        record.need, record.engine, None, []
                    )
                except OSError:
                    log.exception("cannot read the plan for %s, so it stays here", record.need)
                    record.published = True
        await self._cache.publish_owed()

    def _only_builds(self, need: Need) -> str:
        return self._backend(need).availability().cannot_load

    def _backend(self, need: Need) -> Backend[Any]:
        return self.backends[need.backend]

    async def _fetch_plan(self, record: Record, warnings: list[str]) -> Use | None:
        """Reading it back shows that it is whole, and keeps a local copy."""
        found = await self._cache.lookup(record.need.plan_key, warnings)
        plan = Plan(self._scratch.new_folder())
        if isinstance(found, Hit) and await self._cache.download(found, plan, warnings):
            return self._unchecked(record, Outcome.FETCHED, warnings)
        return None

    def _unchecked(self, record: Record, outcome: Outcome, warnings: list[str]) -> Use:
        need = record.need
        record.enter(State.CACHED)
        warnings.append(f"the plan for {need} is cached, and unchecked: {self._only_builds(need)}")
        return Use(need, outcome, warnings=tuple(warnings))

    async def _inherit(self, need: Need, plan: Plan, warnings: list[str]) -> None:
        """What other builds left, such as the ONNX graph."""
        for key, _ in need.shared:
            found = await self._cache.lookup(key, warnings, follow_up=True)
            if isinstance(found, Hit):
                other = Plan(self._scratch.new_folder())
                if await self._cache.download(found, other, warnings):
                    for file in other.files():
                        file.replace(plan.folder / file.name)

    async def _fetch(self, record: Record, hit: Hit, warnings: list[str]) -> Use | None:
        if not (bound := await self._download(record.need, hit, warnings)):
            return None
        plan, tenant, started = bound
        record.mismatch = ()
        engine = Engine(plan, tenant, number_in(hit.manifest, "relative_error"))
        self._install(record, engine)
        return record.use(engine, Outcome.FETCHED, time.monotonic() - started, warnings)

    async def _rebind(self, record: Record, warnings: list[str]) -> Use | None:
        need, started = record.need, time.monotonic()
        bound = None
        if plan := self._plans.get(need.plan_digest):
            bound = _Bound(plan, await self._open(need, plan), started)
        elif isinstance(
            hit := await self._cache.lookup(need.plan_key, warnings, follow_up=True), Hit
        ):
            bound = await self._download(need, hit, warnings)
        if not bound:
            return None
        record.mismatch = ("model_hash",)
        record.enter(State.CHECKING)
        return await self._check_and_publish(record, bound, Outcome.REBOUND, None, warnings)

    async def _download(self, need: Need, hit: Hit, warnings: list[str]) -> _Bound | None:
        plan = Plan(self._scratch.new_folder())
        plan.build_seconds = number_in(hit.manifest, "build_seconds")
        if not await self._cache.download(hit, plan, warnings):
            return None
        started = time.monotonic()
        try:
            tenant = await self._open(need, plan)
            await self._bind_if_there_is_room(need, tenant)
            return _Bound(plan, tenant, started)
        except (OSError, ValueError, KeyError) as error:
            await self._cache.discard(hit, f"{need} did not load: {error!r}", warnings)
            return None

    async def _open(self, need: Need, plan: Plan) -> Tenant[Runner]:
        backend, weights = self._backend(need), need.berth.weights

        def load() -> Tenant[Runner]:
            copies_fp32 = (
                backend.manner.copies_weights and need.recipe.of_graph().precision == "fp32"
            )
            if weights and copies_fp32 and weights.device.type == "cpu":
                weights.widen_on_disk(self._offload_dir)
            if plan.loaded is None:
                plan.loaded = backend.load(plan.folder)
                plan.choices = Choices.read(plan.folder)
                plan.size = sum(file.stat().st_size for file in plan.files())
            return engine_tenant(backend, plan, need.berth)

        return await asyncio.to_thread(load)

    async def _bind_if_there_is_room(self, need: Need, engine: Tenant[Runner]) -> None:
        """Otherwise its first call does."""
        hold = Hold({engine: need.berth.placement.stay}, "call", need.working_bytes)
        with suppress(NoRoomError):
            async with holding(self._residency, hold):
                run = await asyncio.to_thread(engine.value)
                if self._backend(need).manner.starts_cold:
                    await asyncio.wrap_future(self._executor.submit(partial(warm, need, run)))
        await self._tidy(need, engine)

    async def _check(self, need: Need, plan: Plan, engine: Tenant[Runner]) -> float:
        """Eager PyTorch streams its layers, so that the weights are not in memory twice."""
        berth, is_quantized = need.berth, bool({"int8", "int4"} & plan.choices.rewrites.keys())
        reference = await asyncio.to_thread(need.call.berth_at, "fp32")
        working = working_bytes(need.call, 4)

        def eager(precision: Precision) -> AbstractContextManager[nn.Module]:
            return Guest(self._residency).eager(
                need.call.berth_at(precision), working, sparing=True
            )

        stays: dict[Tenant[Any], Stay] = {berth.sparing: "brief", reference.sparing: "brief"}
        hold = Hold(
            {engine: berth.placement.stay, **stays}, "check", working + reference.least.window
        )
        try:
            async with holding(self._residency, hold):
                run = await asyncio.to_thread(engine.value)
                check = partial(verify, need, eager, run, is_quantized)
                return await asyncio.wrap_future(self._executor.submit(check))
        finally:
            await asyncio.to_thread(self._residency.dismiss, stays)
            await self._tidy(need, engine)

    async def _tidy(self, need: Need, engine: Tenant[Runner]) -> None:
        """With an engine, torch's copy can go. It comes back from the files if it is needed."""
        berth = need.berth
        brief = [engine] if berth.placement.stay == "brief" else []
        await asyncio.to_thread(self._residency.dismiss, [berth.eager, *brief])
        if berth.weights and self._backend(need).manner.copies_weights:
            await asyncio.to_thread(berth.weights.let_go)

    async def _check_and_publish(
        self,
        record: Record,
        bound: _Bound,
        outcome: Outcome,
        lease: Lease | None,
        warnings: list[str],
    ) -> Use:
        plan, tenant, started = bound
        error = await self._check(record.need, plan, tenant)
        engine, seconds = Engine(plan, tenant, error), time.monotonic() - started
        record.published = await self._cache.publish(record.need, engine, lease, warnings)
        self._install(record, engine)
        return record.use(engine, outcome, seconds, warnings)

    def _install(self, record: Record, engine: Engine) -> None:
        self._plans[record.need.plan_digest] = engine.plan
        record.engine, record.failure, record.retry_at = engine, "", 0
        record.enter(State.LOADED)
        log.info("loaded the engine for %s", record.need)
