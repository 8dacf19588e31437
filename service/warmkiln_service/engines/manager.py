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
from warmkiln_service.engines.backend_tuner import BackendTuner
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.coverage import batch_sizes
from warmkiln_service.engines.entries import (
    EngineMiss,
    EngineOutcome,
    EngineReport,
    EngineState,
    EngineUse,
    Notice,
    Plan,
)
from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.engines.profile_cover import ProfileCover
from warmkiln_service.engines.registry import Registry
from warmkiln_service.error_text import headline
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.residency import Allocation
from warmkiln_service.pipeline.clock import Clock

T = TypeVar("T", bound=EngineUse | EngineMiss)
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
    backend_tuner: BackendTuner
    cover: ProfileCover
    cache: EngineCache


class EngineManager:
    def __init__(self, engines: Engines | None, eager_reasons: Mapping[str, str]) -> None:
        """`eager_reasons` is by model. With no engines, every model has one."""
        self.engines = engines
        self._eager_reasons = eager_reasons

    def rebind(self, spec: EngineSpec, plan: Plan, placed: PlacedModule) -> Allocation[Runner]:
        assert self.engines, "a plan comes from a registry"
        return self.engines.registry.rebind(spec, plan, placed)

    async def for_request(
        self, specs: Sequence[EngineSpec], policy: MissPolicy, clock: Clock, report: EngineReport
    ) -> dict[str, EngineUse]:
        """By the digest of each need, whose work an engine of another key may do."""
        reasons = ((spec, self.eager_reason(spec)) for spec in specs)
        uses = {spec.digest: _eager(spec, reason) for spec, reason in reasons if reason}
        if not (engines := self.engines):
            return uses
        registry, missing = engines.registry, {}
        may_build = policy in (MissPolicy.EAGER, MissPolicy.WAIT)
        for spec in (spec for spec in specs if spec.digest not in uses):
            found = await _ready_for(engines, spec, specs, may_build, report)
            if isinstance(found, EngineMiss):
                missing[spec.digest] = found
            else:
                uses[spec.digest] = found
        clock.reassign(_bind_seconds(uses.values()), "bind")
        if missing and policy is MissPolicy.FAIL:
            raise _miss_error(registry, list(missing.values()))
        if policy is MissPolicy.EAGER:
            uses |= {digest: _build_behind(registry, each) for digest, each in missing.items()}
        elif policy is MissPolicy.TRIAL:
            uses |= {digest: _eager(each.spec, "a trial") for digest, each in missing.items()}
        elif missing:
            clock.enter("compile_wait")
            builds = [
                (d, each.spec, registry.start_build(each, on_a_miss=True, waits=True))
                for d, each in missing.items()
            ]
            built = {d: await _watch(registry, [spec], work, report) for d, spec, work in builds}
            clock.reassign(_bind_seconds(built.values()), "bind")
            uses |= built
        return {spec.digest: uses[spec.digest] for spec in specs}

    def batch_engines(self, spec: EngineSpec, has_loras: bool) -> dict[int, EngineUse]:
        """The loaded engines on which a denoiser's calls can share a batch, by its size."""
        is_denoiser = spec.call.component.name == "denoiser"
        if not (self.engines and is_denoiser and spec.has_engine):
            return {}
        if (
            spec.placed.placement.lifetime == "brief"
        ):  # each change of engine would move the weights
            return {}
        registry, found = self.engines.registry, dict[int, EngineUse]()
        # An exact engine comes last, to take a profile's place.
        for entry in sorted(registry.entries(), key=lambda each: not each.spec.profile):
            sizes = batch_sizes(entry.spec, spec)
            # Such a backend would compile again for each LoRA set and size, while all wait.
            if not sizes or (has_loras and registry.copies_weights(entry.spec)):
                continue
            if use := registry.loaded(entry.spec):
                found |= dict.fromkeys(sizes, use)
        return found

    async def compile(self, specs: Sequence[EngineSpec], report: EngineReport) -> None:
        """Report each engine as it gets ready. The first failure is raised after the rest."""
        for spec in specs:
            if not spec.has_engine:
                report(_eager(spec, self.eager_reason(spec)))
        if not (engines := self.engines):
            return
        registry, builds, failures = engines.registry, [], []
        for asked in (spec for spec in specs if spec.has_engine):
            winner = await _winner(engines, asked, report)
            found = winner and await _find(registry, winner, report)
            try:
                if isinstance(found, EngineUse):
                    report(found)
                else:
                    work = (
                        registry.start_build(found)
                        if found
                        else engines.backend_tuner.tune(asked.candidates)
                    )
                    builds.append((asked, work))
            except WarmkilnError as error:
                failures.append((asked, error))
        for asked, build in builds:
            try:
                report(await _watch(registry, asked.candidates, build, report))
            except WarmkilnError as error:
                failures.append((asked, error))
        for spec in (each for asked, _ in failures for each in asked.candidates):
            if (entry := registry.entry(spec)) and entry.state is EngineState.FAILED:
                report(replace(entry))
        if failures:
            raise failures[0][1]

    async def dry_run(self, specs: Sequence[EngineSpec], report: EngineReport) -> None:
        eager = (self.eager_reason(n) for n in specs if not n.has_engine)
        for reason in dict.fromkeys(eager):
            report(Notice(f"no engine is needed: {reason}"))
        if not (engines := self.engines):
            return
        for asked in (spec for spec in specs if spec.has_engine):
            winner, warnings = await _winner(engines, asked, report), list[str]()
            for spec in [winner] if winner else asked.candidates:
                report(replace(await engines.registry.inspect(spec, warnings)))
            for warning in warnings:
                report(Notice(warning))

    def eager_reason(self, spec: EngineSpec) -> str:
        return spec.eager_reason or self._eager_reasons.get(spec.model.name, "")


async def _ready_for(
    engines: Engines,
    asked: EngineSpec,
    passes: Sequence[EngineSpec],
    may_build: bool,
    report: EngineReport,
) -> EngineUse | EngineMiss:
    """The exact engine if it needs no build, or else a profile's."""
    registry, winner = engines.registry, await _winner(engines, asked, report)
    spec = winner or engines.backend_tuner.leader(asked.candidates)
    found = registry.loaded(spec) or await _find(registry, spec, report)
    if isinstance(found, EngineMiss):
        build = partial(registry.start_build, found, on_a_miss=True) if may_build else None
        if use := engines.cover.serve(asked, passes, found, build):
            return use
    if may_build and not winner:
        try:
            engines.backend_tuner.tune(asked.candidates, on_a_miss=True)
        except WarmkilnError as error:
            report(Notice(f"the backends are not being compared yet: {error}"))
    return found


async def _winner(engines: Engines, asked: EngineSpec, report: EngineReport) -> EngineSpec | None:
    warnings: list[str] = []
    winner = await engines.backend_tuner.winner(asked.candidates, warnings)
    for warning in warnings:
        report(Notice(warning))
    return winner


async def _find(
    registry: Registry, spec: EngineSpec, report: EngineReport
) -> EngineUse | EngineMiss:
    return await _watch(registry, [spec], asyncio.ensure_future(registry.find(spec)), report)


async def _watch(
    registry: Registry, specs: Sequence[EngineSpec], work: asyncio.Future[T], report: EngineReport
) -> T:
    """Wait for `work`, and report the latest state when it changes and now and then."""
    state, reported_at = None, 0.0
    try:
        while not (await asyncio.wait([work], timeout=_WATCH_SECONDS))[0]:
            entries = filter(None, map(registry.entry, specs))
            entry, now = max(entries, key=lambda each: each.since, default=None), time.monotonic()
            if entry and (entry.state is not state or now - reported_at > _HEARTBEAT_SECONDS):
                state, reported_at = entry.state, now
                report(replace(entry))
    finally:
        work.cancel()  # only this caller's wait: the registry shields the work itself
    result = work.result()
    for warning in result.warnings:
        report(Notice(warning))
    return result


def _build_behind(registry: Registry, missing: EngineMiss) -> EngineUse:
    try:
        registry.start_build(missing, on_a_miss=True)
    except WarmkilnError as error:
        return _eager(missing.spec, headline(error), missing.mismatch)
    reason = "its engine is being built in the background"
    if not registry.builds:
        reason = "this replica never builds, and loads the engine once another has published it"
    return _eager(missing.spec, reason, missing.mismatch)


def _eager(spec: EngineSpec, reason: str, mismatch: tuple[str, ...] = ()) -> EngineUse:
    if spec.model.family.runtime:  # its modules call their graphs
        return EngineUse(spec, EngineOutcome.LOADED)
    return EngineUse(spec, EngineOutcome.EAGER, None, mismatch, reason)


def _bind_seconds(results: Iterable[EngineUse | EngineMiss]) -> float:
    return sum(each.bind_seconds for each in results if isinstance(each, EngineUse))


def _miss_error(registry: Registry, missing: Sequence[EngineMiss]) -> EngineMissError:
    def describe(each: EngineMiss) -> str:
        notes = [f"the nearest differs in {', '.join(each.mismatch)}"] if each.mismatch else []
        entry = registry.entry(each.spec)
        if entry and entry.state is not EngineState.MISSING:
            notes.append(f"its build is in the state {entry.state.name}")
        notes += each.warnings[:1]
        return f"{each.spec} ({'; '.join(notes)})" if notes else str(each.spec)

    return EngineMissError(
        f"no engine is ready for {' or '.join(map(describe, missing))}. "
        "Call Compile first, or use another miss_policy",
        mismatch=sorted({name for each in missing for name in each.mismatch}),
    )
