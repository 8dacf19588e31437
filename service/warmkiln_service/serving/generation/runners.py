"""Gives each of a request's calls its runner: an engine or eager PyTorch, with its LoRAs merged."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from warmkiln_service.config.memory import DISK
from warmkiln_service.engines.entries import EngineOutcome, EngineUse
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.manager import Assignment, EngineManager
from warmkiln_service.engines.planning.requirements import Requirement
from warmkiln_service.memory.bound_engine import BoundEngine
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.residency import Allocation, NoRoomError, Reservation, Residency
from warmkiln_service.models.add_ons.lora.merging import Patch, unmergeable
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.components.language_models import LANGUAGE_MODEL
from warmkiln_service.scheduling.batching import BatchEngine, NamedRunner
from warmkiln_service.serving.generation.component_runner import ComponentRunner, EngineRunner
from warmkiln_service.serving.generation.run import Run, TunedModule
from warmkiln_service.serving.loras.merged_sets import MergedSet, MergedSets, name_of


@dataclass(frozen=True)
class RequestEngines:
    """What the engine manager gave one request."""

    assignments: Sequence[Assignment]  # for every call, selected for an engine or not
    batch_engines: Mapping[Call, Mapping[int, EngineUse]]  # by batch size


@dataclass(frozen=True)
class CallRunner:
    assignment: Assignment
    use: EngineUse  # with its LoRAs
    component: ComponentRunner
    named: NamedRunner

    def what_ran(self) -> EngineUse:
        if reason := self.component.fallback_reason:
            spec = self.assignment.spec
            return EngineUse(spec, EngineOutcome.EAGER, reason=reason, loras=self.use.loras)
        return self.use


class Runners:
    def __init__(self, residency: Residency, engines: EngineManager, max_bytes: int | None) -> None:
        self.residency = residency
        self.merged = MergedSets(residency, max_bytes)
        self._engines = engines

    def for_run(self, run: Run, engines: RequestEngines) -> dict[Call, CallRunner]:
        """Call it on the request's thread: it may wait for memory."""
        patches = run.job.patches
        others = run.job.model.uncompiled_modules
        wanted = [
            (each.spec.placed, own, _takes_factors(each))
            for each in engines.assignments
            if (own := _patches_of(run, each.spec))
        ]
        touched = [each for each in others if each.part in patches]
        wanted += [(each, patches[each.part], _is_on_one_device(each)) for each in touched]
        sets = self.merged.for_request(wanted)
        runners = {}
        for assignment in engines.assignments:
            call = assignment.spec.call
            offered = engines.batch_engines.get(call, {})
            runners[call] = self._runner(run, assignment, offered, sets)
        for each in touched:
            run.tuned[each.part] = self._tuned(each, sets[each.part], patches[each.part])
        others = [run.tuned[each.part].placed if each in touched else each for each in others]
        components = [each.component for each in runners.values()]
        allocations = {each.allocation: each.placed for each in components}
        allocations |= {each.eager: each for each in others}
        working = max(each.working + each.placed.placement.window for each in components)
        run.memory.reserve(allocations, working, run.stop_if_cancelled)
        return runners

    def load_eager_parts(self, requirements: Sequence[Requirement], may_evict: bool = True) -> None:
        """Those of the same models that are never offloaded, so that no request has to."""
        compiled = {each.call.part for each in requirements if each.has_engine}
        for model in dict.fromkeys(each.call.model for each in requirements):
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
        merged = loras.rest if loras.factors else loras
        names = tuple(p.name for p in patches)
        return TunedModule(self.merged.placed(merged, own, names) if merged else own, loras.factors)

    def _runner(
        self,
        run: Run,
        assignment: Assignment,
        offered: Mapping[int, EngineUse],
        sets: Mapping[Part, MergedSet],
    ) -> CallRunner:
        spec = assignment.spec
        patches = _patches_of(run, spec)
        loras = tuple(patch.name for patch in patches)
        merged = sets[spec.call.part] if patches else None
        factors = merged.factors if merged else None
        bound = merged.rest if merged and factors else merged  # what an engine's weights have
        use = replace(_usable(assignment, patches, bool(factors)), loras=loras)

        def with_loras(of: MergedSet | None) -> PlacedModule:
            return self.merged.placed(of, spec.placed, loras) if of else spec.placed

        def runner_on(engine: EngineUse, images: int) -> EngineRunner | None:
            placed = with_loras(bound)
            if not (allocation := self._engine(engine, placed, bound)):
                return None
            working = spec.working_bytes * images // spec.call.shape.batch_size
            return EngineRunner(
                memory=run.memory,
                placed=placed,
                engine=allocation,
                working=working,
                subject=str(spec.call),
                factors=factors,
            )

        engine = runner_on(use, spec.call.shape.batch_size)
        is_new = bound and self.merged.is_first_use(bound, use.plan)
        if is_new and use.outcome is EngineOutcome.LOADED:
            use = replace(use, outcome=EngineOutcome.REBOUND)
        # They run a request's LoRAs in the way that its own engine does.
        is_alike = not patches or use.plan or (not spec.packings and not spec.takes_factors)
        batch_engines = {
            size: BatchEngine(each.spec.digest, runner)
            for size, each in offered.items()
            if is_alike and (runner := runner_on(each, size))
        }
        eager_factors = None if use.plan else factors
        placed = with_loras(bound if eager_factors else merged)
        component = ComponentRunner(
            call=spec.call,
            memory=run.memory,
            placed=placed,
            engine=engine,
            working=spec.working_bytes,
            factors=eager_factors,
        )
        named = NamedRunner(
            name=(use.spec.digest if use.plan else f"eager {spec.digest}") + name_of(patches),
            run=component,
            batch_key=_batch_key(run, spec, patches),
            batch_engines=batch_engines,
            is_one_graph=not spec.blocks and bool(use.plan or batch_engines),
        )
        use = replace(use, adds_factors=bool(eager_factors))
        return CallRunner(assignment, use, component, named)

    def _engine(
        self, use: EngineUse, placed: PlacedModule, merged: MergedSet | None
    ) -> Allocation[BoundEngine] | None:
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


def _usable(assignment: Assignment, patches: Sequence[Patch], has_factors: bool) -> EngineUse:
    """Its engine, unless that cannot take these LoRAs."""
    spec = assignment.spec
    weights = spec.placed.weights
    if not (assignment.use.plan and weights) or has_factors:
        return assignment.use
    if spec.takes_changes_at(unmergeable(weights, patches)):
        return assignment.use
    reason = "its weights are packed, and these LoRAs must be merged as they are widened"
    return EngineUse(spec, EngineOutcome.EAGER, reason=reason)


def _batch_key(run: Run, spec: EngineSpec, patches: Sequence[Patch]) -> Hashable:
    component = spec.call.component
    if component.name != "denoiser":
        return None
    if run.job.request_shape.references or component.is_opaque:
        return object()  # like no other's: we do not know how to join such inputs
    return spec.batch_key, name_of(patches)


def _takes_factors(assignment: Assignment) -> bool:
    """A language model runs once for a prompt, so in eager too they cost less than a copy."""
    spec = assignment.spec
    if assignment.use.plan:
        return spec.takes_factors
    return spec.call.component is LANGUAGE_MODEL and _is_on_one_device(spec.placed)


def _is_on_one_device(placed: PlacedModule) -> bool:
    return {*placed.placement.places.values()} <= {placed.placement.device, DISK}


def what_ran(run: Run, runners: Mapping[Call, CallRunner]) -> list[EngineUse]:
    ran: dict[Hashable, EngineUse] = {}
    for each in runners.values():
        if each.assignment.is_selected:  # two models can share an engine: the first has the LoRAs
            ran.setdefault(each.assignment.spec.identity, each.what_ran())
    for (call, key, size), count in run.state.shared.items():
        identity = runners[call].assignment.spec.identity
        use = ran[identity]
        ran[identity] = replace(use, shared=(*use.shared, (key, size, count)))
    return list(ran.values())
