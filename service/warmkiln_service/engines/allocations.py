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
from warmkiln_service.engines.keys import Need
from warmkiln_service.memory.eviction import Item
from warmkiln_service.memory.limits import RAM
from warmkiln_service.memory.placed_modules import Berth
from warmkiln_service.memory.residency import POLL_SECONDS, Hold, Residency, Tenant
from warmkiln_service.models.weights import Weights
from warmkiln_service.recipe import Precision

_COMPILER_BYTES = 1_500_000_000  # a build of Stable Diffusion's UNet peaks at 1.35 GB


def engine_tenant(backend: Backend[Any], plan: Plan, berth: Berth) -> Tenant[Runner]:
    """Loading it binds the berth's weights to the plan."""
    weights = berth.weights
    assert weights, "a module that cannot move gets no engine"
    items = frozenset(_items(plan, weights, berth.precision))
    if backend.manner.copies_weights:
        items = frozenset([Item(object(), str(weights.device), sum(each.size for each in items))])
    label = replace(berth.label, kind="engine")
    return Tenant(label, items, partial(_bind, backend, plan.loaded, berth))


def build_hold(need: Need, backend: Backend[Any]) -> Hold:
    berth, device = need.berth, need.model.device
    in_fp32 = berth.size * 4 // need.bytes_a_value
    has_weights = need.recipe.baked or (backend.manner.copies_weights and device.type != RAM)
    items = [Item(object(), RAM, _COMPILER_BYTES + (2 * in_fp32 if has_weights else 0))]
    if device.type != RAM:  # kernels are timed there, on tensors of the real sizes
        items.append(Item(object(), str(device), berth.size))
    tenant = Tenant(replace(berth.label, kind="build"), frozenset(items), lambda: None)
    return Hold({tenant: "kept"}, "build")


@asynccontextmanager
async def holding(residency: Residency, hold: Hold) -> AsyncIterator[None]:
    """Waits for room."""
    try:
        while not await asyncio.to_thread(residency.take, hold):
            await asyncio.sleep(POLL_SECONDS)
        yield
    finally:
        residency.release(hold)


def _bind(backend: Backend[Any], plan: object, berth: Berth) -> Runner:
    assert berth.weights and berth.part.weights
    engine = backend.bind(plan, berth.weights)
    if backend.manner.copies_weights:
        berth.part.weights.let_go()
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
