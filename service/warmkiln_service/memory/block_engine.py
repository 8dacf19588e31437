"""An engine of block plans: diffusers' own forward, in which each repeated block calls its plan.

A block that does not stay on the device is bound as its weights arrive, for that one call.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from warmkiln.sizes import size_text
from warmkiln_service.backends.base import Backend, Runner, Tensors
from warmkiln_service.backends.binding import pieces_of
from warmkiln_service.backends.blocks import BlockPlan, BlockSpec, BlockSpecs, named
from warmkiln_service.backends.blocks.forms import Form, flatten, outline, unflatten
from warmkiln_service.backends.blocks.lora_inputs import as_inputs
from warmkiln_service.config.memory import DISK
from warmkiln_service.memory.blocks import Block, without
from warmkiln_service.memory.bound_engine import CallReport
from warmkiln_service.memory.materialized import materialize
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.placement import Placement
from warmkiln_service.memory.streamer import WeightStreamer
from warmkiln_service.models.add_ons.lora.factors import (
    RANK_MULTIPLE,
    Factors,
    LayerFactors,
    adding,
    linear_layers,
)
from warmkiln_service.models.module_copies import filled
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
        places = placed.placement.places
        names = set[str]()
        away = {n: s for b, at in places.items() if at == DISK for n, s in b.movable.items()}
        streamed = {}
        for path in specs.unread:
            names.update(InnerWeights(placed.weights, path).outer_names)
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
        weights = placed.weights
        placement = BlockPlacement.of(placed, specs)
        assert weights
        self.report = CallReport()  # of the latest call
        self._run = run
        self._outer = materialize(weights, placed.precision, placement.outer, placed.non_blocking)
        devices = dict.fromkeys(placement.streamed.values(), weights.device)
        self._streamer = WeightStreamer(
            weights, placed.precision, devices, placement.outer.prefetch, placed.non_blocking
        )
        self._shared = shared = _EngineParts(
            backend=backend,
            specs=specs,
            plans=plans,
            placed=placed,
            streamer=self._streamer,
            report=self.report,
        )
        self.blocks = {
            path: _PlannedBlock(shared, path, placement.streamed.get(path))
            for path in specs.by_path
        }
        for path, block in self.blocks.items():
            self._outer.module.get_submodule(path).forward = block
        self._inner = {
            f"{path}.{each}" for path, block in self.blocks.items() for each in block.layers
        }

    def __call__(self, inputs: Tensors, factors: Factors | None = None) -> Tensors:
        """Only plans that are made for them take `factors`."""
        if factors and not all(each.takes_factors for each in self._shared.specs.planned):
            raise RuntimeError("these block plans take no factors, and would drop the LoRA")
        self.report.unplanned = ""
        self._shared.factors.update(factors or {})
        outer = {
            path: each for path, each in self._shared.factors.items() if path not in self._inner
        }
        try:
            with adding(self._outer.module, outer):
                return self._run(self._outer.module, inputs)
        finally:
            self._shared.factors.clear()
            self.end_call()

    def end_call(self) -> None:
        streamers = filter(None, (self._streamer, self._outer.streamer))
        self.report.waited = sum(each.end_call() for each in streamers)


@dataclass(frozen=True)
class _EngineParts:
    """Nothing here leads back to the engine, so its weights are freed as soon as it is dropped."""

    backend: Backend[Any]
    specs: BlockSpecs
    plans: Mapping[str, BlockPlan]
    placed: PlacedModule
    streamer: WeightStreamer
    report: CallReport
    factors: dict[str, LayerFactors] = field(default_factory=dict)  # of the call that is running
    blanks: dict[object, LayerFactors] = field(default_factory=dict)  # for layers with no LoRA


class _PlannedBlock:
    def __init__(self, shared: _EngineParts, path: str, streamed: Block | None) -> None:
        weights = shared.placed.weights
        precision = shared.placed.precision
        assert weights
        self._shared = shared
        self._path = path
        self._streamed = streamed
        self._weights = InnerWeights(weights, path)
        self.layers = linear_layers(self._weights.meta_module)
        self._specs = defaultdict[Form, list[BlockSpec]](list)
        for each in shared.specs.by_path[path]:
            self._specs[each.arguments].append(each)
        self._staying = [weights.stored(n, precision) for n in streamed.staying] if streamed else []
        self._bound = {
            each.name: self._bind(each, self._weights)
            for each in shared.specs.by_path[path]
            if not streamed
        }

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        form, tensors = flatten((arguments, keywords))
        # Of two plans for one form, the first has a side of 1 that the second cannot broadcast.
        if spec := next((each for each in self._specs.get(form, ()) if each.takes(tensors)), None):
            inputs = named(tensors) | (self._factor_inputs() if spec.takes_factors else {})
            return unflatten(spec.results, self.run(spec, inputs).values())
        block = filled(self._weights.meta_module, self._tensors())
        if outline(form) not in self._shared.specs.writing:
            self._shared.report.unplanned = type(block).__name__
        with adding(block, self._factors()):
            return block(*arguments, **keywords)

    def run(self, spec: BlockSpec, inputs: Tensors) -> Tensors:
        if not self._streamed:
            return self._bound[spec.name](inputs)
        return self._bind(spec, self._weights.holding(self._tensors()))(inputs)

    def _factors(self) -> dict[str, LayerFactors]:
        held = self._shared.factors
        return {n: held[path] for n in self.layers if (path := f"{self._path}.{n}") in held}

    def _factor_inputs(self) -> dict[str, Tensor]:
        shared = self._shared
        factors = self._factors()
        dtypes = self._weights.dtypes(shared.placed.precision)
        for name, layer in self.layers.items():
            dtype = dtypes[f"{name}.weight"]
            if (key := (layer.in_features, layer.out_features, dtype)) not in shared.blanks:
                blank = LayerFactors.blank(layer, RANK_MULTIPLE, self._weights.device)
                shared.blanks[key] = blank.at(dtype)
            factors[name] = factors.get(name, shared.blanks[key]).at(dtype)
        return as_inputs(factors)

    def _bind(self, spec: BlockSpec, weights: Weights) -> Runner:
        return self._shared.backend.bind(self._shared.plans[spec.name].loaded, weights)

    def _tensors(self) -> dict[str, Tensor]:
        """By their names in the block. What is on the device is not read again."""
        shared = self._shared
        start = len(self._path) + 1
        arrived = shared.streamer.tensors_of(self._streamed) if self._streamed else {}
        found = {name[start:]: each for name, each in arrived.items()} | dict(self._stacked())
        names = named_tensors(self._weights.meta_module)
        precision = shared.placed.precision
        return {n: found[n] if n in found else self._weights.stored(n, precision) for n in names}

    def _stacked(self) -> Iterator[tuple[str, Tensor]]:
        for name in self._bound:
            for slot in self._shared.plans[name].interface.arguments:
                yield from pieces_of(slot, self._weights).items() if slot.source.stacked else ()
