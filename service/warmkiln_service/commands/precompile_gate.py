"""The deploy gate: gets engines into the shared cache, and takes only the cache's word for it."""

import asyncio
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Literal

from warmkiln import CacheClient
from warmkiln.cache_client import Hit, Miss
from warmkiln.errors import (
    FailedPreconditionError,
    NotFoundError,
    UntrustedEntryError,
    WarmkilnError,
)
from warmkiln.manifests import Key, key_digest
from warmkiln.v1.cache_pb2 import Demand
from warmkiln_service.config.settings import Settings
from warmkiln_service.config.warmup import Warmup
from warmkiln_service.engines.entries import EngineOutcome, EngineState, EngineUse, Notice
from warmkiln_service.engines.keys.keyed import plan_key_of
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.manager import EngineManager
from warmkiln_service.engines.planning.requirements import Requirement
from warmkiln_service.rpc.requests.checks import inside
from warmkiln_service.rpc.warmup.traffic import Traffic
from warmkiln_service.rpc.warmup.warmer import requirements_of
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.events import Event, Report
from warmkiln_service.serving.replica import Replica

Standing = Literal["built", "rebound", "cached", "unchecked", "missing", "failed", "eager"]
_STANDINGS: dict[EngineOutcome, Standing] = {
    EngineOutcome.BUILT: "built",
    EngineOutcome.REBOUND: "rebound",
}
_POLL_SECONDS = 0.5


@dataclass
class Finding:
    spec: EngineSpec
    state: Standing
    reason: str = ""
    mismatch: Sequence[str] = ()
    pinned: list[str] = field(default_factory=list)  # key digests

    @property
    def passes(self) -> bool:
        return self.state not in ("missing", "failed")


async def most_used(
    replica: Replica, demand: Sequence[Demand], count: int, warnings: list[str]
) -> list[Requirement]:
    """The engines of the `count` most frequent kinds that these settings serve."""
    requirements: list[Requirement] = []
    taken = refused = 0
    for each in demand:
        if taken == count:
            break
        if found := await Traffic(replica).requirements_for(each.kind):
            requirements += found
            taken += 1
        else:
            refused += 1
    if refused:
        warnings.append(
            f"{refused} kinds of request were left out, because these settings refuse them: "
            "--log-level debug says why"
        )
    if count and not taken:
        warnings.append("--from-traffic added nothing: no request for these models is on record")
    return requirements


def requirements_in(
    snapshot: ServingSnapshot, entries: Sequence[tuple[str, Warmup]], others: Sequence[Requirement]
) -> list[Requirement]:
    """Each entry comes with where it was given. All are read before the first build."""
    if problems := snapshot.repository.problems(snapshot.settings.loras):
        raise FailedPreconditionError("; ".join(problems))
    listed: list[Requirement] = []
    for origin, entry in entries:
        with inside(origin):
            listed += requirements_of(snapshot, entry.request(), lambda size: nullcontext())
    kept: dict[Hashable, Requirement] = {}
    for each in (*listed, *others):
        # Models that share a part share its engine, but not always their reasons for none.
        kept.setdefault(each.identity if each.has_engine else str(each.usual), each)
    if not any(each.has_engine for each in kept.values()):
        reasons = (each.usual.eager_reason for each in kept.values())
        reason = next(filter(None, reasons), "no component is selected")
        raise FailedPreconditionError(
            f"no engine would be used, as {reason}: change the settings, or leave this step out"
        )
    return list(kept.values())


class PrecompileGate:
    def __init__(
        self,
        engines: EngineManager,
        settings: Settings,
        cache: CacheClient,
        pins: bool,
        warnings: list[str],
    ) -> None:
        self._warnings = warnings
        self._engines = engines
        self._settings = settings
        self._cache = cache
        self._pins = pins
        self._made: dict[Hashable, Standing] = {}
        self._failures: dict[Requirement, str] = {}

    async def build(self, requirements: Sequence[Requirement], report: Report) -> None:
        """A failure does not stop the rest, unless it is the cache's."""

        def hear(event: Event) -> None:
            self._keep_warning(event)
            if isinstance(event, EngineUse) and event.outcome in _STANDINGS:
                self._made[event.spec.identity] = _STANDINGS[event.outcome]
            report(event)

        # Few at a time, so that a long list stays under max_pending_builds.
        slots = asyncio.Semaphore(min(self._settings.max_builds, self._settings.max_pending_builds))

        async def build_one(requirement: Requirement) -> None:
            async with slots:
                try:
                    await self._engines.compile([requirement], hear)
                except WarmkilnError as error:
                    self._failures[requirement] = str(error)
                await self._await_publishing(requirement)
                await self.find(requirement)  # pins it, before later ones can evict it

        tasks = [asyncio.create_task(build_one(each)) for each in requirements if each.has_engine]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def find(self, requirement: Requirement) -> Finding:
        """Raises if the cache does not answer."""
        if not requirement.has_engine:
            return Finding(requirement.usual, "eager", requirement.usual.eager_reason)
        expected = await self._engines.expectation(requirement, self._keep_warning)
        spec = expected.spec
        if failure := self._failures.get(requirement):
            return Finding(spec, "failed", failure)
        untimed = [expected.untimed] if expected.untimed else []
        for compared, key in expected.timings.items():
            if not isinstance(await self._look_up(key), Hit):
                untimed.append(compared)
        if untimed:
            return Finding(spec, "missing", f"the cache does not say which {untimed[0]} is fastest")
        # A machine that can build and not run, as for a GPU that it lacks, can only give a plan.
        unavailable = spec.eager_reason
        found = await self._look_up(spec.plan_key if unavailable else spec.key)
        if not isinstance(found, Hit):
            return await self._missing(spec, found)
        state = "unchecked" if unavailable else self._made.get(spec.identity, "cached")
        finding = Finding(spec, state, unavailable)
        if self._pins:
            keys = [spec.key, spec.plan_key, *expected.timings.values()]
            finding.pinned = await asyncio.to_thread(lambda: list(self._pin(keys)))
        return finding

    def _keep_warning(self, event: Event) -> None:
        if isinstance(event, Notice) and event.text not in self._warnings:
            self._warnings.append(event.text)

    async def _missing(self, spec: EngineSpec, found: Miss | UntrustedEntryError) -> Finding:
        if isinstance(found, UntrustedEntryError):
            return Finding(spec, "missing", str(found))
        reason = "the cache has no engine like it"
        if self._engines.entry(spec).state is EngineState.LOADED:
            reason = "the cache did not take it, or has evicted it: check its max_size"
        elif found.build and found.build.failure:
            reason = f"its build failed on {found.build.holder!r}"
        elif found.mismatch:
            reason = f"the nearest differs in {', '.join(found.mismatch)}"
        return Finding(spec, "missing", reason, found.mismatch)

    async def _look_up(self, key: Key) -> Hit | Miss | UntrustedEntryError:
        try:
            return await asyncio.to_thread(
                self._cache.lookup,
                key,
                same_fields=["component"],
                present_fields=list(key.keys() & {"model_hash"}),
                peek=True,
                build_key_digest=key_digest(plan_key_of(key)),
            )
        except UntrustedEntryError as error:
            return error

    def _pin(self, keys: Sequence[Key]) -> Iterator[str]:
        for digest in map(key_digest, keys):
            # A plan's own entry may have gone, which costs only a new fine-tune a build.
            with suppress(NotFoundError):
                self._cache.pin(digest)
                yield digest

    async def _await_publishing(self, requirement: Requirement) -> None:
        """A cache that only restarts should not cost a build."""
        deadline = time.monotonic() + self._settings.build_lease_seconds
        while time.monotonic() < deadline:
            if all(self._engines.entry(each).published for each in requirement.specs):
                return
            await asyncio.sleep(_POLL_SECONDS)
