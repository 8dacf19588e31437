"""What engines and builds take from the memory budget."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from torch import nn

from warmkiln_service.backends.base import Backend, Tensors
from warmkiln_service.backends.blocks import BlockSpecs
from warmkiln_service.backends.inductor import InductorBackend
from warmkiln_service.backends.interface import INTERFACE_FILE, Interface
from warmkiln_service.config.recipe import Precision
from warmkiln_service.engines.entries import Plan
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.memory.block_engine import BlockEngine, BlockPlacement
from warmkiln_service.memory.bound_engine import BoundEngine, GraphEngine
from warmkiln_service.memory.eviction import Item
from warmkiln_service.memory.limits import RAM
from warmkiln_service.memory.placed_modules import PlacedModule, items_of
from warmkiln_service.memory.residency import POLL_SECONDS, Allocation, Reservation, Residency
from warmkiln_service.models.weights import InnerWeights, Weights
from warmkiln_service.pipeline.components import Component

_COMPILER_BYTES = 1_500_000_000  # a build of Stable Diffusion's UNet peaks at 1.35 GB
_CONTEXT_BYTES = 600_000_000  # what the driver keeps on a GPU for each process
_TIMED_WEIGHTS_BYTES = 500_000_000  # inductor holds only those of the kernel that it is timing
_BLOCK_TENSORS = 16  # of the size of its tokens, that a block's build holds at once


def engine_allocation(
    spec: EngineSpec, backend: Backend[Any], plan: Plan, placed: PlacedModule
) -> Allocation[BoundEngine]:
    """Loading it binds the module's weights to the plan."""
    weights = placed.weights
    assert weights, "a module that cannot move gets no engine"
    label = replace(placed.label, kind="engine")
    if spec.blocks:
        run = partial(_in_precision, spec.call.component, placed.precision)
        bind = partial(BlockEngine, backend, spec.blocks, plan.loaded, placed, run)
        return Allocation(label, frozenset(_block_items(spec.blocks, plan, placed)), bind)
    interface = Interface.read(plan.folder) if (plan.folder / INTERFACE_FILE).exists() else None
    items = frozenset(_items(interface, weights, placed.precision))
    if backend.capabilities.copies_weights:
        items = frozenset([Item(object(), str(weights.device), sum(each.size for each in items))])
    # A VAE's few and long kernels hide their launches, and its pool would take gigabytes.
    is_vae = spec.call.component.name.startswith(("vae_", "upscaler"))
    if isinstance(backend, InductorBackend) and backend.can_record(plan.loaded) and not is_vae:
        pool = 1 << spec.working_bytes.bit_length()  # engines of about one size share it
        items |= {Item(("graphs' pool", pool), str(weights.device), pool)}
        record = partial(backend.bind_recorded, plan.loaded, weights, pool)
        return Allocation(label, items, lambda: GraphEngine(record()))
    return Allocation(label, items, partial(_bind, backend, plan.loaded, placed))


def build_reservation(spec: EngineSpec, backend: Backend[Any]) -> Reservation:
    placed = spec.placed
    device = spec.model.device
    in_fp32 = placed.size * 4 // spec.bytes_a_value
    made_up = placed.size if backend.capabilities.builds_with_weights else 0
    items = [Item(object(), RAM, _COMPILER_BYTES + (2 * in_fp32 if spec.recipe.baked else made_up))]
    if device.type != RAM:  # kernels are timed there, on tensors of the real sizes
        weights = largest_block(spec) or placed.size
        if isinstance(backend, InductorBackend):
            weights = min(weights, _TIMED_WEIGHTS_BYTES)
        size = _CONTEXT_BYTES + weights + _working_as_traced(spec)
        items.append(Item(object(), str(device), size))
    allocation = Allocation(replace(placed.label, kind="build"), frozenset(items), lambda: None)
    return Reservation({allocation: "kept"}, "build")


def _working_as_traced(spec: EngineSpec) -> int:
    """A plan with free sizes is built at its own, whatever size was asked for."""
    if spec.blocks:
        sizes = (size for each in spec.blocks.planned for size in each.shape_range.traced.values())
        return max(map(prod, sizes)) * _BLOCK_TENSORS * spec.bytes_a_value
    if not spec.shape_range:
        return spec.working_bytes
    traced, asked = (
        max(map(prod, e.values())) for e in (spec.shape_range.traced, spec.call.signature)
    )
    return spec.working_bytes * traced // asked


@asynccontextmanager
async def reserving(residency: Residency, reservation: Reservation) -> AsyncIterator[None]:
    """Waits for room."""
    try:
        while not await asyncio.to_thread(residency.take, reservation):
            await asyncio.sleep(POLL_SECONDS)
        yield
    finally:
        residency.release(reservation)


def _bind(backend: Backend[Any], plan: object, placed: PlacedModule) -> BoundEngine:
    assert placed.weights and placed.part.weights
    engine = backend.bind(plan, placed.weights)
    if backend.capabilities.copies_weights:
        placed.part.weights.let_go()
    return GraphEngine(engine)


def largest_batch(spec: EngineSpec) -> int:
    """The most images that there is room for, on block plans, which have no limit of their own."""
    placed = spec.placed
    weights = placed.placement.footprint[placed.placement.device] + placed.placement.window
    return (placed.budget - weights) * spec.call.shape.batch_size // spec.working_bytes


def largest_block(spec: EngineSpec) -> int:
    """Its bytes at fp32, or 0 for a plan that is not of blocks."""
    blocks = (
        (spec.module.get_submodule(each.paths[0]) for each in spec.blocks.planned)
        if spec.blocks
        else ()
    )
    return max(
        (4 * sum(each.numel() for each in block.parameters()) for block in blocks), default=0
    )


def _in_precision(
    component: Component, precision: Precision, module: nn.Module, inputs: Tensors
) -> Tensors:
    return component.run_eager(module, precision, inputs)


def _block_items(specs: BlockSpecs, plan: Plan, placed: PlacedModule) -> Iterator[Item]:
    weights = placed.weights
    precision = placed.precision
    placement = BlockPlacement.of(placed, specs)
    assert weights
    yield from items_of(weights, precision, placement.outer)
    yield from items_of(weights, precision, placement.inner)
    yield Item(object(), str(weights.device), placement.window)
    for path in specs.by_path.keys() - placement.streamed.keys():
        for each in specs.by_path[path]:
            yield from _items(
                plan.loaded[each.name].interface, InnerWeights(weights, path), precision
            )


def _items(interface: Interface | None, weights: Weights, precision: Precision) -> Iterator[Item]:
    device = str(weights.device)

    def as_it_is(name: str, precision: Precision) -> Item:
        return Item(weights.identity(name, precision), device, weights.size_of(name, precision))

    if not interface:
        yield from (as_it_is(name, precision) for name in weights.sources)
        return
    for slot in interface.arguments:
        source = slot.source
        is_plain = not (source.layout or source.stacked)
        if source.projected or (source.kind == "weight" and is_plain):
            yield as_it_is(source.name, slot.precision)
        elif source.kind == "weight":
            names = source.name, *source.stacked
            yield Item(
                (weights.layout_identity(names), source.layout, slot.dtype), device, slot.size
            )
