"""What runs each of a request's calls: an engine or eager PyTorch, with its LoRAs merged in."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from warmkiln.manifests import key_digest
from warmkiln_service.backends.base import BakedInError, Runner, Tensors
from warmkiln_service.engines.entries import Outcome, Plan, Use
from warmkiln_service.engines.keys import Need
from warmkiln_service.memory.placed_modules import Berth
from warmkiln_service.memory.request_memory import Guest
from warmkiln_service.memory.residency import Hold, NoRoomError, Residency, Tenant
from warmkiln_service.models.lora.merging import Patch
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.working_memory import in_tiles, tile_for, working_bytes
from warmkiln_service.scheduling.batching import NamedRunner, Wider
from warmkiln_service.serving.merged_sets import MergedSet, MergedSets, name_of
from warmkiln_service.serving.run import Run

WiderUses = Mapping[str, Mapping[int, Use]]  # by a need's digest, and then by batch size
Rebind = Callable[[Need, Plan, Berth], Tenant[Runner]]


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
            used = in_tiles(module, tile) if tile else module
            return need.call.component.run_eager(used, self.berth.precision, inputs)

    def _go_eager(self, reason: str) -> None:
        self.use = Use(self._need, Outcome.EAGER, reason=reason, loras=self.use.loras)


class Runners:
    def __init__(self, residency: Residency, rebind: Rebind, max_bytes: int | None) -> None:
        self.residency = residency
        self.merged = MergedSets(residency, max_bytes)
        self._rebind = rebind

    def for_run(
        self, run: Run, needs: Sequence[Need], uses: Mapping[str, Use], wider: WiderUses
    ) -> tuple[dict[Call, NamedRunner], Callable[[], list[Use]]]:
        """The second says what ran. Call it on the request's thread: it may wait for memory."""
        runners, callers = {}, dict[Call, _Caller]()
        patches = {need.call: run.job.patches.get(need.call.part, ()) for need in needs}
        sets = self.merged.for_request((n.berth, patches[n.call]) for n in needs if patches[n.call])
        for need in needs:
            use, merged = (
                uses.get(need.digest) or Use(need, Outcome.EAGER),
                sets.get(need.call.part),
            )
            name = use.need.digest if use.plan else f"eager {need.digest}"
            name += name_of(patches[need.call])
            callers[need.call] = _Caller(run.guest, need, *self._patched(run, need, use, merged))
            engines = {
                size: Wider(
                    each.need.digest, partial(self._run_wider, run, need, each, size, merged)
                )
                for size, each in wider.get(need.digest, {}).items()
            }
            kin = _kin_of(need, patches[need.call])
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
        compiled = {need.call.part for need in engines if need.has_engine}
        for model in dict.fromkeys(need.model for need in engines):
            for berth in model.berths.own.values():
                if berth.part not in compiled and berth.placement.stay == "kept":
                    hold = Hold({berth.eager: "kept"}, "call")
                    with suppress(NoRoomError), self.residency.holding(hold):  # a request will warn
                        berth.eager.value()

    def _run_wider(
        self, run: Run, need: Need, use: Use, size: int, merged: MergedSet | None, inputs: Tensors
    ) -> Tensors:
        use, berth = self._patched(run, need, use, merged)
        working = need.working_bytes * size // need.call.shape.batch_size
        assert use.engine, "only loaded engines are offered"
        with run.guest.using(berth, use.engine, working) as engine:
            return engine(inputs)

    def _patched(
        self, run: Run, need: Need, use: Use, merged: MergedSet | None
    ) -> tuple[Use, Berth]:
        if not merged:
            return use, need.berth
        use = replace(use, loras=tuple(patch.name for patch in run.job.patches[need.call.part]))
        with self.merged.lock:
            if need.berth not in merged.berths:
                merged.berths[need.berth] = need.berth.with_weights(merged.weights, use.loras)
            berth, plan = merged.berths[need.berth], use.plan
            if plan is None:
                return use, berth
            if plan not in merged.engines:
                merged.engines[plan] = self._rebind(use.need, plan, berth)
                if use.outcome is Outcome.LOADED:
                    use = replace(use, outcome=Outcome.REBOUND)
            return replace(use, engine=merged.engines[plan]), berth


def _kin_of(need: Need, patches: Sequence[Patch]) -> str | None:
    if need.call.component.name != "denoiser":
        return None
    return key_digest({**need.key, "batch": "", "loras": name_of(patches)})
