"""Builds, binds and checks a replica's engines, within its memory budget."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from warmkiln_service.backends.base import Backend
from warmkiln_service.backends.blocks import load_blocks
from warmkiln_service.config.recipe import Precision
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.entries import (
    Plan,
)
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.loading.allocations import (
    build_reservation,
    engine_allocation,
    largest_block,
    reserving,
)
from warmkiln_service.engines.loading.plans import OpenedPlan, PlanLoader
from warmkiln_service.engines.loading.verification import verify, warm
from warmkiln_service.memory.bound_engine import BoundEngine
from warmkiln_service.memory.placement import Lifetime
from warmkiln_service.memory.request_memory import RequestMemory
from warmkiln_service.memory.residency import Allocation, NoRoomError, Reservation, Residency
from warmkiln_service.pipeline.working_memory import working_bytes
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.system.scratch import Scratch


class PlanBuilder(Protocol):
    async def build(
        self, spec: EngineSpec, destination: Path, is_awaited: Callable[[], bool]
    ) -> None: ...


class EngineLoader(PlanLoader[EngineSpec]):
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
        super().__init__(backends, cache, scratch)
        self._residency = residency
        self._offload_dir = offload_dir
        self._builder = builder
        self._device_thread = device_thread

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
                plan.hold(blocks or backend.load(plan.folder))
            return engine_allocation(spec, backend, plan, spec.placed)

        return OpenedPlan(plan, await asyncio.to_thread(load), started)

    async def _build(self, spec: EngineSpec, folder: Path, is_awaited: Callable[[], bool]) -> None:
        async with reserving(self._residency, build_reservation(spec, self._backend(spec))):
            await self._builder.build(spec, folder, is_awaited)

    async def _prepare(self, spec: EngineSpec, opened: OpenedPlan) -> None:
        """Binds it if there is room. Otherwise its first call does."""
        engine = opened.engine
        assert engine
        reservation = Reservation(
            {engine: spec.placed.placement.lifetime}, "call", spec.working_bytes
        )
        with suppress(NoRoomError):
            async with reserving(self._residency, reservation):
                run = await asyncio.to_thread(engine.value)
                if self._backend(spec).capabilities.starts_cold:
                    await asyncio.wrap_future(self._device_thread.submit(partial(warm, spec, run)))
        await self._tidy(spec, engine)

    async def _relative_error(self, spec: EngineSpec, opened: OpenedPlan) -> float:
        """Eager PyTorch streams its layers, so that the weights are not in memory twice."""
        engine = opened.engine
        assert engine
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
