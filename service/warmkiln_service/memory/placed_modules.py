"""Each module of a model with its placement, and the allocations that it can be in memory as."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from warmkiln.sizes import size_text
from warmkiln_service.config.memory import DISK, OffloadSettings
from warmkiln_service.config.recipe import Precision
from warmkiln_service.memory import policy
from warmkiln_service.memory.blocks import Cuts, blocks_of
from warmkiln_service.memory.eviction import Item
from warmkiln_service.memory.limits import RAM, MemoryLimits
from warmkiln_service.memory.materialized import MaterializedModule, materialize
from warmkiln_service.memory.placement import Placement
from warmkiln_service.memory.policy import Piece
from warmkiln_service.memory.residency import Allocation, Label
from warmkiln_service.models.parts import Part
from warmkiln_service.models.quantized.packed_layers import packed_layers
from warmkiln_service.models.weights import CPU, Weights

_BLOCKS_UNDER_THE_WATERMARK = 4
_BYTES_TO_WIDEN = 8  # a value in fp32, and the one before it


class Role(NamedTuple):
    """What a module is to a model."""

    names: tuple[str, ...]  # its own, and then its components'
    precision: Precision


@dataclass(frozen=True, eq=False)
class PlacedModule:
    label: Label
    part: Part
    precision: Precision
    weights: Weights | None  # None for a module that its library loaded, which cannot move
    placement: Placement
    least: Placement  # for a check, and after running out of memory
    budget: int  # of the device that computes
    non_blocking: bool = False

    @cached_property
    def eager(self) -> Allocation[MaterializedModule]:
        return self._allocation(self.placement)

    @cached_property
    def low_memory(self) -> Allocation[MaterializedModule]:
        return self._allocation(self.least) if self.weights else self.eager

    @cached_property
    def in_ram(self) -> Allocation[list[Tensor]] | None:
        """The copy that a GPU loads from."""
        weights = self.part.weights
        precision = self.precision
        pinned = self.non_blocking
        names = [name for block in self.placement.in_ram for name in block.movable]
        if not (weights and names):
            return None
        sizes = {name: weights.compact_size_of(name, precision) for name in names}
        items = frozenset(Item((weights, name), RAM, size) for name, size in sizes.items())
        label = replace(self.label, kind="copy", loras=())
        return Allocation(
            label, items, lambda: [weights.compact(n, precision, CPU, pinned) for n in names]
        )

    @property
    def size(self) -> int:
        return self.part.fixed_size or sum(block.size for block in self.placement.places)

    @cached_property
    def widening(self) -> int:
        """The bytes that its largest packed layer takes while it runs."""
        layers = packed_layers(self.part.value).values() if self.weights else ()
        whole = (each.shape.numel() for each in layers if not isinstance(each, nn.Embedding))
        return _BYTES_TO_WIDEN * max(whole, default=0)

    def with_weights(self, weights: Weights, loras: tuple[str, ...]) -> "PlacedModule":
        return replace(self, label=replace(self.label, loras=loras), weights=weights)

    def engine_unavailable_reason(self, has_block_plans: bool = False) -> str:
        if not self.weights:
            return "its checkpoint is quantised"
        if has_block_plans and {*self.placement.places.values()} - {self.placement.device} == {
            DISK
        }:
            return ""
        return "" if self.size <= self.placement.room else self.placement.why_not_whole

    def _allocation(self, placement: Placement) -> Allocation[MaterializedModule]:
        if not self.weights:
            item = Item(self.part, placement.device, self.part.fixed_size)
            return Allocation(
                self.label, frozenset([item]), partial(MaterializedModule, self.part.value)
            )
        load = partial(materialize, self.weights, self.precision, placement, self.non_blocking)
        return Allocation(
            self.label, frozenset(items_of(self.weights, self.precision, placement)), load
        )


class PlacedModules:
    def __init__(
        self,
        model: str,
        parts: Mapping[Part, Role],
        offloading: OffloadSettings,
        limits: MemoryLimits,
    ) -> None:
        """The first of `parts` get room first."""
        self._model = model
        self._offloading = offloading
        self._limits = limits
        self.own = self._place(parts, offloading)
        self._all = {(part, placed.precision): placed for part, placed in self.own.items()}
        self.is_tight = sum(each.size for each in self.own.values()) > limits.high

    def of(self, part: Part, role: Role) -> PlacedModule:
        """An add-on, or a part at another precision, is placed by itself when first asked for."""
        if (key := (part, role.precision)) not in self._all:
            unmapped = (
                {"device_map": None, "offload": "balanced"} if self._offloading.device_map else {}
            )
            placed = self._place({part: role}, self._offloading.model_copy(update=unmapped))
            self._all.setdefault(key, placed[part])
        return self._all[key]

    def leave(self, staying: Collection[Part]) -> list[Allocation[Any]]:
        """Forgets every other part, and gives the allocations that they may be in memory as."""
        gone = [self._all.pop(key) for key in list(self._all) if key[0] not in staying]
        return [each for one in gone for each in (one.eager, one.low_memory, one.in_ram) if each]

    def warnings(self) -> Iterator[str]:
        placed_modules = self.own.values()
        offloading = self._offloading
        limits = self._limits
        sizes = [
            (each.placement.lifetime, each.placement.footprint[limits.device])
            for each in placed_modules
        ]
        kept = sum(size for lifetime, size in sizes if lifetime == "kept")
        needed = kept + max((size for lifetime, size in sizes if lifetime != "kept"), default=0)
        if needed > limits.budget:
            yield (
                f"with offload {offloading.offload} its weights take {size_text(needed)}, which "
                f"will not fit in the budget of {size_text(limits.budget)}: use offload balanced"
            )
        for each in placed_modules:
            if not each.weights and (offloading.offload != "none" or offloading.device_map):
                yield f"its {each.label.part} is ONNX or quantised, so it is never offloaded"
        classes = {type(m).__name__ for each in placed_modules for m in each.part.value.modules()}
        for name in sorted({*offloading.no_split_classes, *offloading.preload_classes} - classes):
            yield f"it has no module of the class {name!r}: check the spelling"

    def _place(
        self, parts: Mapping[Part, Role], offloading: OffloadSettings
    ) -> dict[Part, PlacedModule]:
        limits = self._limits
        placed_modules = {}
        movable = {part: part.weights for part in parts if part.weights}
        least = {
            part: policy.low_memory(_piece(parts[part], each, _in_layers(offloading)), limits)
            for part, each in movable.items()
        }
        pieces = [_piece(parts[p], w, self._cuts(parts[p], offloading)) for p, w in movable.items()]
        placed = dict(
            zip(movable, policy.place(pieces, offloading, limits) if pieces else (), strict=True)
        )
        fixed = Placement(limits.device, {}, "kept")
        pinned = offloading.non_blocking and limits.device != RAM
        for part, ((name, *_), precision) in parts.items():
            label = Label(self._model, name, "weights")
            placed_modules[part] = PlacedModule(
                label=label,
                part=part,
                precision=precision,
                weights=part.weights,
                placement=placed.get(part, fixed),
                least=least.get(part, fixed),
                budget=limits.budget,
                non_blocking=pinned,
            )
        return placed_modules

    def _cuts(self, role: Role, offloading: OffloadSettings) -> Cuts:
        most = min(offloading.group_size, self._limits.high // _BLOCKS_UNDER_THE_WATERMARK)
        by_layer = offloading.offload == "sequential"
        named = offloading.device_map if isinstance(offloading.device_map, dict) else ()
        paths = (each.partition(".") for each in named)
        apart = [path for part, _, path in paths if part == role.names[0]]
        return replace(_in_layers(offloading), most_bytes=0 if by_layer else most, apart=apart)


def _piece(role: Role, weights: Weights, cuts: Cuts) -> Piece:
    return Piece(role.names, blocks_of(weights, role.precision, cuts))


def _in_layers(offloading: OffloadSettings) -> Cuts:
    return Cuts(
        0, offloading.no_split_classes, offloading.preload_classes, offloading.offload_buffers
    )


def items_of(weights: Weights, precision: Precision, placement: Placement) -> Iterator[Item]:
    for block, place in placement.places.items():
        device = placement.device if place == DISK else place
        for name, size in {**block.staying, **({} if place == DISK else block.movable)}.items():
            yield Item(weights.identity(name, precision), device, size)
