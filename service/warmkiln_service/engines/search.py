"""One caller's search for engines. It answers the chooser's questions, and decides nothing."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from warmkiln.errors import WarmkilnError
from warmkiln_hosting.error_text import headline
from warmkiln_service.engines.choosing import chooser
from warmkiln_service.engines.choosing.records import (
    Comparison,
    Decision,
    Facts,
    Need,
    Preparation,
    Question,
    Rules,
    Variant,
)
from warmkiln_service.engines.comparer import Contest, EngineComparer
from warmkiln_service.engines.entries import EngineMiss, EngineReport, EngineState, EngineUse
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.planning.requirements import Requirement
from warmkiln_service.engines.registry import EngineRegistry
from warmkiln_service.engines.resolver import EngineResolver
from warmkiln_service.engines.warnings import warn

T = TypeVar("T", bound=EngineUse | EngineMiss)
_WATCH_SECONDS, _HEARTBEAT_SECONDS = 0.1, 5


@dataclass(frozen=True)
class EngineSources:
    registry: EngineRegistry
    resolver: EngineResolver
    comparer: EngineComparer


class EngineSearch:
    def __init__(
        self,
        sources: EngineSources,
        requirements: Sequence[Requirement],
        report: EngineReport = lambda event: None,
    ) -> None:
        self._registry = sources.registry
        self._resolver = sources.resolver
        self._comparer = sources.comparer
        self._report = report
        self._specs = {spec.variant: spec for each in requirements for spec in each.specs}
        self._found: dict[str, EngineUse | EngineMiss] = {}
        self._winners: dict[Comparison, Variant | None] = {}
        self._unbuildable: set[str] = set()

    async def decide(
        self, needs: Sequence[Need], rules: Rules, passed_over: Mapping[str, int]
    ) -> list[Decision]:
        while True:
            answer = chooser.for_request(needs, self._facts(passed_over), rules)
            if isinstance(answer, list):
                return answer
            await self._learn(answer)

    async def prepare(self, requirement: Requirement) -> Preparation:
        """It loads nothing, and times nothing."""
        while True:
            answer = chooser.ahead_of_requests(requirement.as_need(), self._facts({}))
            if isinstance(answer, Preparation):
                return answer
            await self._learn(answer)

    async def settle(self, requirement: Requirement, on_a_miss: bool = False) -> Variant:
        """The one that requests will keep to. It waits for the timings that the fleet lacks."""
        while comparison := (prepared := await self.prepare(requirement)).undecided:
            contest = self.contest(comparison)
            try:
                use = await self.watch(contest.specs, self._comparer.time(contest, on_a_miss))
            except WarmkilnError as error:
                if comparison.field != "precision" or on_a_miss:
                    raise
                cause = f"bf16 could not be timed: {headline(error)}"
                warn(f"{contest.specs[0]} stays at fp32, because {cause}")
                self._winners[comparison] = comparison.variants[0]
            else:
                # It may have joined another's timing, whose engine is of other weights or sizes.
                self._found[use.spec.digest] = use
                await self._learn(comparison)
        return prepared.variant

    async def find(self, variant: Variant) -> EngineUse | EngineMiss:
        """Its engine, if that can be had without a build."""
        if variant.engine not in self._found:
            spec = self.spec(variant)
            found: EngineUse | EngineMiss | None = self._registry.use(spec)
            if not found:
                lookup = asyncio.ensure_future(self._resolver.find(spec))
                found = await self.watch([spec], lookup)
            self._found[variant.engine] = found
        return self._at_its_size(self._found[variant.engine], variant)

    def use(self, variant: Variant) -> EngineUse:
        """For one that the chooser was told is ready, with no wait since."""
        found = self._found.get(variant.engine)
        use = found if isinstance(found, EngineUse) else self._registry.use(self.spec(variant))
        assert use, "nothing is unloaded between a decision and its use"
        return self._at_its_size(use, variant)

    def miss(self, variant: Variant) -> EngineMiss:
        """For one that is not ready. It has a mismatch if it was looked up."""
        found = self._found.get(variant.engine)
        if isinstance(found, EngineMiss):
            return self._at_its_size(found, variant)
        return EngineMiss(self.spec(variant), ())

    def spec(self, variant: Variant) -> EngineSpec:
        return self._specs[variant]

    def contest(self, comparison: Comparison) -> Contest:
        return Contest(comparison.field, tuple(map(self.spec, comparison.variants)))

    async def built(self, spec: EngineSpec, build: asyncio.Future[EngineUse]) -> EngineUse:
        return self._registry.at_size_of(spec, await self.watch([spec], build))

    async def watch(self, specs: Sequence[EngineSpec], work: asyncio.Future[T]) -> T:
        """Waits for `work`, and reports the latest state when it changes and now and then."""
        state = None
        reported_at = 0.0
        try:
            while not (await asyncio.wait([work], timeout=_WATCH_SECONDS))[0]:
                entries = map(self._registry.entry, specs)
                known = (each for each in entries if each.state is not EngineState.MISSING)
                entry = max(known, key=lambda each: each.since, default=None)
                now = time.monotonic()
                if entry and (entry.state is not state or now - reported_at > _HEARTBEAT_SECONDS):
                    state = entry.state
                    reported_at = now
                    self._report(entry)
        finally:
            work.cancel()  # only this caller's wait: the work itself is shielded
        for warning in work.result().warnings:
            warn(warning)
        return work.result()

    def _at_its_size(self, found: T, variant: Variant) -> T:
        return self._registry.at_size_of(self.spec(variant), found)

    def _facts(self, passed_over: Mapping[str, int]) -> Facts:
        loaded = {spec.variant: spec for spec in self._registry.loaded()}
        self._specs |= loaded
        return Facts(
            loaded=list(loaded),
            cached={engine: isinstance(each, EngineUse) for engine, each in self._found.items()},
            winners=self._winners,
            unbuildable=self._unbuildable,
            passed_over=passed_over,
        )

    async def _learn(self, question: Question) -> None:
        if isinstance(question, Variant):
            spec = self.spec(question)
            lookup = asyncio.ensure_future(self._resolver.find(spec))
            self._found[question.engine] = await self.watch([spec], lookup)
            return
        contest = self.contest(question)
        winner = await self._comparer.winner(contest)
        self._winners[question] = winner.variant if winner else None
        if not winner:
            specs = contest.specs
            self._unbuildable |= {s.digest for s in specs if not self._resolver.can_build(s)}
