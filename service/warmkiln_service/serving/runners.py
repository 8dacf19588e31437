"""What runs each of a request's calls: an engine or eager PyTorch, with its LoRAs merged in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from warmkiln_service.backends.base import BakedInError, Runner
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.records import Outcome, Plan, Use
from warmkiln_service.engines.verification import eager_runner
from warmkiln_service.models.lora.merging import Patch, merge
from warmkiln_service.models.weights import ChangedWeights, Weights
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.run import NamedRunner, Run

Rebind = Callable[[Need, Plan, Weights], Runner]


@dataclass(frozen=True)
class _Merged:
    weights: ChangedWeights
    engines: WeakKeyDictionary[Plan, Runner] = field(default_factory=WeakKeyDictionary)


class Runners:
    def __init__(self, rebind: Rebind, max_bytes: int) -> None:
        self._rebind = rebind
        # Only the executor touches it. A set that is over the limit by itself is kept alone.
        self._merged: LRUCache[str, _Merged] = LRUCache(
            max_bytes, lambda merged: min(merged.weights.size, max_bytes)
        )

    def for_run(
        self, run: Run, needs: Sequence[Need], uses: Mapping[str, Use]
    ) -> tuple[dict[Call, NamedRunner], list[Use]]:
        """Call it once the request has a thread, so that waiting ones hold no merged weights."""
        runners, told = {}, dict(uses)
        plain, held = dict(told), dict[str, _Merged]()
        for need in needs:
            use = plain.get(need.digest) or Use(need, Outcome.EAGER, eager_runner(need))
            name = use.need.digest if use.plan else f"eager {need.digest}"
            if patches := run.job.patches.get(need.call.part):
                name += _name_of(patches)
                use = run.submit("bind", partial(self._patched, need, use, patches, held))
                told |= {need.digest: use} if need.digest in told else {}
            runners[need.call] = NamedRunner(name, use.run)
        return runners, list(told.values())

    def _patched(
        self, need: Need, use: Use, patches: Sequence[Patch], held: dict[str, _Merged]
    ) -> Use:
        key = need.call.part.hash + _name_of(patches)
        merged = held.get(key) or self._merged.get(key) or self._merge(need, patches)
        held[key] = self._merged[key] = merged
        use = replace(use, loras=tuple(patch.name for patch in patches))
        if use.plan is None:
            return replace(use, run=eager_runner(need, merged.weights.module))
        plan = use.plan
        if plan not in merged.engines:
            try:
                merged.engines[plan] = self._rebind(use.need, plan, merged.weights)
            except BakedInError as error:
                run, reason = (
                    eager_runner(need, merged.weights.module),
                    f"it has a LoRA, and {error}",
                )
                return Use(need, Outcome.EAGER, run, reason=reason, loras=use.loras)
            use = replace(use, outcome=Outcome.REBOUND) if use.outcome is Outcome.LOADED else use
        return replace(use, run=merged.engines[plan])

    def _merge(self, need: Need, patches: Sequence[Patch]) -> _Merged:
        """Room is made first: most of a merge's time goes on touching memory that is new."""
        base = need.call.part.weights
        touched = {name for patch in patches for name in patch.changes}
        size = sum(base.stored(name).nbytes for name in touched)
        while self._merged and self._merged.currsize + size > self._merged.maxsize:
            self._merged.popitem()
        return _Merged(merge(base, patches))


def _name_of(patches: Sequence[Patch]) -> str:
    return "".join(sorted(f" {patch.digest}*{patch.scale!r}" for patch in patches))
