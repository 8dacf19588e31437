"""What ran a pipeline's last call, and the warnings that its script has had."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from warmkiln.acceleration import AccelerationWarning
from warmkiln.v1 import engine_pb2
from warmkiln_service.acceleration.adapters import Adapters
from warmkiln_service.acceleration.refusals import EagerError
from warmkiln_service.acceleration.specs import CallSpec
from warmkiln_service.acceleration.targets import TargetModule
from warmkiln_service.backends import EAGER
from warmkiln_service.engines.entries import EngineOutcome, EngineUse

_BY_EFFORT = EngineOutcome.LOADED, EngineOutcome.FETCHED, EngineOutcome.REBOUND, EngineOutcome.BUILT


@dataclass
class _Calls:
    """Of one component."""

    uses: dict[str, EngineUse[CallSpec]] = field(default_factory=dict)  # the first of each engine
    loras: dict[str, None] = field(default_factory=dict)
    eager_reason: str = ""


class Reports:
    def __init__(self, is_a_bare_model: bool, unplanned: Callable[[], list[TargetModule]]) -> None:
        self._unplanned = unplanned
        self._is_a_bare_model = is_a_bare_model
        self._calls: dict[tuple[str, str], _Calls] = {}
        self._called: set[int] = set()
        self._warned: set[Hashable] = set()

    def begin_call(self) -> None:
        self._calls = {}
        self._called = set()
        for target in self._unplanned():
            self._warn_of(target, EagerError("it was replaced: call accelerate again"))

    def ran_on(self, target: TargetModule, use: EngineUse[CallSpec], adapters: Adapters) -> None:
        calls = self._calls_of(target)
        calls.uses.setdefault(use.spec.digest, use)
        calls.loras |= dict.fromkeys(each.name for own in adapters.values() for each in own)

    def ran_eager(self, target: TargetModule, refusal: EagerError) -> None:
        calls = self._calls_of(target)
        calls.eager_reason = calls.eager_reason or str(refusal)
        if not refusal.is_quiet:
            self._warn_of(target, refusal)

    def warn(self, text: str, cause: str = "") -> None:
        """Once for each cause."""
        if (cause or text) not in self._warned:
            self._warned.add(cause or text)
            warnings.warn(f"warmkiln: {text}", AccelerationWarning, stacklevel=1)

    def engines(self) -> list[engine_pb2.EngineUse]:
        return [_message(*names, calls) for names, calls in list(self._calls.items())]

    def _warn_of(self, target: TargetModule, refusal: EagerError) -> None:
        place = ".".join(filter(None, [target.model, target.path]))
        self.warn(f"{place} runs in eager PyTorch, because {refusal}", refusal.cause)

    def _calls_of(self, target: TargetModule) -> _Calls:
        # Nothing marks the start of a bare model's call, but each of its targets runs once in one.
        if self._is_a_bare_model and id(target) in self._called:
            self.begin_call()
        self._called.add(id(target))
        return self._calls.setdefault((target.model, target.component), _Calls())


def _message(model: str, component: str, calls: _Calls) -> engine_pb2.EngineUse:
    """One for a component, as in a response. Its key is that of the first of its engines."""
    message = engine_pb2.EngineUse(model=model, component=component, loras=calls.loras)
    uses = list(calls.uses.values())
    if uses:
        spec = uses[0].spec
        outcome = max((each.outcome for each in uses), key=_BY_EFFORT.index)
        message.key = spec.digest
        message.key_fields.update(spec.key)
        message.backend = spec.backend
        message.precision = spec.recipe.precision
        message.outcome = engine_pb2.EngineOutcome.Value(f"ENGINE_OUTCOME_{outcome.name}")
        message.rewrites.update(_rewrites(uses))
    if calls.loras:
        has_factors = any(each.spec.takes_factors for each in uses)
        message.lora_method = "factors" if has_factors else "merged"
    if calls.eager_reason:
        message.backend = EAGER
        message.outcome = engine_pb2.ENGINE_OUTCOME_EAGER
        message.reason = calls.eager_reason
    return message


def _rewrites(uses: Iterable[EngineUse[CallSpec]]) -> Counter[str]:
    """A server's plans each have the counts of their whole bundle."""
    counts = {(each.spec.servers_kind and "served") or each.spec.digest: each for each in uses}
    return sum((Counter(each.rewrites) for each in counts.values()), Counter[str]())
