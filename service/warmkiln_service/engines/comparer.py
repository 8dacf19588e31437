"""One replica times engines that do the same work, and the fleet takes its word.

They differ in their backend, for `fastest`, or in their precision, for `auto` on a CPU with bf16.
"""

import asyncio
import logging
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from cachetools import LRUCache

from warmkiln.cache_client import Hit
from warmkiln.errors import BuildFailedError
from warmkiln.manifests import key_digest, number_in
from warmkiln_hosting.background import log_failure
from warmkiln_hosting.error_text import headline
from warmkiln_hosting.tasks import join
from warmkiln_service.backends import FASTEST
from warmkiln_service.backends.base import MEMO, Runner
from warmkiln_service.engines.build.queue import BuildQueue
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.cache.leases import BuildLeases, Published
from warmkiln_service.engines.entries import EngineMiss, EngineUse
from warmkiln_service.engines.keys.spec import ANY_SHAPE, EngineSpec
from warmkiln_service.engines.loading.allocations import reserving
from warmkiln_service.engines.loading.verification import block_calls, example_inputs
from warmkiln_service.engines.registry import EngineRegistry
from warmkiln_service.engines.resolver import EngineResolver
from warmkiln_service.engines.warnings import collect_warnings
from warmkiln_service.memory.residency import Reservation, Residency
from warmkiln_service.rewrites.tuning import Choice
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.scheduling.run_ahead import Marker

log = logging.getLogger(__name__)

_REMEMBERED, _ROUNDS = 4096, 3
_SHOWN_FIELDS = "component", "variant", "width", "height", "batch", "schema_version"
_PRECISION = "precision"
_WORTH_ROUNDING = 1.15  # how many times as fast bf16 must be
# A precision is chosen once for a component, and holds for all its shapes and variants.
_OF_ONE_PLAN = (
    *("precision", "inputs", "rewrites", "rewrite_code"),
    *("free_sizes", "loras", "weights_hash", "frames"),
)


@dataclass(frozen=True)
class Contest:
    """Engines that do the same work."""

    field: str  # the one of their keys by which they are told apart
    specs: tuple[EngineSpec, ...]

    @property
    def by_name(self) -> dict[str, EngineSpec]:
        return {each.key[self.field]: each for each in self.specs}

    @cached_property
    def record(self) -> EngineSpec:
        """The cache holds their timings as if those were this one's plan."""
        first = self.specs[0]
        if self.field == _PRECISION:
            key = {name: each for name, each in first.plan_key.items() if name not in _OF_ONE_PLAN}
            key |= {**ANY_SHAPE, "backend": _PRECISION, "candidates": first.backend}
        else:
            key = {name: first.sized_key[name] for name in _SHOWN_FIELDS} | {"backend": FASTEST}
            key["candidates"] = key_digest({each.backend: each.plan_digest for each in self.specs})
        return EngineSpec(first.call, first.recipe, key)


class EngineComparer:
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
        self._registry = registry
        self._resolver = resolver
        self._queue = queue
        self._cache = cache
        self._leases = leases
        self._device_thread = device_thread
        self._verdicts: LRUCache[str, Choice] = LRUCache(_REMEMBERED)
        self._won: LRUCache[tuple[str, str], Choice] = LRUCache(_REMEMBERED)
        self._running: dict[str, asyncio.Task[EngineUse]] = {}
        self._lock = asyncio.Lock()  # one comparison's builds would slow another's timings

    async def winner(self, contest: Contest) -> EngineSpec | None:
        """None if the fleet has not timed them yet."""
        record = contest.record
        named = contest.by_name
        if record.plan_digest not in self._verdicts:
            found = await self._cache.lookup(record.plan_key, follow_up=True)
            if not isinstance(found, Hit):
                return None
            seconds = {name: number_in(found.manifest, name) for name in named}
            timed = {name: each for name, each in seconds.items() if each > 0}  # the rest are NaN
            if not timed:
                return None
            self._verdicts[record.plan_digest] = _verdict(timed)
        verdict = self._verdicts[record.plan_digest]
        self._won[named[verdict.chosen].plan_digest, contest.field] = verdict
        return named[verdict.chosen]

    def verdicts_for(self, winner: EngineSpec) -> dict[str, Choice]:
        """By what was chosen."""
        found = {
            each: self._won.get((winner.plan_digest, each)) for each in (_PRECISION, "backend")
        }
        return {name: each for name, each in found.items() if each}

    def time(self, contest: Contest, on_a_miss: bool = False) -> asyncio.Future[EngineUse]:
        """Start or join the comparison, which goes on if the result is cancelled."""
        digest = contest.record.plan_digest

        def ended(task: asyncio.Task[EngineUse]) -> None:
            del self._running[digest]
            if not task.cancelled() and (error := task.exception()):
                subject = contest.specs[0]
                log.warning("no %s was chosen for %s: %s", contest.field, subject, headline(error))

        async def run() -> EngineUse:
            with collect_warnings():  # it may outlive the call that started it
                return await self._run(contest, on_a_miss)

        if digest not in self._running:
            self._queue.check_room(len(self._running))
            self._running[digest] = asyncio.create_task(run())
            self._running[digest].add_done_callback(ended)
            log_failure(self._running[digest], "comparing engines")
        return join(self._running[digest])

    async def close(self) -> None:
        for task in (tasks := list(self._running.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, contest: Contest, on_a_miss: bool) -> EngineUse:
        record = contest.record
        unwanted = ""
        made: dict[str, EngineUse] = {}
        while not (winner := await self.winner(contest)):
            if not self._leases.builds:
                unwanted = (await self._leases.await_another(record, unwanted)).digest
                continue
            async with self._lock:
                grant = await self._leases.acquire(
                    record, unwanted, lambda: not on_a_miss, lambda: None
                )
                if isinstance(grant, Published):
                    unwanted = grant.digest  # if we come round again, it was of no use
                    continue
                async with self._leases.holding(grant):
                    made = await self._build_all(contest, on_a_miss)
                    verdict = self._verdicts[record.plan_digest] = await self._compare(made)
                    figures = {name: f"{each:.6g}" for name, each in verdict.seconds.items()}
                    await self._cache.publish_facts(record.plan_key, figures, grant)
        use = made.get(winner.key[contest.field]) or await self._engine(winner, on_a_miss)
        for each in contest.specs:
            if each is not winner:
                self._registry.unload(each)
        return use

    async def _build_all(self, contest: Contest, on_a_miss: bool) -> dict[str, EngineUse]:
        """One by one, so that all but the first to need the ONNX graph find it in the cache."""
        made = {}
        failures = []
        for name, each in contest.by_name.items():
            try:
                made[name] = await self._engine(each, on_a_miss)
            except BuildFailedError as error:
                failures.append(error)  # its entry shows it
        if not made:
            raise failures[0]
        return made

    async def _engine(self, spec: EngineSpec, on_a_miss: bool) -> EngineUse:
        found = await self._resolver.find(spec)
        if isinstance(found, EngineMiss):
            found = await self._resolver.start_build(found, on_a_miss)
        return replace(found, spec=spec)  # a loaded one may have been asked for at another size

    async def _compare(self, made: dict[str, EngineUse]) -> Choice:
        """Each call takes its turn on the device, so requests go on meanwhile."""
        spec = next(iter(made.values())).spec
        by_blocks = all(each.spec.blocks for each in made.values())  # a whole step may take minutes
        example = {} if by_blocks else await asyncio.to_thread(example_inputs, spec)
        inputs = {name: dict(example) for name in made}
        seconds: dict[str, list[float]] = {name: [] for name in made}
        for _ in range(1 + _ROUNDS):
            for name, use in made.items():
                seconds[name].append(await self._time_a_call(use, inputs[name]))
        verdict = _verdict({name: min(times[1:]) for name, times in seconds.items()})
        log.info("%s is fastest for %s: %s", verdict.chosen, spec, verdict.seconds)
        return verdict

    async def _time_a_call(self, use: EngineUse, inputs: dict[str, torch.Tensor]) -> float:
        assert use.engine, "every candidate can run here"
        reservation = Reservation({use.engine: "kept"}, "check", use.spec.working_bytes)
        async with reserving(self._residency, reservation):
            run = await asyncio.to_thread(use.engine.value)
            timing = partial(_seconds, use.spec, run, inputs)
            return await asyncio.wrap_future(self._device_thread.submit(timing))


def _verdict(seconds: dict[str, float]) -> Choice:
    costs = {n: each * (_WORTH_ROUNDING if n == "bf16" else 1) for n, each in seconds.items()}
    return Choice(min(costs, key=costs.__getitem__), seconds)


def _seconds(spec: EngineSpec, run: Runner, inputs: dict[str, torch.Tensor]) -> float:
    """With no inputs, of one block of each kind."""
    calls = [partial(run, inputs)] if inputs else block_calls(spec, run)
    start = Marker(spec.model.device)
    outputs = [call() for call in calls]
    seconds = Marker(spec.model.device).seconds_since(start)
    inputs |= {name: each for name, each in outputs[0].items() if name.startswith(MEMO)}
    return seconds
