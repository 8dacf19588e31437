"""What runs each of a request's calls: an engine or eager PyTorch, with its LoRAs merged in."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from warmkiln.errors import FailedPreconditionError
from warmkiln.manifests import key_digest
from warmkiln_service.backends.base import BakedInError, Runner, Tensors
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.records import Outcome, Plan, Use
from warmkiln_service.engines.verification import eager_runner
from warmkiln_service.memory.berths import Berth
from warmkiln_service.memory.guest import Guest
from warmkiln_service.memory.residency import Hold, NoRoomError, Residency, Tenant
from warmkiln_service.models.lora.merging import Patch, merge
from warmkiln_service.models.parts import Part
from warmkiln_service.models.weights import ChangedWeights
from warmkiln_service.pipeline.batches import NamedRunner, Wider
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.run import Run
from warmkiln_service.pipeline.working_memory import in_tiles, tile_for, working_bytes

WiderUses = Mapping[str, Mapping[int, Use]]  # by a need's digest, and then by batch size
Rebind = Callable[[Need, Plan, Berth], Tenant[Runner]]


@dataclass(frozen=True)
class _Merged:
    weights: ChangedWeights
    berths: dict[Berth, Berth] = field(default_factory=dict)  # by the one with no LoRA
    engines: WeakKeyDictionary[Plan, Tenant[Runner]] = field(default_factory=WeakKeyDictionary)


class _Caller:
    """Makes one of a request's calls, and keeps `use` true to what ran."""

    def __init__(self, guest: Guest, need: Need, use: Use, berth: Berth) -> None:
        self.use, self.berth, self.working = use, berth, need.working_bytes
        self._guest, self._need, self._tile = guest, need, tile_for(need.call)
        self._subject = f"the {need.call.component.name} of {need.model.name}"
        self._how = "layer by layer" + (" and in tiles, which may show seams" if self._tile else "")

    @property
    def tenant(self) -> Tenant[Any]:
        return self.use.engine or self.berth.eager

    def __call__(self, inputs: Tensors) -> Tensors:
        attempt = partial(self._attempt, inputs)
        return self._guest.retrying(self._need.digest, self._subject, self._how, attempt)

    def _attempt(self, inputs: Tensors, sparing: bool) -> Tensors:
        if sparing and self.berth.weights:
            self._go_eager(f"it ran out of memory, so it ran {self._how}")
        if self.use.engine:
            try:
                with self._guest.using(self.berth, self.use.engine, self.working) as engine:
                    return engine(inputs)
            except BakedInError as error:
                self._go_eager(f"it has a LoRA, and {error}")
        need, tile = self._need, self._tile if sparing else 0
        working = working_bytes(need.call, need.bytes_a_value, tile) if tile else self.working
        with self._guest.eager(self.berth, working, sparing) as module:
            return eager_runner(need, in_tiles(module, tile) if tile else module)(inputs)

    def _go_eager(self, reason: str) -> None:
        self.use = Use(self._need, Outcome.EAGER, reason=reason, loras=self.use.loras)


class Runners:
    def __init__(self, residency: Residency, rebind: Rebind, max_bytes: int) -> None:
        self.residency = residency
        self._rebind = rebind
        self._lock = threading.Lock()
        # A set that is over the limit by itself is kept alone.
        self._merged: LRUCache[str, _Merged] = LRUCache(
            max_bytes, lambda merged: min(merged.weights.size, max_bytes)
        )

    def for_run(
        self, run: Run, needs: Sequence[Need], uses: Mapping[str, Use], wider: WiderUses
    ) -> tuple[dict[Call, NamedRunner], Callable[[], list[Use]]]:
        """The second says what ran. Call it on the request's thread: it may wait for memory."""
        runners, callers, held = {}, dict[Call, _Caller](), dict[str, _Merged]()
        for need in needs:
            use, berth = uses.get(need.digest) or Use(need, Outcome.EAGER), need.berth
            name = use.need.digest if use.plan else f"eager {need.digest}"
            if patches := run.job.patches.get(need.call.part):
                name += _name_of(patches)
                with self._lock:
                    use, berth = self._patched(need, use, patches, held)
            callers[need.call] = _Caller(run.guest, need, use, berth)
            engines = {
                size: Wider(each.need.digest, partial(self._run_wider, run, need, each, size, held))
                for size, each in wider.get(need.digest, {}).items()
            }
            kin = _kin_of(need, patches or ())
            runners[need.call] = NamedRunner(name, callers[need.call], kin, engines)
        tenants = {each.tenant: each.berth for each in callers.values()}
        tenants |= {each.eager: each for each in run.job.model.uncompiled_berths}
        working = max(each.working + each.berth.placement.window for each in callers.values())
        run.guest.arrive(tenants, working, run.stop_if_cancelled)

        def told() -> list[Use]:
            # Two models can share a need, and only the first has the LoRAs.
            ran = {need.digest: callers[need.call].use for need in reversed(needs)}
            digests = {need.call: need.digest for need in needs}
            for (call, key, size), count in run.seat.shared.items():
                use = ran[digests[call]]
                ran[digests[call]] = replace(use, shared=(*use.shared, (key, size, count)))
            return [ran[digest] for digest in uses]

        return runners, told

    def load_eager_parts(self, engines: Sequence[Need]) -> None:
        """Those of the same models that are never offloaded, so that no request has to."""
        compiled = {need.berth for need in engines if need.has_engine}
        for model in dict.fromkeys(need.model for need in engines):
            for berth in model.berths.own.values():
                if berth not in compiled and berth.placement.stay == "kept":
                    hold = Hold({berth.eager: "kept"}, "call")
                    with suppress(NoRoomError), self.residency.holding(hold):  # a request will warn
                        berth.eager.value()

    def keep_only(self, parts: Collection[Part]) -> None:
        """Forget what was merged into any other."""
        with self._lock:
            for key, merged in list(self._merged.items()):
                if any(berth.part not in parts for berth in merged.berths):
                    del self._merged[key]

    def _run_wider(
        self, run: Run, need: Need, use: Use, size: int, held: dict[str, _Merged], inputs: Tensors
    ) -> Tensors:
        berth, working = need.berth, need.working_bytes * size // need.call.shape.batch_size
        if patches := run.job.patches.get(need.call.part):
            with self._lock:
                use, berth = self._patched(need, use, patches, held)
        assert use.engine, "only loaded engines are offered"
        with run.guest.using(berth, use.engine, working) as engine:
            return engine(inputs)

    def _patched(
        self, need: Need, use: Use, patches: Sequence[Patch], held: dict[str, _Merged]
    ) -> tuple[Use, Berth]:
        if not (base := need.call.part.weights):
            raise FailedPreconditionError(
                f"the {need.berth.label.part} of {need.model.name} is quantised: it takes no LoRA"
            )
        key = need.call.part.hash + _name_of(patches)
        merged = held.get(key) or self._merged.get(key) or _Merged(merge(base, patches))
        held[key] = self._merged[key] = merged
        use = replace(use, loras=tuple(patch.name for patch in patches))
        if need.berth not in merged.berths:
            merged.berths[need.berth] = need.berth.with_weights(merged.weights, use.loras)
        berth, plan = merged.berths[need.berth], use.plan
        if plan is None:
            return use, berth
        if plan not in merged.engines:
            merged.engines[plan] = self._rebind(use.need, plan, berth)
            use = replace(use, outcome=Outcome.REBOUND) if use.outcome is Outcome.LOADED else use
        return replace(use, engine=merged.engines[plan]), berth


def _kin_of(need: Need, patches: Sequence[Patch]) -> str | None:
    if need.call.component.name != "denoiser":
        return None
    return key_digest({**need.key, "batch": "", "loras": _name_of(patches)})


def _name_of(patches: Sequence[Patch]) -> str:
    return "".join(sorted(f" {patch.digest}*{patch.scale!r}" for patch in patches))
