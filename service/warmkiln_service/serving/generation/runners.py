"""Gives each of a request's calls its runner: an engine or eager PyTorch, with its LoRAs merged."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from warmkiln_service.backends.base import Runner
from warmkiln_service.config.memory import DISK
from warmkiln_service.engines.entries import EngineOutcome, EngineUse
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.manager import EngineManager
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.residency import Allocation, NoRoomError, Reservation, Residency
from warmkiln_service.models.add_ons.lora.merging import Patch, unmergeable
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.components.language_models import LANGUAGE_MODEL
from warmkiln_service.scheduling.batching import BatchEngine, NamedRunner
from warmkiln_service.serving.generation.component_runner import ComponentRunner, EngineRunner
from warmkiln_service.serving.generation.run import Run, TunedModule
from warmkiln_service.serving.loras.merged_sets import MergedSet, MergedSets, name_of


@dataclass(frozen=True)
class RequestEngines:
    """What the engine manager gave one request. Both tables are by the digest of a spec."""

    specs: Sequence[EngineSpec]  # of every component, selected for an engine or not
    uses: Mapping[str, EngineUse]
    batch_engines: Mapping[str, Mapping[int, EngineUse]]


@dataclass(frozen=True)
class CallRunner:
    spec: EngineSpec
    use: EngineUse
    component: ComponentRunner
    named: NamedRunner

    def what_ran(self) -> EngineUse:
        if reason := self.component.fallback_reason:
            return EngineUse(self.spec, EngineOutcome.EAGER, reason=reason, loras=self.use.loras)
        return self.use


class Runners:
    def __init__(self, residency: Residency, engines: EngineManager, max_bytes: int | None) -> None:
        self.residency = residency
        self.merged = MergedSets(residency, max_bytes)
        self._engines = engines

    def for_run(self, run: Run, engines: RequestEngines) -> dict[Call, CallRunner]:
        """Call it on the request's thread: it may wait for memory."""
        specs, patches, others = engines.specs, run.job.patches, run.job.model.uncompiled_modules
        wanted = [
            (each.placed, own, _takes_factors(each, engines.uses.get(each.digest)))
            for each in specs
            if (own := _patches_of(run, each))
        ]
        touched = [each for each in others if each.part in patches]
        wanted += [(each, patches[each.part], _is_on_one_device(each)) for each in touched]
        sets = self.merged.for_request(wanted)
        runners = {each.call: self._runner(run, each, engines, sets) for each in specs}
        for each in touched:
            run.tuned[each.part] = self._tuned(each, sets[each.part], patches[each.part])
        others = [run.tuned[each.part].placed if each in touched else each for each in others]
        components = [each.component for each in runners.values()]
        allocations = {each.allocation: each.placed for each in components}
        allocations |= {each.eager: each for each in others}
        working = max(each.working + each.placed.placement.window for each in components)
        run.memory.reserve(allocations, working, run.stop_if_cancelled)
        return runners

    def load_eager_parts(self, specs: Sequence[EngineSpec], may_evict: bool = True) -> None:
        """Those of the same models that are never offloaded, so that no request has to."""
        compiled = {spec.call.part for spec in specs if spec.has_engine}
        for model in dict.fromkeys(spec.model for spec in specs):
            for placed in model.placed_modules.own.values():
                if placed.part not in compiled and placed.placement.lifetime == "kept":
                    reservation = Reservation({placed.eager: "kept"}, "call")
                    if not (may_evict or self.residency.has_room_for(reservation)):
                        continue
                    # With no room, a request will warn.
                    with suppress(NoRoomError), self.residency.reserving(reservation):
                        placed.eager.value()

    def _tuned(self, own: PlacedModule, loras: MergedSet, patches: Sequence[Patch]) -> TunedModule:
        """It runs once for a prompt, so factors cost nothing beside a merged copy."""
        merged, names = loras.rest if loras.factors else loras, tuple(p.name for p in patches)
        return TunedModule(self.merged.placed(merged, own, names) if merged else own, loras.factors)

    def _runner(
        self, run: Run, spec: EngineSpec, engines: RequestEngines, sets: Mapping[Part, MergedSet]
    ) -> CallRunner:
        patches = _patches_of(run, spec)
        merged = sets[spec.call.part] if patches else None
        use = engines.uses.get(spec.digest) or EngineUse(spec, EngineOutcome.EAGER)
        weights, loras = spec.placed.weights, tuple(patch.name for patch in patches)
        factors, bound = (
            (merged.factors, merged.rest) if merged and merged.factors else (None, merged)
        )
        if (
            use.plan
            and weights
            and not (factors or spec.takes_changes_at(unmergeable(weights, patches)))
        ):
            reason = "its weights are packed, and these LoRAs must be merged as they are widened"
            use = EngineUse(spec, EngineOutcome.EAGER, reason=reason)
        name = (use.spec.digest if use.plan else f"eager {spec.digest}") + name_of(patches)

        def with_loras(of: MergedSet | None) -> PlacedModule:
            return self.merged.placed(of, spec.placed, loras) if of else spec.placed

        def on(engine: EngineUse, images: int) -> EngineRunner | None:
            allocation = self._engine(engine, with_loras(bound), bound)
            working = spec.working_bytes * images // spec.call.shape.batch_size
            if not allocation:
                return None
            placed, subject = with_loras(bound), str(spec.call)
            return EngineRunner(run.memory, placed, allocation, working, subject, factors)

        use, engine = replace(use, loras=loras), on(use, spec.call.shape.batch_size)
        if (
            bound
            and self.merged.is_first_use(bound, use.plan)
            and use.outcome is EngineOutcome.LOADED
        ):
            use = replace(use, outcome=EngineOutcome.REBOUND)
        offered = engines.batch_engines.get(spec.digest, {})
        # They run a request's LoRAs in the way that its own engine does.
        is_alike = not patches or use.plan or (not spec.packings and not spec.takes_factors)
        batch_engines = {
            size: BatchEngine(each.spec.digest, runner)
            for size, each in offered.items()
            if is_alike and (runner := on(each, size))
        }
        beside = None if use.plan else factors  # those that eager PyTorch adds
        placed, use = (
            with_loras(bound if beside else merged),
            replace(use, adds_factors=bool(beside)),
        )
        component = ComponentRunner(
            spec.call, run.memory, placed, engine, spec.working_bytes, beside
        )
        is_denoiser = spec.call.component.name == "denoiser"
        # Such calls have inputs that we do not know how to join.
        is_apart = bool(run.job.request_shape.references) or spec.model.family.is_generic
        batch_key = (
            (spec.batch_key, name_of(patches), is_apart and id(run)) if is_denoiser else None
        )
        is_one_graph = not spec.blocks and bool(use.plan or batch_engines)
        named = NamedRunner(name, component, batch_key, batch_engines, is_one_graph)
        return CallRunner(spec, use, component, named)

    def _engine(
        self, use: EngineUse, placed: PlacedModule, merged: MergedSet | None
    ) -> Allocation[Runner] | None:
        """Its plan, with the request's LoRAs. It is bound at its first call."""
        if not (merged and use.plan):
            return use.engine
        with self.merged.lock:
            if use.plan not in merged.engines:
                merged.engines[use.plan] = self._engines.rebind(use.spec, use.plan, placed)
            return merged.engines[use.plan]


def _patches_of(run: Run, spec: EngineSpec) -> Sequence[Patch]:
    """A refiner gets none, even in an encoder that it shares with the request's model."""
    return run.job.patches.get(spec.call.part, ()) if spec.call.model is run.job.model else ()


def _takes_factors(spec: EngineSpec, use: EngineUse | None) -> bool:
    """A language model runs once for a prompt, so in eager too they cost less than a copy."""
    if use and use.plan:
        return spec.takes_factors
    return spec.call.component is LANGUAGE_MODEL and _is_on_one_device(spec.placed)


def _is_on_one_device(placed: PlacedModule) -> bool:
    return {*placed.placement.places.values()} <= {placed.placement.device, DISK}


def what_ran(
    run: Run, engines: RequestEngines, runners: Mapping[Call, CallRunner]
) -> list[EngineUse]:
    # Two models can share a spec, and only the first has the LoRAs.
    ran = {spec.digest: runners[spec.call].what_ran() for spec in reversed(engines.specs)}
    for (call, key, size), count in run.state.shared.items():
        use = ran[digest := runners[call].spec.digest]
        ran[digest] = replace(use, shared=(*use.shared, (key, size, count)))
    return [ran[digest] for digest in engines.uses]
