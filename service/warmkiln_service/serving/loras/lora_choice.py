"""Whether a request's LoRAs are merged into a transformer, or passed to its plans as factors.

Factors cost a few percent of each step, and a merged copy costs a model's worth of memory. So a set
is merged only if it keeps coming and there is room, or while the plan for factors is not there.
"""

from collections.abc import Mapping, Sequence

from cachetools import LRUCache

from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.manager import EngineManager, MissPolicy
from warmkiln_service.models.add_ons.lora.factors import split
from warmkiln_service.models.add_ons.lora.merging import Patch, unmergeable
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.serving.loras.merged_sets import MergedSets, name_of

_COUNTED_SETS = 4096


class LoraChoice:
    def __init__(self, engines: EngineManager, merged: MergedSets, merge_after: int) -> None:
        self._engines, self._merged, self._merge_after = engines, merged, merge_after
        self._requests: LRUCache[str, int] = LRUCache(_COUNTED_SETS)

    async def specs_for(
        self, specs: Sequence[EngineSpec], patches: Mapping[Part, Sequence[Patch]], how: MissPolicy
    ) -> list[EngineSpec]:
        """A part has one method in all of a request's passes, as they share one set of weights."""
        factored: dict[Call, EngineSpec] = {}
        for part, own in patches.items():
            passes = [each for each in specs if each.call.part is part]
            variants = [each.factored for each in passes if each.factored]
            can_choose = own and passes and len(variants) == len(passes)
            if can_choose and await self._prefers_factors(variants, own, how):
                factored |= {each.call: each for each in variants}
        return [factored.get(each.call, each) for each in specs]

    async def _prefers_factors(
        self, passes: Sequence[EngineSpec], patches: Sequence[Patch], policy: MissPolicy
    ) -> bool:
        """`passes` are the specs that take them."""
        spec = passes[0]
        if not (weights := spec.placed.weights):
            return False
        parts = split(patches, spec.module)
        if not parts.low_rank or not spec.takes_changes_at(unmergeable(weights, parts.rest)):
            return False
        if not spec.takes_changes_at(unmergeable(weights, patches)):
            return True
        key = spec.call.part.hash + name_of(patches)
        self._requests[key] = count = self._requests.get(key, 0) + 1
        has_room = self._merged.has_room_for(spec.placed, patches)
        if has_room and count > self._merge_after:
            return False
        builds = not has_room and policy in (MissPolicy.EAGER, MissPolicy.WAIT)
        for each in passes:
            if not await self._engines.offers(each, builds):
                return False
        return True
