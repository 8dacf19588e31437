"""Gets a call its engines, and decides what a miss means under each policy."""

import asyncio
import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any, TypeVar

from warmkiln.errors import EngineMissError, WarmkilnError
from warmkiln_service.backends import EAGER
from warmkiln_service.backends.base import Backend, Runner
from warmkiln_service.engines.builder import headline
from warmkiln_service.engines.keys import Need, environment_fields, need_for
from warmkiln_service.engines.records import Missing, Outcome, Plan, State, Use
from warmkiln_service.engines.registry import Registry
from warmkiln_service.engines.verification import eager_runner
from warmkiln_service.models.weights import Weights
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.pipeline.job import Outline
from warmkiln_service.pipeline.rehearsal import rehearse
from warmkiln_service.serving.events import Notice, Report
from warmkiln_service.serving.selection import Selection

T = TypeVar("T", bound=Use | Missing)
_REMEMBERED_SHAPES = 1024
_WATCH_SECONDS = 0.1
_HEARTBEAT_SECONDS = 5


class MissPolicy(Enum):
    EAGER = auto()
    WAIT = auto()
    FAIL = auto()


class Supply:
    def __init__(
        self,
        registry: Registry | None,
        eager_reasons: Mapping[str, str],
        selection: Selection,
        backends: Mapping[str, Backend[Any]],
    ) -> None:
        """Each model is in `eager_reasons` or in `backends`. The latter need a registry."""
        self.registry = registry
        self.selection = selection
        self._eager_reasons = eager_reasons
        self._backends = backends
        self._environments = {
            each.name: environment_fields(each.name, each.fingerprint())
            for each in set(backends.values())
        } | {EAGER: environment_fields(EAGER, {})}
        self.needs = functools.lru_cache(_REMEMBERED_SHAPES)(self._rehearse)

    def _rehearse(self, outline: Outline) -> tuple[Need, ...]:
        """Every component that a request runs, selected for an engine or not."""
        return tuple(map(self._need, rehearse(outline)))

    def _need(self, call: Call) -> Need:
        recipe = self.selection.recipe(call)
        if not (backend := self._backends.get(call.model.name)):
            return need_for(call, recipe, self._environments[EAGER])
        recipe = replace(recipe, target=backend.target)
        return need_for(call, recipe, self._environments[backend.name])

    def selected(self, needs: Iterable[Need]) -> list[Need]:
        chosen = (n for n in needs if self.selection.compiles(n.model, n.call.component))
        return list({need.digest: need for need in chosen}.values())

    def to_compile(self, outline: Outline, with_encoder: bool) -> list[Need]:
        needs = list(self.needs(outline))
        if with_encoder and outline.task == "text" and "image" in outline.model.traits.tasks:
            from_image = self.needs(replace(outline, task="image"))
            needs += (need for need in from_image if need.call.component.name == "vae_encoder")
        return self.selected(needs)

    def rebind(self, need: Need, plan: Plan, weights: Weights) -> Runner:
        assert self.registry, "a plan comes from a registry"
        return self.registry.rebind(need, plan, weights)

    def _without_engines(self, needs: Iterable[Need]) -> tuple[list[Use], list[Need]]:
        """The uses of those whose models run eager, and the others."""
        reasons = [(need, self._eager_reasons.get(need.model.name)) for need in needs]
        eager = [_eager(need, reason) for need, reason in reasons if reason]
        return eager, [need for need, reason in reasons if not reason]

    async def for_request(
        self, needs: Sequence[Need], policy: MissPolicy, clock: Clock, report: Report
    ) -> list[Use]:
        registry, (eager, others) = self.registry, self._without_engines(needs)
        if registry is None:
            return eager
        found = [registry.loaded(need) or await _find(registry, need, report) for need in others]
        clock.reassign(_bind_seconds(found), "bind")
        missing = [each for each in found if isinstance(each, Missing)]
        if missing and policy is MissPolicy.FAIL:
            raise _miss_error(registry, missing)
        uses = {each.need.digest: each for each in (*eager, *found) if isinstance(each, Use)}
        if policy is MissPolicy.EAGER:
            uses |= {each.need.digest: _build_behind(registry, each) for each in missing}
        elif missing:
            clock.enter("compile_wait")
            builds = [(each.need, registry.start_build(each)) for each in missing]
            built = [await _watch(registry, need, build, report) for need, build in builds]
            clock.reassign(_bind_seconds(built), "bind")
            uses |= {use.need.digest: use for use in built}
        return [uses[need.digest] for need in needs]

    async def compile(self, needs: Sequence[Need], report: Report) -> None:
        """Report each engine as it gets ready. The first failure is raised after the rest."""
        registry, (eager, others) = self.registry, self._without_engines(needs)
        for use in eager:
            report(use)
        if registry is None:
            return
        builds, failures = [], []
        for need in others:
            found = await _find(registry, need, report)
            try:
                if isinstance(found, Missing):
                    builds.append((need, registry.start_build(found)))
                else:
                    report(found)
            except WarmkilnError as error:
                failures.append((need, error))
        for need, build in builds:
            try:
                report(await _watch(registry, need, build, report))
            except WarmkilnError as error:
                failures.append((need, error))
        for need, _ in failures:
            if (record := registry.record(need)) and record.state is State.FAILED:
                report(replace(record))
        if failures:
            raise failures[0][1]

    async def dry_run(self, needs: Sequence[Need], report: Report) -> None:
        eager, others = self._without_engines(needs)
        for reason in dict.fromkeys(use.reason for use in eager):
            report(Notice(f"no engine is needed: {reason}"))
        if self.registry is None:
            return
        for need in others:
            warnings: list[str] = []
            report(replace(await self.registry.inspect(need, warnings)))
            for warning in warnings:
                report(Notice(warning))


async def _find(registry: Registry, need: Need, report: Report) -> Use | Missing:
    return await _watch(registry, need, asyncio.ensure_future(registry.find(need)), report)


async def _watch(registry: Registry, need: Need, work: asyncio.Future[T], report: Report) -> T:
    """Wait for `work`, and report the engine's state when it changes and now and then."""
    state, reported_at = None, 0.0
    try:
        while not (await asyncio.wait([work], timeout=_WATCH_SECONDS))[0]:
            record, now = registry.record(need), time.monotonic()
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
        registry.start_build(missing)
    except WarmkilnError as error:
        return _eager(missing.need, headline(error), missing.mismatch)
    reason = "its engine is being built in the background"
    if not registry.builds:
        reason = "this replica never builds, and loads the engine once another has published it"
    return _eager(missing.need, reason, missing.mismatch)


def _eager(need: Need, reason: str, mismatch: tuple[str, ...] = ()) -> Use:
    return Use(need, Outcome.EAGER, eager_runner(need), mismatch, reason)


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
