"""The way in to a process's engines. It does what the chooser decides, under a miss policy."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from cachetools import LRUCache

from warmkiln.errors import EngineMissError, WarmkilnError
from warmkiln.manifests import Key
from warmkiln.v1.engine_pb2 import RequestKind
from warmkiln_hosting.error_text import headline
from warmkiln_service.backends.base import Backend
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.cache.demand import DemandClient
from warmkiln_service.engines.choosing import chooser
from warmkiln_service.engines.choosing.records import Decision, Loras, Rules, Variant
from warmkiln_service.engines.entries import (
    EngineEntry,
    EngineMiss,
    EngineOutcome,
    EngineReport,
    EngineState,
    EngineUse,
    Notice,
    Plan,
)
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.loading.allocations import engine_allocation, largest_batch
from warmkiln_service.engines.planning.requirements import Requirement
from warmkiln_service.engines.prefetcher import Prefetcher
from warmkiln_service.engines.registry import EngineRegistry
from warmkiln_service.engines.search import EngineSearch, EngineSources
from warmkiln_service.engines.warnings import collect_warnings, warn
from warmkiln_service.memory.bound_engine import BoundEngine
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.residency import Allocation
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.rewrites.tuning import Choice

log = logging.getLogger(__name__)

_COUNTED_SHAPES = 4096


class MissPolicy(Enum):
    EAGER = auto()
    WAIT = auto()
    FAIL = auto()
    TRIAL = auto()  # eager, and no build


@dataclass(frozen=True)
class FleetLink:
    """A process whose models all run eager opens no cache, and has none of this."""

    sources: EngineSources
    cache: EngineCache
    demand: DemandClient
    prefetcher: Prefetcher
    builds: bool


@dataclass(frozen=True)
class Assignment:
    """What one call of a request runs on."""

    spec: EngineSpec  # with the precision and the LoRA method that were chosen
    use: EngineUse  # it may be of another engine, such as a profile
    is_selected: bool = True
    candidates: tuple[Variant, ...] = ()  # its batches may run on the like of any of these


@dataclass(frozen=True)
class Expectation:
    """The engine that requests will use, as far as the fleet's timings say."""

    spec: EngineSpec
    timings: Mapping[str, Key]  # those that it rests on, by what they compare
    untimed: str  # what has yet to be compared, if anything


class EngineManager:
    def __init__(
        self,
        registry: EngineRegistry,
        backends: Mapping[str, Backend[Any]],
        link: FleetLink | None,
        exact_after_requests: int,
    ) -> None:
        self._registry = registry
        self._backends = backends
        self._link = link
        self._exact_after_requests = exact_after_requests
        self._passed_over: LRUCache[str, int] = LRUCache(_COUNTED_SHAPES)
        self.prefetcher = link.prefetcher if link else None

    async def for_request(
        self,
        kind: RequestKind,
        requirements: Sequence[Requirement],
        loras: Mapping[Part, Loras],
        policy: MissPolicy,
        clock: Clock,
        report: EngineReport,
    ) -> list[Assignment]:
        """One for each requirement."""
        compiled = [each for each in requirements if each.runs_on_an_engine]
        assignments = {
            each: Assignment(each.usual, _eager(each.usual), each.is_selected)
            for each in requirements
            if not each.runs_on_an_engine
        }
        if not compiled:
            return list(assignments.values())
        may_build = policy in (MissPolicy.EAGER, MissPolicy.WAIT)
        rules = Rules(may_build, self._exact_after_requests)
        needs = [each.as_need(loras.get(each.call.part)) for each in compiled]
        search = EngineSearch(self._fleet.sources, compiled, report)
        with _reporting_warnings(report):
            decisions = await search.decide(needs, rules, self._passed_over)
            found = [self._follow(each, search) for each in decisions]
            _count_binding(found, clock)
            misses = [each for each in found if isinstance(each, EngineMiss)]
            if policy is not MissPolicy.TRIAL:
                needed = [each.spec for each in found]
                self._fleet.demand.count(kind, needed, [each.spec for each in misses])
            in_their_place = await self._apply_policy(misses, policy, clock, search)
        for requirement, decision, each in zip(compiled, decisions, found, strict=True):
            use = each if isinstance(each, EngineUse) else in_their_place.pop(0)
            spec = search.spec(decision.variant)
            assignments[requirement] = Assignment(spec, use, candidates=decision.candidates)
        return [assignments[each] for each in requirements]

    async def compile(self, requirements: Sequence[Requirement], report: EngineReport) -> None:
        """Reports each engine as it gets ready. The first failure is raised after the rest."""
        compiled = [each for each in requirements if each.has_engine]
        for requirement in requirements:
            if not requirement.has_engine:
                report(_eager(requirement.usual))
        if not compiled:
            return
        search = EngineSearch(self._fleet.sources, compiled, report)
        builds = []
        failures: dict[Requirement, WarmkilnError] = {}
        with _reporting_warnings(report):
            for requirement in compiled:
                try:
                    found = await search.find(await search.settle(requirement))
                    if isinstance(found, EngineUse):
                        report(found)
                    else:
                        build = self._fleet.sources.resolver.start_build(found)
                        builds.append((requirement, found.spec, build))
                except WarmkilnError as error:
                    failures[requirement] = error
            for requirement, spec, build in builds:
                try:
                    report(await search.built(spec, build))
                except WarmkilnError as error:
                    failures[requirement] = error
        entries = {s.digest: self.entry(s) for each in failures for s in each.specs}
        for entry in entries.values():
            if entry.state is EngineState.FAILED:
                report(entry)
        if failures:
            raise next(iter(failures.values()))

    async def dry_run(self, requirements: Sequence[Requirement], report: EngineReport) -> None:
        with _reporting_warnings(report):
            for requirement in requirements:
                if not requirement.has_engine:
                    warn(f"no engine is needed: {requirement.usual.eager_reason}")
                    continue
                search = EngineSearch(self._fleet.sources, [requirement])
                for variant in (await search.prepare(requirement)).possible:
                    report(await self._fleet.sources.resolver.inspect(search.spec(variant)))

    async def expectation(self, requirement: Requirement, report: EngineReport) -> Expectation:
        search = EngineSearch(self._fleet.sources, [requirement])
        with _reporting_warnings(report):
            prepared = await search.prepare(requirement)
        return Expectation(
            spec=search.spec(prepared.variant),
            timings={each.field: search.contest(each).record.plan_key for each in prepared.decided},
            untimed=prepared.undecided.field if prepared.undecided else "",
        )

    def batch_engines(self, own: Assignment, has_loras: bool, most: int) -> dict[int, EngineUse]:
        """The loaded engines on which a call can share a batch, by its size."""
        spec = own.spec
        if not own.candidates or not spec.can_batch:
            return {}
        loaded = {each.variant: each for each in self.loaded()}
        most = min(most, largest_batch(spec)) if spec.blocks else most
        chosen = chooser.for_batches(own.candidates, spec.call.shape, [*loaded], has_loras, most)
        uses = {size: self._registry.use(loaded[each]) for size, each in chosen.items()}
        return {size: use for size, use in uses.items() if use}

    def rebind(self, spec: EngineSpec, plan: Plan, placed: PlacedModule) -> Allocation[BoundEngine]:
        """A loaded plan with other weights, such as a LoRA's. Any thread may call it."""
        return engine_allocation(spec, self._backends[spec.backend], plan, placed)

    def hand_over(self, successor: Callable[[EngineSpec], EngineSpec | None]) -> None:
        """After a reload, each engine passes to the spec that `successor` gives, or is unloaded."""
        busy = self._link.sources.resolver.busy if self._link else ()
        self._registry.hand_over(successor, busy)

    def entries(self) -> list[EngineEntry]:
        """Any thread may call it."""
        return self._registry.entries()

    def entry(self, spec: EngineSpec) -> EngineEntry:
        return self._registry.entry(spec)

    def loaded(self) -> list[EngineSpec]:
        return self._registry.loaded()

    @property
    def cache_is_up(self) -> bool | None:
        """None if this process uses no cache."""
        return self._link.cache.is_up if self._link else None

    def comparisons_won_by(self, spec: EngineSpec) -> dict[str, Choice]:
        return self._fleet.sources.comparer.verdicts_for(spec)

    @property
    def _fleet(self) -> FleetLink:
        assert self._link, "with no cache, the planner gives no call an engine"
        return self._link

    def _follow(self, decision: Decision, search: EngineSearch) -> EngineUse | EngineMiss:
        """Starts its work in the background, and gives what the call can have now."""
        sources = self._fleet.sources
        for comparison in decision.time:
            try:
                sources.comparer.time(search.contest(comparison), on_a_miss=True)
            except WarmkilnError as error:  # the queue is full, and a later request will try
                if comparison.field == "backend":
                    warn(f"the backends are not being compared yet: {error}")
        for variant in decision.build:
            try:
                sources.resolver.start_build(search.miss(variant), on_a_miss=True)
            except WarmkilnError as error:
                log.info("%s is not built yet: %s", search.spec(variant), headline(error))
        if exact := decision.passed_over:
            self._passed_over[exact.engine] = self._passed_over.get(exact.engine, 0) + 1
        if not decision.use:
            return search.miss(decision.variant)
        use = search.use(decision.use)
        if decision.passed_over is decision.variant:
            return replace(use, mismatch=search.miss(decision.variant).mismatch)
        return use

    async def _apply_policy(
        self, misses: Sequence[EngineMiss], policy: MissPolicy, clock: Clock, search: EngineSearch
    ) -> list[EngineUse]:
        if not misses:
            return []
        if policy is MissPolicy.FAIL:
            raise self._miss_error(misses)
        if policy is MissPolicy.TRIAL:
            return [_eager(each.spec, "a trial") for each in misses]
        if policy is MissPolicy.EAGER:
            return [self._build_in_background(each) for each in misses]
        clock.enter("compile_wait")
        resolver = self._fleet.sources.resolver
        builds = [resolver.start_build(each, on_a_miss=True, waits=True) for each in misses]
        built = [await search.built(m.spec, b) for m, b in zip(misses, builds, strict=True)]
        _count_binding(built, clock)
        return built

    def _build_in_background(self, miss: EngineMiss) -> EngineUse:
        try:
            self._fleet.sources.resolver.start_build(miss, on_a_miss=True)
        except WarmkilnError as error:
            return _eager(miss.spec, headline(error), miss.mismatch)
        reason = "its engine is being built in the background"
        if not self._fleet.builds:
            reason = "this replica never builds, and loads the engine once another has published it"
        return _eager(miss.spec, reason, miss.mismatch)

    def _miss_error(self, misses: Sequence[EngineMiss]) -> EngineMissError:
        def describe(miss: EngineMiss) -> str:
            notes = [f"the nearest differs in {', '.join(miss.mismatch)}"] if miss.mismatch else []
            if (state := self.entry(miss.spec).state) is not EngineState.MISSING:
                notes.append(f"its build is in the state {state.name}")
            notes += miss.warnings[:1]
            return f"{miss.spec} ({'; '.join(notes)})" if notes else str(miss.spec)

        described = dict.fromkeys(map(describe, misses))
        return EngineMissError(
            f"no engine is ready for {' or '.join(described)}. "
            "Call Compile first, or use another miss_policy",
            mismatch=sorted({name for each in misses for name in each.mismatch}),
        )


def _reporting_warnings(report: EngineReport) -> AbstractContextManager[None]:
    return collect_warnings(lambda text: report(Notice(text)))


def _count_binding(found: Sequence[EngineUse | EngineMiss], clock: Clock) -> None:
    seconds = {each.spec.digest: each.bind_seconds for each in found if isinstance(each, EngineUse)}
    clock.reassign(sum(seconds.values()), "bind")


def _eager(spec: EngineSpec, reason: str = "", mismatch: tuple[str, ...] = ()) -> EngineUse:
    if spec.model.family.runtime:  # its modules call their graphs
        return EngineUse(spec, EngineOutcome.LOADED)
    reason = reason or spec.eager_reason
    return EngineUse(spec, EngineOutcome.EAGER, mismatch=mismatch, reason=reason)
