"""LoRAs, merged into weights or as factors, kept for the next request that names the same ones."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.engines.entries import Plan
from warmkiln_service.memory.bound_engine import BoundEngine
from warmkiln_service.memory.eviction import Item
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.residency import Allocation, Residency
from warmkiln_service.models.add_ons.lora.factors import Factors, split
from warmkiln_service.models.add_ons.lora.merging import Patch, merge
from warmkiln_service.models.parts import Part
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.models.weights import ChangedWeights

# Beside its weights, each set has a copy of the module's layers, which no budget counts.
MOST_SETS_OF_A_PART = 64


@dataclass(frozen=True, eq=False)
class MergedSet:
    """One part with one request's LoRAs."""

    part: Part
    weights: ChangedWeights  # each is merged only when it is needed
    size: int
    # For plans that take factors: those, and what must still be merged.
    factors: Allocation[Factors] | None = None
    rest: "MergedSet | None" = None
    # By the one with no LoRA.
    placed_modules: dict[PlacedModule, PlacedModule] = field(default_factory=dict)
    used_plans: WeakSet[Plan] = field(default_factory=WeakSet)
    engines: WeakKeyDictionary[Plan, Allocation[BoundEngine]] = field(
        default_factory=WeakKeyDictionary
    )

    @property
    def is_loaded(self) -> bool:
        in_eager = any(placed.eager.is_loaded for placed in self.placed_modules.values())
        held = (*self.engines.values(), self.factors, self.rest)
        return in_eager or any(each and each.is_loaded for each in held)


class MergedSets:
    def __init__(self, residency: Residency, max_bytes: int | None) -> None:
        """With no `max_bytes`, they get half of what all else leaves of the budget."""
        self.lock = threading.Lock()  # also for what a set holds
        self._residency = residency
        self._max_bytes = max_bytes
        self._kept: OrderedDict[Hashable, MergedSet] = (
            OrderedDict()
        )  # the least recently used first

    def for_request(
        self, wanted: Iterable[tuple[PlacedModule, Sequence[Patch], bool]]
    ) -> dict[Part, MergedSet]:
        """Each says if it is for factors. All are kept, even if together they pass the limit."""
        with self.lock:
            count = len(self._kept)
            own = {each[0].part: self._get(*each) for each in wanted}
            if len(self._kept) > count:
                self._trim(own.values())
        return own

    def has_room_for(self, placed: PlacedModule, patches: Sequence[Patch]) -> bool:
        """Whether their merged copy fits beside the other sets."""
        assert placed.weights
        with self.lock:
            is_kept = _key(placed, patches, False) in self._kept
            size = 0 if is_kept else merge(placed.weights, patches).added_size(placed.precision)
            return self._excess() + size <= 0

    def placed(self, merged: MergedSet, own: PlacedModule, loras: tuple[str, ...]) -> PlacedModule:
        with self.lock:
            if own not in merged.placed_modules:
                merged.placed_modules[own] = own.with_weights(merged.weights, loras)
            return merged.placed_modules[own]

    def is_first_use(self, merged: MergedSet, plan: Plan | None) -> bool:
        """Whether this request is the one that binds the plan to these weights."""
        with self.lock:
            if plan is None or plan in merged.used_plans:
                return False
            merged.used_plans.add(plan)
            return not merged.engines[plan].is_loaded  # a batch may have bound it

    def keep_only(self, parts: Collection[Part]) -> None:
        """Forget what was merged into any other."""
        with self.lock:
            for key, merged in list(self._kept.items()):
                if merged.part not in parts:
                    del self._kept[key]

    def _get(self, placed: PlacedModule, patches: Sequence[Patch], for_factors: bool) -> MergedSet:
        if not placed.weights:
            part = placed.label.part
            model = placed.label.model
            fix = ", so set text_encoder_scale to 0" if part.startswith("text_encoder") else ""
            raise FailedPreconditionError(
                f"the {part} of {model} is quantised: it takes no LoRA{fix}"
            )
        if (key := _key(placed, patches, for_factors)) not in self._kept:
            self._kept[key] = (_factored if for_factors else _merged)(placed, patches)
        self._kept.move_to_end(key)
        return self._kept[key]

    def _excess(self) -> int:
        room = self._max_bytes
        sets = self._kept.values()
        if room is None:
            room = (self._residency.free_bytes() + sum(s.size for s in sets if s.is_loaded)) // 2
        return sum(each.size for each in sets) - room

    def _trim(self, own: Collection[MergedSet]) -> None:
        for part in {each.part.hash for each in own}:
            alike = [key for key, each in self._kept.items() if each.part.hash == part]
            for key in alike[:-MOST_SETS_OF_A_PART]:
                del self._kept[key]
        excess = self._excess()
        for key, each in list(self._kept.items()):
            if excess > 0 and each not in own:
                excess -= self._kept.pop(key).size


def _key(placed: PlacedModule, patches: Sequence[Patch], for_factors: bool) -> Hashable:
    """Two models may hold one checkpoint, packed and not."""
    packings = tuple(placed.weights.packings.items()) if placed.weights else ()
    return placed.part.hash, packings, name_of(patches), for_factors and placed.precision


def _merged(placed: PlacedModule, patches: Sequence[Patch]) -> MergedSet:
    assert placed.weights
    weights = merge(placed.weights, patches)
    return MergedSet(placed.part, weights, weights.added_size(placed.precision))


def _factored(placed: PlacedModule, patches: Sequence[Patch]) -> MergedSet:
    assert placed.weights
    parts = split(patches, placed.part.value)
    device = placed.weights.device
    label = replace(placed.label, kind="factors", loras=tuple(each.name for each in patches))
    items = frozenset([Item(object(), str(device), parts.size)])
    factors = Allocation(label, items, partial(parts.factors, DTYPES[placed.precision], device))
    rest = _merged(placed, parts.rest) if parts.rest else None
    size = parts.size + (rest.size if rest else 0)
    return replace(_merged(placed, patches), size=size, factors=factors, rest=rest)


def name_of(patches: Sequence[Patch]) -> str:
    return "".join(sorted(f" {patch.digest}*{patch.scale!r}" for patch in patches))
