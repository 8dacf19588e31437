"""What engines and builds take from the memory budget."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from warmkiln_service.backends.base import Backend, Runner
from warmkiln_service.backends.interface import INTERFACE_FILE, Interface
from warmkiln_service.engines.entries import Plan
from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.memory.eviction import Item
from warmkiln_service.memory.limits import RAM
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.residency import POLL_SECONDS, Allocation, Reservation, Residency
from warmkiln_service.models.weights import Weights
from warmkiln_service.recipe import Precision

_COMPILER_BYTES = 1_500_000_000  # a build of Stable Diffusion's UNet peaks at 1.35 GB


def engine_allocation(
    backend: Backend[Any], plan: Plan, placed: PlacedModule
) -> Allocation[Runner]:
    """Loading it binds the module's weights to the plan."""
    weights = placed.weights
    assert weights, "a module that cannot move gets no engine"
    items = frozenset(_items(plan, weights, placed.precision))
    if backend.capabilities.copies_weights:
        items = frozenset([Item(object(), str(weights.device), sum(each.size for each in items))])
    label = replace(placed.label, kind="engine")
    return Allocation(label, items, partial(_bind, backend, plan.loaded, placed))


def build_reservation(spec: EngineSpec, backend: Backend[Any]) -> Reservation:
    placed, device = spec.placed, spec.model.device
    in_fp32 = placed.size * 4 // spec.bytes_a_value
    has_weights = spec.recipe.baked or (backend.capabilities.copies_weights and device.type != RAM)
    items = [Item(object(), RAM, _COMPILER_BYTES + (2 * in_fp32 if has_weights else 0))]
    if device.type != RAM:  # kernels are timed there, on tensors of the real sizes
        items.append(Item(object(), str(device), placed.size))
    allocation = Allocation(replace(placed.label, kind="build"), frozenset(items), lambda: None)
    return Reservation({allocation: "kept"}, "build")


@asynccontextmanager
async def reserving(residency: Residency, reservation: Reservation) -> AsyncIterator[None]:
    """Waits for room."""
    try:
        while not await asyncio.to_thread(residency.take, reservation):
            await asyncio.sleep(POLL_SECONDS)
        yield
    finally:
        residency.release(reservation)


def _bind(backend: Backend[Any], plan: object, placed: PlacedModule) -> Runner:
    assert placed.weights and placed.part.weights
    engine = backend.bind(plan, placed.weights)
    if backend.capabilities.copies_weights:
        placed.part.weights.let_go()
    return engine


def _items(plan: Plan, weights: Weights, precision: Precision) -> Iterator[Item]:
    device = str(weights.device)

    def as_it_is(name: str, precision: Precision) -> Item:
        return Item(weights.identity(name, precision), device, weights.size_of(name, precision))

    if not (plan.folder / INTERFACE_FILE).exists():
        yield from (as_it_is(name, precision) for name in weights.sources)
        return
    for slot in Interface.read(plan.folder).arguments:
        source = slot.source
        is_plain = not (source.layout or source.stacked)
        if source.projected or (source.kind == "weight" and is_plain):
            yield as_it_is(source.name, slot.precision)
        elif source.kind == "weight":
            names = source.name, *source.stacked
            yield Item(
                (weights.owner_of(names), names, source.layout, slot.dtype), device, slot.size
            )
