"""Weights with LoRAs merged in, kept for the next request that names the same ones."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.backends.base import Runner
from warmkiln_service.engines.entries import Plan
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.residency import Allocation, Residency
from warmkiln_service.models.lora.merging import Patch, merge
from warmkiln_service.models.parts import Part
from warmkiln_service.models.weights import ChangedWeights


@dataclass(frozen=True, eq=False)
class MergedSet:
    """One part with one request's LoRAs."""

    weights: ChangedWeights
    size: int
    # By the one with no LoRA.
    placed_modules: dict[PlacedModule, PlacedModule] = field(default_factory=dict)
    used_plans: WeakSet[Plan] = field(default_factory=WeakSet)
    engines: WeakKeyDictionary[Plan, Allocation[Runner]] = field(default_factory=WeakKeyDictionary)

    @property
    def is_loaded(self) -> bool:
        in_eager = any(placed.eager.is_loaded for placed in self.placed_modules.values())
        return in_eager or any(each.is_loaded for each in self.engines.values())


class MergedSets:
    def __init__(self, residency: Residency, max_bytes: int | None) -> None:
        """With no `max_bytes`, they get half of what all else leaves of the budget."""
        self.lock = threading.Lock()  # also for what a set holds
        self._residency, self._max_bytes = residency, max_bytes
        self._kept: OrderedDict[str, MergedSet] = OrderedDict()  # the least recently used first

    def for_request(
        self, wanted: Iterable[tuple[PlacedModule, Sequence[Patch]]]
    ) -> dict[Part, MergedSet]:
        """A request's own sets are all kept, even if they are over the limit together."""
        with self.lock:
            count = len(self._kept)
            own = {placed.part: self._get(placed, patches) for placed, patches in wanted}
            if len(self._kept) > count:
                self._trim(own.values())
        return own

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
                if any(placed.part not in parts for placed in merged.placed_modules):
                    del self._kept[key]

    def _get(self, placed: PlacedModule, patches: Sequence[Patch]) -> MergedSet:
        if not placed.weights:
            raise FailedPreconditionError(
                f"the {placed.label.part} of {placed.label.model} is quantised: it takes no LoRA"
            )
        if (key := placed.part.hash + name_of(patches)) not in self._kept:
            weights = merge(placed.weights, patches)
            self._kept[key] = MergedSet(weights, weights.added_size(placed.precision))
        self._kept.move_to_end(key)
        return self._kept[key]

    def _trim(self, own: Collection[MergedSet]) -> None:
        room, sets = self._max_bytes, self._kept.values()
        if room is None:
            room = (self._residency.free_bytes() + sum(s.size for s in sets if s.is_loaded)) // 2
        excess = sum(each.size for each in sets) - room
        for key, each in list(self._kept.items()):
            if excess > 0 and each not in own:
                excess -= self._kept.pop(key).size


def name_of(patches: Sequence[Patch]) -> str:
    return "".join(sorted(f" {patch.digest}*{patch.scale!r}" for patch in patches))
