"""Gets a call its engines, and decides what a miss means under each policy."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from warmkiln.errors import EngineMissError, WarmkilnError
from warmkiln_service.backends.base import Runner
from warmkiln_service.engines.backend_tuner import Contests
from warmkiln_service.engines.cache.client import SharedCache
from warmkiln_service.engines.coverage import batch_sizes
from warmkiln_service.engines.entries import (
    EngineReport,
    Missing,
    Notice,
    Outcome,
    Plan,
    State,
    Use,
)
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.profile_cover import ProfileCover
from warmkiln_service.engines.registry import Registry
from warmkiln_service.error_text import headline
from warmkiln_service.memory.placed_modules import Berth
from warmkiln_service.memory.residency import Tenant
from warmkiln_service.pipeline.clock import Clock

T = TypeVar("T", bound=Use | Missing)
_WATCH_SECONDS = 0.1
_HEARTBEAT_SECONDS = 5


class MissPolicy(Enum):
    EAGER = auto()
    WAIT = auto()
    FAIL = auto()
    TRIAL = auto()  # eager, and no build


@dataclass(frozen=True)
class Engines:
    registry: Registry
    contests: Contests
    cover: ProfileCover
    cache: SharedCache


class Supply:
    def __init__(self, engines: Engines | None, eager_reasons: Mapping[str, str]) -> None:
        """`eager_reasons` is by model. With no engines, every model has one."""
        self.engines = engines
        self._eager_reasons = eager_reasons

    def rebind(self, need: Need, plan: Plan, berth: Berth) -> Tenant[Runner]:
        assert self.engines, "a plan comes from a registry"
        return self.engines.registry.rebind(need, plan, berth)

    async def for_request(
        self, needs: Sequence[Need], policy: MissPolicy, clock: Clock, report: EngineReport
    ) -> dict[str, Use]:
        """By the digest of each need, whose work an engine of another key may do."""
        reasons = ((need, self.eager_reason(need)) for need in needs)
        uses = {need.digest: _eager(need, reason) for need, reason in reasons if reason}
        if not (engines := self.engines):
            return uses
        registry, missing = engines.registry, {}
        may_build = policy in (MissPolicy.EAGER, MissPolicy.WAIT)
        for need in (need for need in needs if need.digest not in uses):
            found = await _ready_for(engines, need, needs, may_build, report)
            if isinstance(found, Missing):
                missing[need.digest] = found
            else:
                uses[need.digest] = found
        clock.reassign(_bind_seconds(uses.values()), "bind")
        if missing and policy is MissPolicy.FAIL:
            raise _miss_error(registry, list(missing.values()))
        if policy is MissPolicy.EAGER:
            uses |= {digest: _build_behind(registry, each) for digest, each in missing.items()}
        elif policy is MissPolicy.TRIAL:
            uses |= {digest: _eager(each.need, "a trial") for digest, each in missing.items()}
        elif missing:
            clock.enter("compile_wait")
            builds = [
                (d, each.need, registry.start_build(each, on_a_miss=True, waits=True))
                for d, each in missing.items()
            ]
            built = {d: await _watch(registry, [need], work, report) for d, need, work in builds}
            clock.reassign(_bind_seconds(built.values()), "bind")
            uses |= built
        return {need.digest: uses[need.digest] for need in needs}

    def wider(self, need: Need, has_loras: bool) -> dict[int, Use]:
        """The loaded engines on which a denoiser's calls can share a batch, by its size."""
        is_denoiser = need.call.component.name == "denoiser"
        if not (self.engines and is_denoiser and need.has_engine):
            return {}
        if need.berth.placement.stay == "brief":  # each change of engine would move the weights
            return {}
        registry, found = self.engines.registry, dict[int, Use]()
        # An exact engine comes last, to take a profile's place.
        for record in sorted(registry.records(), key=lambda each: not each.need.profile):
            sizes = batch_sizes(record.need, need)
            # Such a backend would compile again for each LoRA set and size, while all wait.
            if not sizes or (has_loras and registry.copies_weights(record.need)):
                continue
            if use := registry.loaded(record.need):
                found |= dict.fromkeys(sizes, use)
        return found

    async def compile(self, needs: Sequence[Need], report: EngineReport) -> None:
        """Report each engine as it gets ready. The first failure is raised after the rest."""
        for need in needs:
            if not need.has_engine:
                report(_eager(need, self.eager_reason(need)))
        if not (engines := self.engines):
            return
        registry, builds, failures = engines.registry, [], []
        for asked in (need for need in needs if need.has_engine):
            winner = await _winner(engines, asked, report)
            found = winner and await _find(registry, winner, report)
            try:
                if isinstance(found, Use):
                    report(found)
                else:
                    work = (
                        registry.start_build(found)
                        if found
                        else engines.contests.hold(asked.entrants)
                    )
                    builds.append((asked, work))
            except WarmkilnError as error:
                failures.append((asked, error))
        for asked, build in builds:
            try:
                report(await _watch(registry, asked.entrants, build, report))
            except WarmkilnError as error:
                failures.append((asked, error))
        for need in (each for asked, _ in failures for each in asked.entrants):
            if (record := registry.record(need)) and record.state is State.FAILED:
                report(replace(record))
        if failures:
            raise failures[0][1]

    async def dry_run(self, needs: Sequence[Need], report: EngineReport) -> None:
        eager = (self.eager_reason(n) for n in needs if not n.has_engine)
        for reason in dict.fromkeys(eager):
            report(Notice(f"no engine is needed: {reason}"))
        if not (engines := self.engines):
            return
        for asked in (need for need in needs if need.has_engine):
            winner, warnings = await _winner(engines, asked, report), list[str]()
            for need in [winner] if winner else asked.entrants:
                report(replace(await engines.registry.inspect(need, warnings)))
            for warning in warnings:
                report(Notice(warning))

    def eager_reason(self, need: Need) -> str:
        return need.eager_reason or self._eager_reasons.get(need.model.name, "")


async def _ready_for(
    engines: Engines, asked: Need, passes: Sequence[Need], may_build: bool, report: EngineReport
) -> Use | Missing:
    """The exact engine if it needs no build, or else a profile's."""
    registry, winner = engines.registry, await _winner(engines, asked, report)
    need = winner or engines.contests.leader(asked.entrants)
    found = registry.loaded(need) or await _find(registry, need, report)
    if isinstance(found, Missing):
        build = partial(registry.start_build, found, on_a_miss=True) if may_build else None
        if use := engines.cover.serve(asked, passes, found, build):
            return use
    if may_build and not winner:
        try:
            engines.contests.hold(asked.entrants, on_a_miss=True)
        except WarmkilnError as error:
            report(Notice(f"the backends are not being compared yet: {error}"))
    return found


async def _winner(engines: Engines, asked: Need, report: EngineReport) -> Need | None:
    warnings: list[str] = []
    winner = await engines.contests.winner(asked.entrants, warnings)
    for warning in warnings:
        report(Notice(warning))
    return winner


async def _find(registry: Registry, need: Need, report: EngineReport) -> Use | Missing:
    return await _watch(registry, [need], asyncio.ensure_future(registry.find(need)), report)


async def _watch(
    registry: Registry, needs: Sequence[Need], work: asyncio.Future[T], report: EngineReport
) -> T:
    """Wait for `work`, and report the latest state when it changes and now and then."""
    state, reported_at = None, 0.0
    try:
        while not (await asyncio.wait([work], timeout=_WATCH_SECONDS))[0]:
            records = filter(None, map(registry.record, needs))
            record, now = max(records, key=lambda each: each.since, default=None), time.monotonic()
            if record and (record.state is not state or now - reported_at > _HEARTBEAT_SECONDS):
                state, reported_at = record.state, now
                report(replace(record))
    finally:
        work.cancel()  # only this caller's wait: the registry shields the work itself
    result = work.result()
    for warning in result.warnings:
        report(Notice(warning))
    return result


def _build_behind(registry: Registry, missing: Missing) -> Use:
    try:
        registry.start_build(missing, on_a_miss=True)
    except WarmkilnError as error:
        return _eager(missing.need, headline(error), missing.mismatch)
    reason = "its engine is being built in the background"
    if not registry.builds:
        reason = "this replica never builds, and loads the engine once another has published it"
    return _eager(missing.need, reason, missing.mismatch)


def _eager(need: Need, reason: str, mismatch: tuple[str, ...] = ()) -> Use:
    if need.model.family.runtime:  # its modules call their graphs
        return Use(need, Outcome.LOADED)
    return Use(need, Outcome.EAGER, None, mismatch, reason)


def _bind_seconds(results: Iterable[Use | Missing]) -> float:
    return sum(each.bind_seconds for each in results if isinstance(each, Use))


def _miss_error(registry: Registry, missing: Sequence[Missing]) -> EngineMissError:
    def describe(each: Missing) -> str:
        notes = [f"the nearest differs in {', '.join(each.mismatch)}"] if each.mismatch else []
        record = registry.record(each.need)
        if record and record.state is not State.MISSING:
            notes.append(f"its build is in the state {record.state.name}")
        notes += each.warnings[:1]
        return f"{each.need} ({'; '.join(notes)})" if notes else str(each.need)

    return EngineMissError(
        f"no engine is ready for {' or '.join(map(describe, missing))}. "
        "Call Compile first, or use another miss_policy",
        mismatch=sorted({name for each in missing for name in each.mismatch}),
    )
