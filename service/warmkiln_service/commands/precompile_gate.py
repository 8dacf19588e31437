"""The deploy gate: gets engines into the shared cache, and takes only the cache's word for it."""

import asyncio
import time
from collections.abc import Iterator, Sequence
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
from warmkiln_service.config.warmup import Warmup
from warmkiln_service.engines.backend_tuner import contest_of
from warmkiln_service.engines.entries import Notice, Outcome, State, Use
from warmkiln_service.engines.keys import Need, plan_key_of
from warmkiln_service.rpc.checks import inside
from warmkiln_service.rpc.warming import needs_of
from warmkiln_service.serving.events import Event, Report
from warmkiln_service.serving.snapshot import Edition

Standing = Literal["built", "rebound", "cached", "unchecked", "missing", "failed", "eager"]
_STANDINGS: dict[Outcome, Standing] = {Outcome.BUILT: "built", Outcome.REBOUND: "rebound"}
_POLL_SECONDS = 0.5


@dataclass
class Finding:
    need: Need
    state: Standing
    reason: str = ""
    mismatch: Sequence[str] = ()
    pinned: list[str] = field(default_factory=list)  # key digests

    @property
    def passes(self) -> bool:
        return self.state not in ("missing", "failed")


def needs_in(edition: Edition, entries: Sequence[tuple[str, Warmup]]) -> list[Need]:
    """Each entry comes with where it was given. All are read before the first build."""
    if problems := edition.catalogue.problems(edition.settings.loras):
        raise FailedPreconditionError("; ".join(problems))
    needs: dict[str, Need] = {}
    for origin, entry in entries:
        with inside(origin):
            for need in needs_of(edition, entry.request(), lambda size: nullcontext()):
                # Models that share a part share its engine, but not always their reasons for none.
                needs.setdefault(need.digest if need.has_engine else str(need), need)
    if not any(need.has_engine for need in needs.values()):
        reason = next(filter(None, map(edition.supply.eager_reason, needs.values())), "")
        raise FailedPreconditionError(
            f"no engine would be used, as {reason or 'no component is selected'}: "
            "change the settings, or leave this step out"
        )
    return list(needs.values())


class Gate:
    def __init__(
        self, edition: Edition, cache: CacheClient, pins: bool, warnings: list[str]
    ) -> None:
        assert edition.supply.engines, "`needs_in` has found a need for one"
        self._warnings = warnings
        self._supply, self._engines = edition.supply, edition.supply.engines
        self._settings = edition.settings
        self._cache, self._pins = cache, pins
        self._made: dict[str, Standing] = {}
        self._failures: dict[str, str] = {}

    async def build(self, needs: Sequence[Need], report: Report) -> None:
        """A failure does not stop the rest, unless it is the cache's."""

        def hear(event: Event) -> None:
            if isinstance(event, Notice) and event.text not in self._warnings:
                self._warnings.append(event.text)
            elif isinstance(event, Use) and event.outcome in _STANDINGS:
                self._made[event.need.digest] = _STANDINGS[event.outcome]
            report(event)

        # Few at a time, so that a long list stays under max_pending_builds.
        slots = asyncio.Semaphore(min(self._settings.max_builds, self._settings.max_pending_builds))

        async def build_one(need: Need) -> None:
            async with slots:
                try:
                    await self._supply.compile([need], hear)
                except WarmkilnError as error:
                    self._failures[need.digest] = str(error)
                await self._await_publishing(need)
                await self.find(need)  # pins it, before later ones can evict it

        tasks = [asyncio.create_task(build_one(need)) for need in needs if need.has_engine]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def find(self, asked: Need) -> Finding:
        """Raises if the cache does not answer."""
        if not asked.has_engine:
            return Finding(asked, "eager", self._supply.eager_reason(asked))
        if failure := self._failures.get(asked.digest):
            return Finding(asked, "failed", failure)
        need, keys = asked, list[Key]()
        if asked.rivals:
            keys.append(contest_of(asked.entrants).plan_key)
            verdict = await self._look_up(keys[0])
            winner = await self._engines.contests.winner(asked.entrants, self._warnings)
            if not (winner and isinstance(verdict, Hit)):
                return Finding(asked, "missing", "the cache does not say which backend is fastest")
            need = winner
        # A machine that can build and not run, as for a GPU that it lacks, can only give a plan.
        obstacle = self._supply.eager_reason(need)
        found = await self._look_up(need.plan_key if obstacle else need.key)
        if not isinstance(found, Hit):
            return await self._missing(need, found)
        state = "unchecked" if obstacle else self._made.get(need.digest, "cached")
        finding = Finding(need, state, obstacle)
        if self._pins:
            keys = [need.key, need.plan_key, *keys]
            finding.pinned = await asyncio.to_thread(lambda: list(self._pin(keys)))
        return finding

    async def _missing(self, need: Need, found: Miss | UntrustedEntryError) -> Finding:
        if isinstance(found, UntrustedEntryError):
            return Finding(need, "missing", str(found))
        reason = "the cache has no engine like it"
        if (record := self._engines.registry.record(need)) and record.state is State.LOADED:
            reason = "the cache did not take it, or has evicted it: check its max_size"
        elif found.build and found.build.failure:
            reason = f"its build failed on {found.build.holder!r}"
        elif found.mismatch:
            reason = f"the nearest differs in {', '.join(found.mismatch)}"
        return Finding(need, "missing", reason, found.mismatch)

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

    async def _await_publishing(self, need: Need) -> None:
        """A cache that only restarts should not cost a build."""
        deadline = time.monotonic() + self._settings.build_lease_seconds
        while time.monotonic() < deadline:
            records = filter(None, map(self._engines.registry.record, need.entrants))
            if all(record.published for record in records):
                return
            await asyncio.sleep(_POLL_SECONDS)
