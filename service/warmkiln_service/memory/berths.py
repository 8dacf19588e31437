"""Each module of a model with its placement, and the tenants that it can be in memory as."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from warmkiln.cli.output import size_text
from warmkiln_service.memory import policy
from warmkiln_service.memory.blocks import Cuts, blocks_of
from warmkiln_service.memory.eviction import Item
from warmkiln_service.memory.limits import RAM, Limits
from warmkiln_service.memory.placement import Placement
from warmkiln_service.memory.policy import Piece
from warmkiln_service.memory.residency import Label, Tenant
from warmkiln_service.memory.twin import Twin, twin_of
from warmkiln_service.memory_settings import DISK, Placing
from warmkiln_service.models.parts import Part
from warmkiln_service.models.weights import CPU, Weights

_BLOCKS_UNDER_THE_WATERMARK = 4


@dataclass(frozen=True, eq=False)
class Berth:
    label: Label
    part: Part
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
        weights, pinned = self.part.weights, self.non_blocking
        names = [name for block in self.placement.in_ram for name in block.movable]
        if not (weights and names):
            return None
        claims = frozenset(Item((weights, n), RAM, weights.sources[n].size) for n in names)
        label = replace(self.label, kind="copy", loras=())
        return Tenant(label, claims, lambda: [weights.as_stored(n, CPU, pinned) for n in names])

    @property
    def size(self) -> int:
        return self.part.fixed_size or sum(block.size for block in self.placement.places)

    def with_weights(self, weights: Weights, loras: tuple[str, ...]) -> "Berth":
        return replace(self, label=replace(self.label, loras=loras), weights=weights)

    def obstacle_to_engines(self, bytes_a_weight: int) -> str:
        if not self.weights:
            return "its checkpoint is quantised"
        if self.weights.narrow:
            return "its weights are stored narrow, and widened one layer at a time"
        fits = self.size * bytes_a_weight // 4 <= self.placement.room
        return "" if fits else self.placement.why_not_whole

    def _tenant(self, placement: Placement) -> Tenant[Twin]:
        if not self.weights:
            item = Item(self.part, placement.device, self.part.fixed_size)
            return Tenant(self.label, frozenset([item]), partial(Twin, self.part.value))
        load = partial(twin_of, self.weights, placement, self.non_blocking)
        return Tenant(self.label, frozenset(_items(self.weights, placement)), load)


class Berths:
    def __init__(
        self, model: str, parts: Mapping[Part, tuple[str, ...]], wishes: Placing, limits: Limits
    ) -> None:
        """`parts` has the names of each, as a Piece has. The first have the first claim on room."""
        self._model, self._wishes, self._limits = model, wishes, limits
        self.own = self._place(parts, wishes)
        self._all = dict(self.own)
        self.is_tight = sum(each.size for each in self.own.values()) > limits.high

    def of(self, part: Part, names: tuple[str, ...]) -> Berth:
        """A ControlNet or another VAE is placed by itself, when a request first names it."""
        if part not in self._all:
            unmapped = (
                {"device_map": None, "offload": "balanced"} if self._wishes.device_map else {}
            )
            placed = self._place({part: names}, self._wishes.model_copy(update=unmapped))
            self._all.setdefault(part, placed[part])
        return self._all[part]

    def leave(self, staying: Collection[Part]) -> list[Tenant[Any]]:
        """Forgets every other part, and gives the tenants that they may be in memory as."""
        gone = [self._all.pop(part) for part in list(self._all) if part not in staying]
        return [each for one in gone for each in (one.eager, one.sparing, one.in_ram) if each]

    def warnings(self) -> Iterator[str]:
        berths, wishes, limits = self.own.values(), self._wishes, self._limits
        sizes = [(each.placement.stay, each.placement.footprint[limits.device]) for each in berths]
        kept = sum(size for stay, size in sizes if stay == "kept")
        needed = kept + max((size for stay, size in sizes if stay != "kept"), default=0)
        if needed > limits.budget:
            yield (
                f"with offload {wishes.offload} its fp32 weights take {size_text(needed)}, which "
                f"will not fit in the budget of {size_text(limits.budget)}: use offload balanced"
            )
        for each in berths:
            if not each.weights and (wishes.offload != "none" or wishes.device_map):
                yield f"its {each.label.part} is ONNX or quantised, so it is never offloaded"
        classes = {type(m).__name__ for each in berths for m in each.part.value.modules()}
        for name in sorted({*wishes.no_split_classes, *wishes.preload_classes} - classes):
            yield f"it has no module of the class {name!r}: check the spelling"

    def _place(self, parts: Mapping[Part, tuple[str, ...]], wishes: Placing) -> dict[Part, Berth]:
        limits, berths = self._limits, {}
        movable = {part: part.weights for part in parts if part.weights}
        least = {
            part: policy.sparing(Piece(parts[part], blocks_of(each, _in_layers(wishes))), limits)
            for part, each in movable.items()
        }
        pieces = [self._piece(parts[part], each, wishes) for part, each in movable.items()]
        placed = dict(
            zip(movable, policy.place(pieces, wishes, limits) if pieces else (), strict=True)
        )
        fixed = Placement(limits.device, {}, "kept")
        for part, (name, *_) in parts.items():
            label, usual = Label(self._model, name, "weights"), placed.get(part, fixed)
            pinned = wishes.non_blocking and limits.device != RAM
            berths[part] = Berth(label, part, part.weights, usual, least.get(part, fixed), pinned)
        return berths

    def _piece(self, names: tuple[str, ...], weights: Weights, wishes: Placing) -> Piece:
        most = min(wishes.group_size, self._limits.high // _BLOCKS_UNDER_THE_WATERMARK)
        by_layer = wishes.offload == "sequential" or (weights.narrow and wishes.offload != "group")
        named = wishes.device_map if isinstance(wishes.device_map, dict) else ()
        apart = [path for part, _, path in (n.partition(".") for n in named) if part == names[0]]
        cuts = replace(_in_layers(wishes), most_bytes=0 if by_layer else most, apart=apart)
        return Piece(names, blocks_of(weights, cuts))


def _in_layers(wishes: Placing) -> Cuts:
    return Cuts(0, wishes.no_split_classes, wishes.preload_classes, wishes.offload_buffers)


def _items(weights: Weights, placement: Placement) -> Iterator[Item]:
    for block, place in placement.places.items():
        device = placement.device if place == DISK else place
        for name, size in {**block.staying, **({} if place == DISK else block.movable)}.items():
            yield Item((weights.owner(name), name), device, size)
