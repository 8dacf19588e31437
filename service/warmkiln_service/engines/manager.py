"""The way in to a replica's engines for all layers above. It applies the miss policy."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, TypeVar

from cachetools import LRUCache

from warmkiln.errors import EngineMissError, FailedPreconditionError, WarmkilnError
from warmkiln.manifests import Key
from warmkiln.v1.engine_pb2 import RequestKind
from warmkiln_hosting.error_text import headline
from warmkiln_service.backends.base import Backend, Runner
from warmkiln_service.engines import coverage
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.cache.demand import DemandClient
from warmkiln_service.engines.comparer import EngineComparer, tuning_spec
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
from warmkiln_service.engines.loading.allocations import engine_allocation
from warmkiln_service.engines.planning.assignment import assign, backends_in_use
from warmkiln_service.engines.planning.engine_settings import EngineSettings
from warmkiln_service.engines.planning.planner import EnginePlanner
from warmkiln_service.engines.planning.traces import ShapeTraces
from warmkiln_service.engines.prefetcher import Prefetcher
from warmkiln_service.engines.registry import EngineRegistry
from warmkiln_service.engines.resolver import EngineResolver
from warmkiln_service.engines.warnings import collect_warnings, warn
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.residency import Allocation
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.pipeline.model import Model
from warmkiln_service.rewrites.tuning import Choice

log = logging.getLogger(__name__)

T = TypeVar("T", bound=EngineUse | EngineMiss)
_WATCH_SECONDS, _HEARTBEAT_SECONDS = 0.1, 5
_COUNTED_SHAPES = 4096


class MissPolicy(Enum):
    EAGER = auto()
    WAIT = auto()
    FAIL = auto()
    TRIAL = auto()  # eager, and no build


@dataclass(frozen=True)
class EngineSources:
    """A replica whose models all run eager opens no cache, and has none of these."""

    resolver: EngineResolver
    comparer: EngineComparer
    cache: EngineCache
    demand: DemandClient
    builds: bool


class EngineManager:
    def __init__(
        self,
        registry: EngineRegistry,
        backends: dict[str, Backend[Any]],
        sources: EngineSources | None,
        exact_after_requests: int,
        prefetcher: Prefetcher | None,
    ) -> None:
        """`backends` are those in use, by name. The loader has the same table."""
        self._registry, self._backends, self._opened = registry, backends, sources
        self._exact_after_requests, self.prefetcher = exact_after_requests, prefetcher
        self._requests_on_a_profile: LRUCache[str, int] = LRUCache(_COUNTED_SHAPES)
        self.traces = ShapeTraces()  # each snapshot has its own planner, and they share these

    def planner(
        self,
        engine_settings: EngineSettings,
        offered: Mapping[str, Backend[Any]],
        models: Iterable[Model],
    ) -> EnginePlanner:
        """For the models of a start or a reload. It blocks."""
        backends, reasons = assign(engine_settings.settings, engine_settings, offered)
        if backends and not self._opened:
            first = next(iter(backends))
            raise FailedPreconditionError(
                f"{first} needs engines, and this replica started with none: restart it"
            )
        self._backends |= backends_in_use(backends)
        return EnginePlanner(engine_settings, backends, reasons, models, self.traces)

    async def at_their_precision(
        self, specs: Sequence[EngineSpec], policy: MissPolicy
    ) -> list[EngineSpec]:
        """For a request. Each is at fp32 unless the fleet has timed its bf16 engine as faster."""
        may_build = policy in (MissPolicy.EAGER, MissPolicy.WAIT)
        with _reporting_warnings(lambda event: None):
            return [await self._timed(each, may_build) if each.narrow else each for each in specs]

    async def for_request(
        self,
        kind: RequestKind,
        specs: Sequence[EngineSpec],
        policy: MissPolicy,
        clock: Clock,
        report: EngineReport,
    ) -> dict[str, EngineUse]:
        """By the digest of each spec, whose work an engine of another key may do."""
        may_build = policy in (MissPolicy.EAGER, MissPolicy.WAIT)
        with _reporting_warnings(report):
            found = {s.digest: await self._ready_for(s, specs, may_build, report) for s in specs}
            uses = {digest: each for digest, each in found.items() if isinstance(each, EngineUse)}
            clock.reassign(sum(each.bind_seconds for each in uses.values()), "bind")
            misses = {digest: e for digest, e in found.items() if isinstance(e, EngineMiss)}
            needed = [each.spec for each in found.values() if not each.spec.eager_reason]
            if policy is not MissPolicy.TRIAL and any(each.has_engine for each in needed):
                self._sources.demand.count(kind, needed, [e.spec for e in misses.values()])
            if misses:
                uses |= await self._apply_policy(misses, policy, clock, report)
        return {spec.digest: uses[spec.digest] for spec in specs}

    async def compile(self, specs: Sequence[EngineSpec], report: EngineReport) -> None:
        """Reports each engine as it gets ready. The first failure is raised after the rest."""
        for spec in (each for each in specs if not each.has_engine):
            report(_eager(spec, spec.eager_reason))
        builds, failures = [], []
        with _reporting_warnings(report):
            for asked in (each for each in specs if each.has_engine):
                asked, made = await self._settled(asked, report)
                winner = await self._sources.comparer.winner(asked.candidates)
                found = winner and (made or await self._find(winner, report))
                try:
                    if isinstance(found, EngineUse):
                        report(found)
                    elif found:
                        builds.append((asked, self._sources.resolver.start_build(found)))
                    else:
                        builds.append((asked, self._sources.comparer.tune(asked.candidates)))
                except WarmkilnError as error:
                    failures.append((asked, error))
            for asked, build in builds:
                try:
                    report(await self._watch(asked.candidates, build, report))
                except WarmkilnError as error:
                    failures.append((asked, error))
        for spec in (each for asked, _ in failures for each in asked.candidates):
            if (entry := self.entry(spec)).state is EngineState.FAILED:
                report(entry)
        if failures:
            raise failures[0][1]

    async def dry_run(self, specs: Sequence[EngineSpec], report: EngineReport) -> None:
        with _reporting_warnings(report):
            for spec in (each for each in specs if not each.has_engine):
                warn(f"no engine is needed: {spec.eager_reason}")
            for asked in (each for each in specs if each.has_engine):
                for each in await self._left_of(asked.precisions):
                    for spec in await self._left_of(each.candidates):
                        report(await self._sources.resolver.inspect(spec))

    async def offers(self, spec: EngineSpec, or_builds: bool) -> bool:
        """Whether an engine that a request can do without needs no build."""
        if spec.eager_reason:
            return False
        with _reporting_warnings(lambda event: None):
            found = self._registry.use(spec) or await self._sources.resolver.find(spec)
        if isinstance(found, EngineMiss) and or_builds:
            self._build_in_background(found)
        return isinstance(found, EngineUse)

    def batch_engines(self, spec: EngineSpec, has_loras: bool, most: int) -> dict[int, EngineUse]:
        """The loaded engines on which a denoiser's calls can share a batch, by its size.

        `most` is the largest batch for block plans, which have no limit of their own.
        """
        if spec.call.component.name != "denoiser" or not spec.has_engine:
            return {}
        if spec.placed.placement.lifetime == "brief":  # each change of engine would move weights
            return {}
        found = dict[int, EngineUse]()
        # An exact engine comes last, to take a profile's place.
        for engine in sorted(self.loaded(), key=lambda each: not each.profile):
            # Such a backend would compile again for each LoRA set and size, while all wait.
            if has_loras and self._backends[engine.backend].capabilities.copies_weights:
                continue
            sizes = coverage.larger_batch_sizes(engine, spec, most)
            if sizes and (use := self._registry.use(engine)):
                found |= dict.fromkeys(sizes, use)
        return found

    def rebind(self, spec: EngineSpec, plan: Plan, placed: PlacedModule) -> Allocation[Runner]:
        """A loaded plan with other weights, such as a LoRA's. Any thread may call it."""
        return engine_allocation(spec, self._backends[spec.backend], plan, placed)

    def hand_over(self, successor: Callable[[EngineSpec], EngineSpec | None]) -> None:
        """After a reload, each engine passes to the spec that `successor` gives, or is unloaded."""
        self._registry.hand_over(successor, self._opened.resolver.busy if self._opened else ())

    def entries(self) -> list[EngineEntry]:
        """Any thread may call it."""
        return self._registry.entries()

    def entry(self, spec: EngineSpec) -> EngineEntry:
        return self._registry.entry(spec)

    def loaded(self) -> list[EngineSpec]:
        return [each.spec for each in self.entries() if each.engine]

    @property
    def cache_is_up(self) -> bool | None:
        """None if this replica uses no cache."""
        return self._opened.cache.is_up if self._opened else None

    async def fastest(
        self, candidates: Sequence[EngineSpec], report: EngineReport
    ) -> EngineSpec | None:
        """Of a spec's `candidates` or `precisions`. None if the fleet has not compared them yet."""
        with _reporting_warnings(report):
            return await self._sources.comparer.winner(candidates)

    def comparison_key(self, candidates: Sequence[EngineSpec]) -> Key:
        """Under which the cache holds their timings."""
        return tuning_spec(candidates).plan_key

    def comparisons_won_by(self, spec: EngineSpec) -> dict[str, Choice]:
        return self._sources.comparer.verdicts_for(spec)

    @property
    def _sources(self) -> EngineSources:
        assert self._opened, "`planner` gives no spec an engine without them"
        return self._opened

    async def _left_of(self, candidates: Sequence[EngineSpec]) -> Sequence[EngineSpec]:
        winner = await self._sources.comparer.winner(candidates)
        return [winner] if winner else candidates

    async def _timed(self, spec: EngineSpec, may_build: bool) -> EngineSpec:
        comparer = self._sources.comparer
        winner = await comparer.winner(spec.precisions)
        if not winner and may_build and self._sources.resolver.can_build(spec):
            with suppress(WarmkilnError):  # the queue is full, and a later request will try
                comparer.tune(spec.precisions, on_a_miss=True)
        # An fp32 engine from before the verdict serves until its successor is there.
        if winner and winner is not spec and self.entry(spec).engine:
            return winner if await self.offers(winner, may_build) else spec
        return winner or spec

    async def _settled(
        self, spec: EngineSpec, report: EngineReport
    ) -> tuple[EngineSpec, EngineUse | None]:
        """At the precision that requests will keep to, with its engine if that was timed now."""
        comparer, made = self._sources.comparer, None
        try:
            if not await comparer.winner(spec.precisions):
                made = await self._watch(spec.precisions, comparer.tune(spec.precisions), report)
        except WarmkilnError as error:
            warn(f"{spec} stays at fp32, because bf16 could not be timed: {headline(error)}")
        chosen = await comparer.winner(spec.precisions) or spec
        is_own = made and made.spec.digest == chosen.digest and not chosen.alternatives
        return chosen, made if is_own else None

    async def _ready_for(
        self, asked: EngineSpec, passes: Sequence[EngineSpec], may_build: bool, report: EngineReport
    ) -> EngineUse | EngineMiss:
        """The exact engine if it needs no build, or else a profile's."""
        if asked.eager_reason:
            return _eager(asked, asked.eager_reason)
        comparer = self._sources.comparer
        winner = await comparer.winner(asked.candidates)
        spec = winner or comparer.leader(asked.candidates)
        if spec.exact and (use := self._registry.use(spec.exact)):
            return use
        found = self._registry.use(spec) or await self._find(spec, report)
        if spec.exact and isinstance(found, EngineUse):
            self._count_on_a_profile(spec.exact, EngineMiss(spec.exact, ()), may_build)
        if isinstance(found, EngineMiss) and (use := self._profile_for(asked, passes)):
            self._count_on_a_profile(asked, found, may_build)
            return replace(use, mismatch=found.mismatch)
        if may_build and not winner:
            try:
                comparer.tune(asked.candidates, on_a_miss=True)
            except WarmkilnError as error:
                warn(f"the backends are not being compared yet: {error}")
        return found

    def _profile_for(self, asked: EngineSpec, passes: Sequence[EngineSpec]) -> EngineUse | None:
        nearest = coverage.nearest_profile(self.loaded(), asked, passes)
        return self._registry.use(nearest) if nearest else None

    def _count_on_a_profile(self, asked: EngineSpec, miss: EngineMiss, may_build: bool) -> None:
        """A shape that keeps coming gets its exact engine, which is faster."""
        counts = self._requests_on_a_profile
        counts[asked.digest] = counts.get(asked.digest, 0) + 1
        if may_build and counts[asked.digest] >= self._exact_after_requests:
            try:
                self._sources.resolver.start_build(miss, on_a_miss=True)
            except WarmkilnError as error:
                log.info("%s stays on a profile: %s", asked, headline(error))

    async def _apply_policy(
        self,
        misses: Mapping[str, EngineMiss],
        policy: MissPolicy,
        clock: Clock,
        report: EngineReport,
    ) -> dict[str, EngineUse]:
        if policy is MissPolicy.FAIL:
            raise self._miss_error(list(misses.values()))
        if policy is MissPolicy.TRIAL:
            return {digest: _eager(each.spec, "a trial") for digest, each in misses.items()}
        if policy is MissPolicy.EAGER:
            return {digest: self._build_in_background(each) for digest, each in misses.items()}
        clock.enter("compile_wait")
        start = self._sources.resolver.start_build
        builds = {d: start(each, on_a_miss=True, waits=True) for d, each in misses.items()}
        built = {d: await self._watch([misses[d].spec], work, report) for d, work in builds.items()}
        clock.reassign(sum(each.bind_seconds for each in built.values()), "bind")
        return built

    def _build_in_background(self, miss: EngineMiss) -> EngineUse:
        try:
            self._sources.resolver.start_build(miss, on_a_miss=True)
        except WarmkilnError as error:
            return _eager(miss.spec, headline(error), miss.mismatch)
        reason = "its engine is being built in the background"
        if not self._sources.builds:
            reason = "this replica never builds, and loads the engine once another has published it"
        return _eager(miss.spec, reason, miss.mismatch)

    async def _find(self, spec: EngineSpec, report: EngineReport) -> EngineUse | EngineMiss:
        lookup = asyncio.ensure_future(self._sources.resolver.find(spec))
        return await self._watch([spec], lookup, report)

    async def _watch(
        self, specs: Sequence[EngineSpec], work: asyncio.Future[T], report: EngineReport
    ) -> T:
        """Waits for `work`, and reports the latest state when it changes and now and then."""
        state, reported_at = None, 0.0
        try:
            while not (await asyncio.wait([work], timeout=_WATCH_SECONDS))[0]:
                known = (e for e in map(self.entry, specs) if e.state is not EngineState.MISSING)
                entry, now = max(known, key=lambda each: each.since, default=None), time.monotonic()
                if entry and (entry.state is not state or now - reported_at > _HEARTBEAT_SECONDS):
                    state, reported_at = entry.state, now
                    report(entry)
        finally:
            work.cancel()  # only this caller's wait: the work itself is shielded
        for warning in work.result().warnings:
            warn(warning)
        return work.result()

    def _miss_error(self, misses: Sequence[EngineMiss]) -> EngineMissError:
        def describe(miss: EngineMiss) -> str:
            notes = [f"the nearest differs in {', '.join(miss.mismatch)}"] if miss.mismatch else []
            if (state := self.entry(miss.spec).state) is not EngineState.MISSING:
                notes.append(f"its build is in the state {state.name}")
            notes += miss.warnings[:1]
            return f"{miss.spec} ({'; '.join(notes)})" if notes else str(miss.spec)

        return EngineMissError(
            f"no engine is ready for {' or '.join(map(describe, misses))}. "
            "Call Compile first, or use another miss_policy",
            mismatch=sorted({name for each in misses for name in each.mismatch}),
        )


def _reporting_warnings(report: EngineReport) -> AbstractContextManager[None]:
    return collect_warnings(lambda text: report(Notice(text)))


def _eager(spec: EngineSpec, reason: str, mismatch: tuple[str, ...] = ()) -> EngineUse:
    if spec.model.family.runtime:  # its modules call their graphs
        return EngineUse(spec, EngineOutcome.LOADED)
    return EngineUse(spec, EngineOutcome.EAGER, None, mismatch, reason)
