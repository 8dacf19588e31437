"""`fastest`: one replica times every backend's engine for a shape, and the fleet takes its word."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial

import torch
from cachetools import LRUCache

from warmkiln.cache_client import Hit
from warmkiln.errors import BuildFailedError
from warmkiln.manifests import key_digest, number_in
from warmkiln_service.backends import FASTEST
from warmkiln_service.backends.base import MEMO, Runner
from warmkiln_service.engines.allocations import reserving
from warmkiln_service.engines.build.queue import BuildQueue
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.cache.leases import BuildLeases, Published
from warmkiln_service.engines.entries import EngineMiss, EngineUse
from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.engines.registry import EngineRegistry
from warmkiln_service.engines.resolver import EngineResolver
from warmkiln_service.engines.verification import example_inputs
from warmkiln_service.engines.warnings import collect_warnings
from warmkiln_service.error_text import headline
from warmkiln_service.memory.residency import Reservation, Residency
from warmkiln_service.rewrites.tuning import Choice
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.scheduling.run_ahead import Marker
from warmkiln_service.tasks import join

log = logging.getLogger(__name__)

Candidates = Sequence[EngineSpec]  # the same work on each backend
_REMEMBERED, _ROUNDS = 4096, 3
_SHOWN_FIELDS = "component", "variant", "width", "height", "batch", "schema_version"


class BackendTuner:
    def __init__(
        self,
        registry: EngineRegistry,
        resolver: EngineResolver,
        queue: BuildQueue,
        cache: EngineCache,
        leases: BuildLeases,
        device_thread: DeviceThread,
        residency: Residency,
    ) -> None:
        self._residency = residency
        self._registry, self._resolver, self._queue = registry, resolver, queue
        self._cache = cache
        self._leases = leases
        self._device_thread = device_thread
        self._verdicts: LRUCache[str, Choice] = LRUCache(_REMEMBERED)
        self._won: LRUCache[str, Choice] = LRUCache(_REMEMBERED)
        self._running: dict[str, asyncio.Task[EngineUse]] = {}
        self._lock = asyncio.Lock()  # one comparison's builds would slow another's timings

    async def winner(self, candidates: Candidates) -> EngineSpec | None:
        if len(candidates) == 1:
            return candidates[0]
        tuning = tuning_spec(candidates)
        if tuning.plan_digest not in self._verdicts:
            found = await self._cache.lookup(tuning.plan_key, follow_up=True)
            if not isinstance(found, Hit):
                return None
            seconds = {each.backend: number_in(found.manifest, each.backend) for each in candidates}
            timed = {name: each for name, each in seconds.items() if each > 0}  # the rest are NaN
            if not timed:
                return None
            self._verdicts[tuning.plan_digest] = _verdict(timed)
        verdict = self._verdicts[tuning.plan_digest]
        winner = next(each for each in candidates if each.backend == verdict.chosen)
        self._won[winner.plan_digest] = verdict
        return winner

    def verdict_for(self, winner: EngineSpec) -> Choice | None:
        return self._won.get(winner.plan_digest)

    def leader(self, candidates: Candidates) -> EngineSpec:
        """The one to serve from until there is a winner: it is ready, or will be first."""
        ready = (each for each in candidates if self._registry.use(each))
        hopeful = (each for each in candidates if self._resolver.can_build(each))
        return next(ready, None) or next(hopeful, candidates[0])

    def tune(self, candidates: Candidates, on_a_miss: bool = False) -> asyncio.Future[EngineUse]:
        """Start or join the comparison, which goes on if the result is cancelled."""
        digest = tuning_spec(candidates).digest

        def ended(task: asyncio.Task[EngineUse]) -> None:
            del self._running[digest]
            if not task.cancelled() and (error := task.exception()):
                log.warning("no backend was chosen for %s: %s", candidates[0], headline(error))

        async def run() -> EngineUse:
            with collect_warnings():  # it may outlive the call that started it
                return await self._tune(candidates, on_a_miss)

        if digest not in self._running:
            self._queue.check_room(len(self._running))
            self._running[digest] = asyncio.create_task(run())
            self._running[digest].add_done_callback(ended)
        return join(self._running[digest])

    async def close(self) -> None:
        for task in (tasks := list(self._running.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _tune(self, candidates: Candidates, on_a_miss: bool) -> EngineUse:
        tuning, unwanted = tuning_spec(candidates), ""
        made: dict[str, EngineUse] = {}
        while not (winner := await self.winner(candidates)):
            if not self._leases.builds:
                unwanted = (await self._leases.await_another(tuning, unwanted)).digest
                continue
            async with self._lock:
                grant = await self._leases.acquire(
                    tuning, unwanted, lambda: not on_a_miss, lambda: None
                )
                if isinstance(grant, Published):
                    unwanted = grant.digest  # if we come round again, it was of no use
                    continue
                async with self._leases.holding(grant):
                    made = await self._build_all(candidates, on_a_miss)
                    verdict = self._verdicts[tuning.plan_digest] = await self._compare(made)
                    figures = {name: f"{each:.6g}" for name, each in verdict.seconds.items()}
                    await self._cache.publish_facts(tuning.plan_key, figures, grant)
        use = made.get(winner.backend) or await self._engine(winner, on_a_miss)
        for each in candidates:
            if each is not winner:
                self._registry.unload(each)
        return use

    async def _build_all(self, candidates: Candidates, on_a_miss: bool) -> dict[str, EngineUse]:
        """One by one, so that all but the first to need the ONNX graph find it in the cache."""
        made, failures = {}, []
        for each in candidates:
            try:
                made[each.backend] = await self._engine(each, on_a_miss)
            except BuildFailedError as error:
                failures.append(error)  # its entry shows it
        if not made:
            raise failures[0]
        return made

    async def _engine(self, spec: EngineSpec, on_a_miss: bool) -> EngineUse:
        found = await self._resolver.find(spec)
        if isinstance(found, EngineMiss):
            return await self._resolver.start_build(found, on_a_miss)
        return found

    async def _compare(self, made: dict[str, EngineUse]) -> Choice:
        """Each call takes its turn on the device, so requests go on meanwhile."""
        spec = next(iter(made.values())).spec
        example = await asyncio.to_thread(example_inputs, spec)
        inputs = {name: dict(example) for name in made}
        seconds: dict[str, list[float]] = {name: [] for name in made}
        for _ in range(1 + _ROUNDS):
            for name, use in made.items():
                seconds[name].append(await self._time(use, inputs[name]))
        verdict = _verdict({name: min(times[1:]) for name, times in seconds.items()})
        log.info("%s is fastest for %s: %s", verdict.chosen, spec, verdict.seconds)
        return verdict

    async def _time(self, use: EngineUse, inputs: dict[str, torch.Tensor]) -> float:
        assert use.engine, "every candidate can run here"
        reservation = Reservation({use.engine: "kept"}, "check", use.spec.working_bytes)
        async with reserving(self._residency, reservation):
            run = await asyncio.to_thread(use.engine.value)
            timing = partial(_seconds, run, inputs, use.spec.model.device)
            return await asyncio.wrap_future(self._device_thread.submit(timing))


def tuning_spec(candidates: Candidates) -> EngineSpec:
    first = candidates[0]
    key = {name: first.key[name] for name in _SHOWN_FIELDS} | {"backend": FASTEST}
    key["candidates"] = key_digest({each.backend: each.plan_digest for each in candidates})
    return EngineSpec(first.call, first.recipe, key)


def _verdict(seconds: dict[str, float]) -> Choice:
    return Choice(min(seconds, key=seconds.__getitem__), seconds)


def _seconds(run: Runner, inputs: dict[str, torch.Tensor], device: torch.device) -> float:
    start, outputs = Marker(device), run(inputs)
    seconds = Marker(device).seconds_since(start)
    inputs |= {name: each for name, each in outputs.items() if name.startswith(MEMO)}
    return seconds
