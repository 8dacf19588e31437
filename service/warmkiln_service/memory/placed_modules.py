"""Each module of a model with its placement, and the tenants that it can be in memory as."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from warmkiln.cli.output import size_text
from warmkiln_service.config.memory import DISK, Placing
from warmkiln_service.memory import policy
from warmkiln_service.memory.blocks import Cuts, blocks_of
from warmkiln_service.memory.eviction import Item
from warmkiln_service.memory.limits import RAM, Limits
from warmkiln_service.memory.materialized import Twin, twin_of
from warmkiln_service.memory.placement import Placement
from warmkiln_service.memory.policy import Piece
from warmkiln_service.memory.residency import Label, Tenant
from warmkiln_service.models.parts import Part
from warmkiln_service.models.weights import CPU, Weights
from warmkiln_service.recipe import Precision

_BLOCKS_UNDER_THE_WATERMARK = 4


class Role(NamedTuple):
    """What a module is to a model."""

    names: tuple[str, ...]  # its own, and then its components'
    precision: Precision


@dataclass(frozen=True, eq=False)
class Berth:
    label: Label
    part: Part
    precision: Precision
    weights: Weights | None  # None for a module that its library loaded, which cannot move
    placement: Placement
    least: Placement  # for a check, and after running out of memory
    non_blocking: bool = False

    @cached_property
    def eager(self) -> Tenant[Twin]:
        return self._tenant(self.placement)

    @cached_property
    def sparing(self) -> Tenant[Twin]:
        return self._tenant(self.least) if self.weights else self.eager

    @cached_property
    def in_ram(self) -> Tenant[list[Tensor]] | None:
        """The copy that a GPU loads from."""
        weights, precision, pinned = self.part.weights, self.precision, self.non_blocking
        names = [name for block in self.placement.in_ram for name in block.movable]
        if not (weights and names):
            return None
        sizes = {name: weights.compact_size_of(name, precision) for name in names}
        claims = frozenset(Item((weights, name), RAM, size) for name, size in sizes.items())
        label = replace(self.label, kind="copy", loras=())
        return Tenant(
            label, claims, lambda: [weights.compact(n, precision, CPU, pinned) for n in names]
        )

    @property
    def size(self) -> int:
        return self.part.fixed_size or sum(block.size for block in self.placement.places)

    def with_weights(self, weights: Weights, loras: tuple[str, ...]) -> "Berth":
        return replace(self, label=replace(self.label, loras=loras), weights=weights)

    def obstacle_to_engines(self) -> str:
        if not self.weights:
            return "its checkpoint is quantised"
        if self.weights.narrow:
            return "its weights are stored narrow, and widened one layer at a time"
        return "" if self.size <= self.placement.room else self.placement.why_not_whole

    def _tenant(self, placement: Placement) -> Tenant[Twin]:
        if not self.weights:
            item = Item(self.part, placement.device, self.part.fixed_size)
            return Tenant(self.label, frozenset([item]), partial(Twin, self.part.value))
        load = partial(twin_of, self.weights, self.precision, placement, self.non_blocking)
        return Tenant(self.label, frozenset(_items(self.weights, self.precision, placement)), load)


class Berths:
    def __init__(
        self, model: str, parts: Mapping[Part, Role], wishes: Placing, limits: Limits
    ) -> None:
        """The first of `parts` have the first claim on room."""
        self._model, self._wishes, self._limits = model, wishes, limits
        self.own = self._place(parts, wishes)
        self._all = {(part, berth.precision): berth for part, berth in self.own.items()}
        self.is_tight = sum(each.size for each in self.own.values()) > limits.high

    def of(self, part: Part, role: Role) -> Berth:
        """An add-on, or a part at another precision, is placed by itself when first asked for."""
        if (key := (part, role.precision)) not in self._all:
            unmapped = (
                {"device_map": None, "offload": "balanced"} if self._wishes.device_map else {}
            )
            placed = self._place({part: role}, self._wishes.model_copy(update=unmapped))
            self._all.setdefault(key, placed[part])
        return self._all[key]

    def leave(self, staying: Collection[Part]) -> list[Tenant[Any]]:
        """Forgets every other part, and gives the tenants that they may be in memory as."""
        gone = [self._all.pop(key) for key in list(self._all) if key[0] not in staying]
        return [each for one in gone for each in (one.eager, one.sparing, one.in_ram) if each]

    def warnings(self) -> Iterator[str]:
        berths, wishes, limits = self.own.values(), self._wishes, self._limits
        sizes = [(each.placement.stay, each.placement.footprint[limits.device]) for each in berths]
        kept = sum(size for stay, size in sizes if stay == "kept")
        needed = kept + max((size for stay, size in sizes if stay != "kept"), default=0)
        if needed > limits.budget:
            yield (
                f"with offload {wishes.offload} its weights take {size_text(needed)}, which "
                f"will not fit in the budget of {size_text(limits.budget)}: use offload balanced"
            )
        for each in berths:
            if not each.weights and (wishes.offload != "none" or wishes.device_map):
                yield f"its {each.label.part} is ONNX or quantised, so it is never offloaded"
        classes = {type(m).__name__ for each in berths for m in each.part.value.modules()}
        for name in sorted({*wishes.no_split_classes, *wishes.preload_classes} - classes):
            yield f"it has no module of the class {name!r}: check the spelling"

    def _place(self, parts: Mapping[Part, Role], wishes: Placing) -> dict[Part, Berth]:
        limits, berths = self._limits, {}
        movable = {part: part.weights for part in parts if part.weights}
        least = {
            part: policy.sparing(_piece(parts[part], each, _in_layers(wishes)), limits)
            for part, each in movable.items()
        }
        pieces = [_piece(parts[p], w, self._cuts(parts[p], w, wishes)) for p, w in movable.items()]
        placed = dict(
            zip(movable, policy.place(pieces, wishes, limits) if pieces else (), strict=True)
        )
        fixed = Placement(limits.device, {}, "kept")
        pinned = wishes.non_blocking and limits.device != RAM
        for part, ((name, *_), precision) in parts.items():
            placements = placed.get(part, fixed), least.get(part, fixed)
            label = Label(self._model, name, "weights")
            berths[part] = Berth(label, part, precision, part.weights, *placements, pinned)
        return berths

    def _cuts(self, role: Role, weights: Weights, wishes: Placing) -> Cuts:
        most = min(wishes.group_size, self._limits.high // _BLOCKS_UNDER_THE_WATERMARK)
        by_layer = wishes.offload == "sequential" or (weights.narrow and wishes.offload != "group")
        named = wishes.device_map if isinstance(wishes.device_map, dict) else ()
        paths = (each.partition(".") for each in named)
        apart = [path for part, _, path in paths if part == role.names[0]]
        return replace(_in_layers(wishes), most_bytes=0 if by_layer else most, apart=apart)


def _piece(role: Role, weights: Weights, cuts: Cuts) -> Piece:
    return Piece(role.names, blocks_of(weights, role.precision, cuts))


def _in_layers(wishes: Placing) -> Cuts:
    return Cuts(0, wishes.no_split_classes, wishes.preload_classes, wishes.offload_buffers)


def _items(weights: Weights, precision: Precision, placement: Placement) -> Iterator[Item]:
    for block, place in placement.places.items():
        device = placement.device if place == DISK else place
        for name, size in {**block.staying, **({} if place == DISK else block.movable)}.items():
            yield Item(weights.identity(name, precision), device, size)
