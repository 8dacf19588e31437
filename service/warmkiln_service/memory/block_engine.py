"""An engine of block plans: diffusers' own forward, in which each repeated block calls its plan.

A block that does not stay on the device is bound as its weights arrive, for that one call.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from warmkiln.cli.output import size_text
from warmkiln_service.backends.base import Backend, Runner, Tensors
from warmkiln_service.backends.binding import pieces_of
from warmkiln_service.backends.blocks import BlockPlan, BlockSpec, BlockSpecs, named
from warmkiln_service.backends.blocks.forms import flatten, outline, unflatten
from warmkiln_service.config.memory import DISK
from warmkiln_service.memory.blocks import Block, without
from warmkiln_service.memory.materialized import filled, materialize
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.placement import Placement
from warmkiln_service.memory.streamer import WeightStreamer
from warmkiln_service.models.precision import named_tensors
from warmkiln_service.models.weights import InnerWeights, Weights


@dataclass(frozen=True)
class BlockPlacement:
    """A module's placement, cut again so that each block with a plan moves as one."""

    outer: Placement  # of all that is in no such block
    streamed: Mapping[str, Block]  # by path

    @staticmethod
    def of(placed: PlacedModule, specs: BlockSpecs) -> "BlockPlacement":
        assert placed.weights, "a module that cannot move gets no engine"
        places, names = placed.placement.places, set[str]()
        away = {n: s for b, at in places.items() if at == DISK for n, s in b.movable.items()}
        streamed = {}
        for path in specs.by_path:
            names.update(own := InnerWeights(placed.weights, path).outer_names)
            if movable := {name: away[name] for name in own if name in away}:
                sizes = {n: placed.weights.size_of(n, placed.precision) for n in own - away.keys()}
                streamed[path] = Block((path,), sizes, movable, sum(movable.values()))
        rest = ((without(block, names), at) for block, at in places.items())
        outer = {block: at for block, at in rest if block.size}
        return BlockPlacement(replace(placed.placement, places=outer), streamed)

    @property
    def inner(self) -> Placement:
        """Of the blocks that stream."""
        return replace(self.outer, places=dict.fromkeys(self.streamed.values(), DISK))

    @property
    def window(self) -> int:
        return self.outer.window + self.inner.window


def unavailable_reason(placed: PlacedModule, specs: BlockSpecs) -> str:
    if reason := placed.engine_unavailable_reason(has_block_plans=True):
        return reason
    needed = placed.placement.footprint[placed.placement.device]
    if (needed := needed + BlockPlacement.of(placed, specs).window) > placed.budget:
        return (
            f"its plans need whole blocks, which take {size_text(needed)}, over the memory budget"
        )
    return ""


@dataclass
class CallReport:
    waited: float = 0  # seconds, for weights to arrive
    unplanned: str = ""  # the class of a block that was called in a way that no plan takes


class BlockEngine:
    def __init__(
        self,
        backend: Backend[Any],
        specs: BlockSpecs,
        plans: Mapping[str, BlockPlan],
        placed: PlacedModule,
        run: Callable[[nn.Module, Tensors], Tensors],
    ) -> None:
        """`run` calls the whole module."""
        weights, placement = placed.weights, BlockPlacement.of(placed, specs)
        assert weights
        self.report = CallReport()  # of the latest call
        self._run = run
        self._outer = materialize(weights, placed.precision, placement.outer, placed.non_blocking)
        devices = dict.fromkeys(placement.streamed.values(), weights.device)
        how = placement.outer.prefetch, placed.non_blocking
        self._streamer = WeightStreamer(weights, placed.precision, devices, *how)
        shared = _Shared(backend, specs, plans, placed, self._streamer, self.report)
        self.blocks = {
            path: _PlannedBlock(shared, path, placement.streamed.get(path))
            for path in specs.by_path
        }
        for path, block in self.blocks.items():
            self._outer.module.get_submodule(path).forward = block

    def __call__(self, inputs: Tensors) -> Tensors:
        self.report.unplanned = ""
        try:
            return self._run(self._outer.module, inputs)
        finally:
            self.end_call()

    def end_call(self) -> None:
        streamers = filter(None, (self._streamer, self._outer.streamer))
        self.report.waited = sum(each.end_call() for each in streamers)


@dataclass(frozen=True)
class _Shared:
    """Nothing here leads back to the engine, so its weights are freed as soon as it is dropped."""

    backend: Backend[Any]
    specs: BlockSpecs
    plans: Mapping[str, BlockPlan]
    placed: PlacedModule
    streamer: WeightStreamer
    report: CallReport


class _PlannedBlock:
    def __init__(self, shared: _Shared, path: str, streamed: Block | None) -> None:
        weights, precision = shared.placed.weights, shared.placed.precision
        assert weights
        self._shared, self._path, self._streamed = shared, path, streamed
        self._weights = InnerWeights(weights, path)
        self._specs = {each.arguments: each for each in shared.specs.by_path[path]}
        self._staying = [weights.stored(n, precision) for n in streamed.staying] if streamed else []
        self._bound = {
            each.name: self._bind(each, self._weights)
            for each in self._specs.values()
            if not streamed
        }

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        form, tensors = flatten((arguments, keywords))
        if (spec := self._specs.get(form)) and spec.takes(tensors):
            return unflatten(spec.results, self.run(spec, named(tensors)).values())
        block = filled(self._weights.meta_module, self._tensors())
        if outline(form) not in self._shared.specs.writing:
            self._shared.report.unplanned = type(block).__name__
        return block(*arguments, **keywords)

    def run(self, spec: BlockSpec, inputs: Tensors) -> Tensors:
        if not self._streamed:
            return self._bound[spec.name](inputs)
        return self._bind(spec, self._weights.holding(self._tensors()))(inputs)

    def _bind(self, spec: BlockSpec, weights: Weights) -> Runner:
        return self._shared.backend.bind(self._shared.plans[spec.name].loaded, weights)

    def _tensors(self) -> dict[str, Tensor]:
        """By their names in the block. What is on the device is not read again."""
        shared, start = self._shared, len(self._path) + 1
        arrived = shared.streamer.tensors_of(self._streamed) if self._streamed else {}
        found = {name[start:]: each for name, each in arrived.items()} | dict(self._stacked())
        names, precision = named_tensors(self._weights.meta_module), shared.placed.precision
        return {n: found[n] if n in found else self._weights.stored(n, precision) for n in names}

    def _stacked(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._bound:
            for slot in self._shared.plans[name].interface.arguments:
                yield from pieces_of(slot, self._weights).items() if slot.source.stacked else ()
