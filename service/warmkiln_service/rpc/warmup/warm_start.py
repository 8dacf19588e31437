"""Loads the engines of the fleet's most used kinds of request, before a replica is ready."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence

from warmkiln.v1.cache_pb2 import Demand
from warmkiln.v1.engine_pb2 import RequestKind
from warmkiln_service.rpc.warmup.traffic import Traffic
from warmkiln_service.serving.replica import Replica

log = logging.getLogger(__name__)


class WarmStart:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._prefetcher = replica.engines.prefetcher
        self._settings = replica.snapshots.current.settings
        self._warmed_up = replica.snapshots.current.repository.opened
        self._wanted: list[str] = []  # checkpoints that are worth opening, the most used first
        self._taken = self._warm = 0

    async def run(self) -> None:
        if not (self._prefetcher and self._settings.warm_from_traffic):
            return
        try:
            async with asyncio.timeout(self._settings.warm_from_traffic_seconds):
                demand = await self._prefetcher.demand.of_the_fleet()
                await self._choose_checkpoints(demand)
                for each in demand:
                    if self._taken < self._settings.warm_from_traffic:
                        await self._load(each.kind)
        except TimeoutError:
            log.warning("warm_from_traffic_seconds has passed: other shapes load when they come")
        except Exception:  # it acts on others' data, and must not stop a start
            log.exception("the warm start failed: shapes load when they come")
        # Or else the most used would be the first to be closed, as it was the first to be opened.
        for name in reversed([*self._warmed_up, *self._wanted]):
            self._replica.snapshots.current.repository.checkpoints.note_use(name)
        if self._taken:
            log.info(
                "%d of the fleet's %d most used shapes have engines loaded", self._warm, self._taken
            )

    async def _choose_checkpoints(self, demand: Sequence[Demand]) -> None:
        """To open one may take minutes, which is in vain if the cache has no plan for it here."""
        assert self._prefetcher
        repository = self._replica.snapshots.current.repository
        served = repository.models.loaded.keys()
        closed = {*await asyncio.to_thread(repository.checkpoints.names)} - {*repository.named}
        known = [each for each in demand if _models_of(each.kind) <= closed | served]
        requests = defaultdict[str, float](float)
        worthwhile = set[str]()
        for each in known:
            for name in _models_of(each.kind):
                requests[name] += each.hits + each.misses
        for each in known[: self._settings.warm_from_traffic]:
            names = _models_of(each.kind) - served - worthwhile
            if names and await self._prefetcher.may_have_plans_for(each):
                worthwhile |= names
        self._wanted = sorted(worthwhile, key=lambda name: (-requests[name], name))

    async def _load(self, kind: RequestKind) -> None:
        assert self._prefetcher
        if not await self._open(_models_of(kind)):
            return
        requirements = await Traffic(self._replica).requirements_for(kind)
        self._taken += bool(requirements)
        if await self._prefetcher.load_cached(requirements):
            self._warm += 1
            await asyncio.to_thread(
                self._replica.runners.load_eager_parts, requirements, may_evict=False
            )

    async def _open(self, names: set[str]) -> bool:
        """Whether all are open now. It closes none."""
        names = names - self._replica.snapshots.current.repository.models.loaded.keys()
        room = max(0, self._settings.max_open_checkpoints - len(self._warmed_up))
        if not names <= {*self._wanted[:room]}:
            return False
        for name in sorted(names):
            try:
                await self._replica.opener.open(name)
            except Exception as error:  # noqa: BLE001 - it must not stop a start
                log.debug("passing over the checkpoint %s: %s", name, error)
                self._wanted.remove(name)  # the next one gets its place
                return False
        return True


def _models_of(kind: RequestKind) -> set[str]:
    return set() if kind.task == "upscale" else {kind.model, kind.refiner or kind.model}
