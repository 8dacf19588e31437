"""The steps that make an engine: download or compile its plan, open it, and check it."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import nn

from warmkiln.cache_client import Hit
from warmkiln.manifests import Key, number_in
from warmkiln_service.backends.base import Backend
from warmkiln_service.backends.blocks import load_blocks
from warmkiln_service.backends.choices import Choices
from warmkiln_service.config.recipe import Precision
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.entries import (
    Engine,
    Plan,
)
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.loading.allocations import (
    build_reservation,
    engine_allocation,
    largest_block,
    reserving,
)
from warmkiln_service.engines.loading.verification import verify, warm
from warmkiln_service.memory.bound_engine import BoundEngine
from warmkiln_service.memory.placement import Lifetime
from warmkiln_service.memory.request_memory import RequestMemory
from warmkiln_service.memory.residency import Allocation, NoRoomError, Reservation, Residency
from warmkiln_service.pipeline.working_memory import working_bytes
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.system.scratch import Scratch

log = logging.getLogger(__name__)


class PlanBuilder(Protocol):
    async def build(
        self, spec: EngineSpec, destination: Path, is_awaited: Callable[[], bool]
    ) -> None: ...


class OpenedPlan(NamedTuple):
    plan: Plan
    engine: Allocation[BoundEngine]
    started: float  # when binding began


class EngineLoader:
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
        self._backends = backends
        self._builder = builder
        self._cache = cache
        self._scratch = scratch
        self._device_thread = device_thread

    def cannot_build(self, spec: EngineSpec) -> str:
        return self._backend(spec).availability().cannot_build

    def cannot_load(self, spec: EngineSpec) -> str:
        return self._backend(spec).availability().cannot_load

    async def fetch(self, spec: EngineSpec, hit: Hit) -> Engine | None:
        """An engine that its builder has checked with these weights. None if it does not load."""
        if not (opened := await self._open_cached(spec, hit)):
            return None
        error = number_in(hit.manifest, "relative_error")
        sizes = {name: hit.manifest.metadata.get(name, "") for name in spec.sizes}
        return Engine(opened.plan, opened.engine, error, time.monotonic() - opened.started, sizes)

    async def fetch_plan(self, spec: EngineSpec) -> OpenedPlan | None:
        found = await self._cache.lookup(spec.plan_key, follow_up=True)
        return await self._open_cached(spec, found) if isinstance(found, Hit) else None

    async def download(self, key: Key, *, follow_up: bool = False) -> Plan | None:
        found = await self._cache.lookup(key, follow_up=follow_up)
        return await self._download(found) if isinstance(found, Hit) else None

    async def compile(
        self, spec: EngineSpec, mismatch: Sequence[str], is_awaited: Callable[[], bool]
    ) -> Plan:
        cause = f"; it differs in {', '.join(mismatch)}" if mismatch else ""
        log.info("building %s%s", spec, cause)
        plan = Plan(self._scratch.new_folder())
        started = time.monotonic()
        for key, _ in spec.shared:  # what other builds left, such as the ONNX graph
            if other := await self.download(key, follow_up=True):
                for file in other.files():
                    file.replace(plan.folder / file.name)
        async with reserving(self._residency, build_reservation(spec, self._backend(spec))):
            await self._builder.build(spec, plan.folder, is_awaited)
        plan.build_seconds = time.monotonic() - started
        return plan

    async def open(self, spec: EngineSpec, plan: Plan) -> OpenedPlan:
        backend = self._backend(spec)
        weights = spec.placed.weights
        started = time.monotonic()

        def load() -> Allocation[BoundEngine]:
            is_fp32 = spec.recipe.of_graph().precision == "fp32"
            copies_fp32 = backend.capabilities.copies_weights and is_fp32
            if weights and copies_fp32 and weights.device.type == "cpu":
                weights.widen_on_disk(self._offload_dir)
            if plan.loaded is None:
                blocks = spec.blocks and load_blocks(backend, spec.blocks, plan.folder)
                plan.loaded = blocks or backend.load(plan.folder)
                plan.choices = Choices.read(plan.folder)
                plan.size = sum(file.stat().st_size for file in plan.files())
            return engine_allocation(spec, backend, plan, spec.placed)

        return OpenedPlan(plan, await asyncio.to_thread(load), started)

    async def check(self, spec: EngineSpec, opened: OpenedPlan) -> Engine:
        """Raises BuildFailedError if its result is too far from eager PyTorch's."""
        error = await self._relative_error(spec, opened.engine)
        seconds = time.monotonic() - opened.started
        return Engine(opened.plan, opened.engine, error, seconds, spec.sizes)

    def _backend(self, spec: EngineSpec) -> Backend[Any]:
        return self._backends[spec.backend]

    async def _download(self, hit: Hit) -> Plan | None:
        plan = Plan(self._scratch.new_folder())
        plan.build_seconds = number_in(hit.manifest, "build_seconds")
        return plan if await self._cache.download(hit, plan) else None

    async def _open_cached(self, spec: EngineSpec, hit: Hit) -> OpenedPlan | None:
        if not (plan := await self._download(hit)):
            return None
        try:
            opened = await self.open(spec, plan)
            await self._bind_if_there_is_room(spec, opened.engine)
            return opened
        except (OSError, ValueError, KeyError) as error:
            await self._cache.discard(hit, f"{spec} did not load: {error!r}")
            return None

    async def _bind_if_there_is_room(
        self, spec: EngineSpec, engine: Allocation[BoundEngine]
    ) -> None:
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

    async def _relative_error(self, spec: EngineSpec, engine: Allocation[BoundEngine]) -> float:
        """Eager PyTorch streams its layers, so that the weights are not in memory twice."""
        placed = spec.placed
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
            working + (largest_block(spec) or reference.least.window),
        )
        try:
            async with reserving(self._residency, reservation):
                run = await asyncio.to_thread(engine.value)
                check = partial(verify, spec, eager, run)
                return await asyncio.wrap_future(self._device_thread.submit(check))
        finally:
            await asyncio.to_thread(self._residency.dismiss, lifetimes)
            await self._tidy(spec, engine)

    async def _tidy(self, spec: EngineSpec, engine: Allocation[BoundEngine]) -> None:
        """With an engine, torch's copy can go. It comes back from the files if it is needed."""
        placed = spec.placed
        brief = [engine] if placed.placement.lifetime == "brief" else []
        await asyncio.to_thread(self._residency.dismiss, [placed.eager, *brief])
        if placed.weights and self._backend(spec).capabilities.copies_weights:
            await asyncio.to_thread(placed.weights.let_go)
