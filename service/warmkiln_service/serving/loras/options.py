"""The ways in which a request's LoRAs could run, for the chooser to pick from."""

from collections.abc import Mapping, Sequence

from cachetools import LRUCache

from warmkiln_service.engines.choosing.records import Loras
from warmkiln_service.engines.planning.requirements import Requirement
from warmkiln_service.models.add_ons.lora.factors import split
from warmkiln_service.models.add_ons.lora.merging import Patch, unmergeable
from warmkiln_service.models.parts import Part
from warmkiln_service.serving.loras.merged_sets import MergedSets, name_of

_COUNTED_SETS = 4096


class LoraOptions:
    def __init__(self, merged: MergedSets) -> None:
        self._merged = merged
        self._requests: LRUCache[str, int] = LRUCache(_COUNTED_SETS)

    def for_request(
        self, requirements: Sequence[Requirement], patches: Mapping[Part, Sequence[Patch]]
    ) -> dict[Part, Loras]:
        """For the parts that have plans for factors. It counts the request."""
        by_part = {each.call.part: each for each in requirements if each.has_factors}
        return {
            part: self._options(each, patches[part])
            for part, each in by_part.items()
            if patches.get(part)
        }

    def _options(self, requirement: Requirement, patches: Sequence[Patch]) -> Loras:
        specs = [each for each in requirement.specs if each.takes_factors]
        spec = specs[0]
        if not (weights := spec.placed.weights):
            return Loras(can_be_factors=False)
        parts = split(patches, spec.module)
        if not parts.low_rank or not spec.takes_changes_at(unmergeable(weights, parts.rest)):
            return Loras(can_be_factors=False)
        if not spec.takes_changes_at(unmergeable(weights, patches)):
            return Loras(can_merge=False)
        key = spec.call.part.hash + name_of(patches)
        earlier = self._requests.get(key, 0)
        self._requests[key] = earlier + 1
        fitting = (each for each in specs if self._merged.has_room_for(each.placed, patches))
        return Loras(room_at=frozenset(e.recipe.precision for e in fitting), requests=earlier)
