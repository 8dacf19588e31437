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
from warmkiln_service.engines.allocations import holding
from warmkiln_service.engines.cache.client import SharedCache
from warmkiln_service.engines.cache.leases import Claims, Published
from warmkiln_service.engines.entries import Missing, Use
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.registry import Registry, join
from warmkiln_service.engines.verification import example_inputs
from warmkiln_service.error_text import headline
from warmkiln_service.memory.residency import Hold, Residency
from warmkiln_service.rewrites.tuning import Choice
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.scheduling.run_ahead import Marker

log = logging.getLogger(__name__)

Entrants = Sequence[Need]  # the same work on each backend
_REMEMBERED, _ROUNDS = 4096, 3
_SHOWN_FIELDS = "component", "variant", "width", "height", "batch", "schema_version"


class Contests:
    def __init__(
        self,
        registry: Registry,
        cache: SharedCache,
        claims: Claims,
        executor: DeviceThread,
        residency: Residency,
    ) -> None:
        self._residency = residency
        self._registry = registry
        self._cache = cache
        self._claims = claims
        self._executor = executor
        self._verdicts: LRUCache[str, Choice] = LRUCache(_REMEMBERED)
        self._won: LRUCache[str, Choice] = LRUCache(_REMEMBERED)
        self._running: dict[str, asyncio.Task[Use]] = {}
        self._turn = asyncio.Lock()  # or else one contest's builds would slow another's timings

    async def winner(self, entrants: Entrants, warnings: list[str]) -> Need | None:
        if len(entrants) == 1:
            return entrants[0]
        contest = contest_of(entrants)
        if contest.plan_digest not in self._verdicts:
            found = await self._cache.lookup(contest.plan_key, warnings, follow_up=True)
            if not isinstance(found, Hit):
                return None
            seconds = {each.backend: number_in(found.manifest, each.backend) for each in entrants}
            timed = {name: each for name, each in seconds.items() if each > 0}  # the rest are NaN
            if not timed:
                return None
            self._verdicts[contest.plan_digest] = _verdict(timed)
        verdict = self._verdicts[contest.plan_digest]
        winner = next(each for each in entrants if each.backend == verdict.chosen)
        self._won[winner.plan_digest] = verdict
        return winner

    def verdict_for(self, winner: Need) -> Choice | None:
        return self._won.get(winner.plan_digest)

    def leader(self, entrants: Entrants) -> Need:
        """The one to serve from until there is a winner: it is ready, or will be first."""
        registry = self._registry
        ready = (each for each in entrants if registry.loaded(each))
        hopeful = (each for each in entrants if not registry.has_no_prospect(each))
        return next(ready, None) or next(hopeful, entrants[0])

    def hold(self, entrants: Entrants, on_a_miss: bool = False) -> asyncio.Future[Use]:
        """Start or join the contest, which goes on if the result is cancelled."""
        digest = contest_of(entrants).digest

        def ended(task: asyncio.Task[Use]) -> None:
            del self._running[digest]
            if not task.cancelled() and (error := task.exception()):
                log.warning("no backend was chosen for %s: %s", entrants[0], headline(error))

        if digest not in self._running:
            self._registry.check_room(len(self._running))
            self._running[digest] = asyncio.create_task(self._settle(entrants, on_a_miss))
            self._running[digest].add_done_callback(ended)
        return join(self._running[digest])

    async def close(self) -> None:
        for task in (tasks := list(self._running.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _settle(self, entrants: Entrants, on_a_miss: bool) -> Use:
        contest, warnings, unwanted = contest_of(entrants), list[str](), ""
        made: dict[str, Use] = {}
        while not (winner := await self.winner(entrants, warnings)):
            if not self._claims.builds:
                unwanted = (await self._claims.await_another(contest, unwanted, warnings)).digest
                continue
            async with self._turn:
                claim = await self._claims.claim(
                    contest, unwanted, lambda: not on_a_miss, lambda: None, warnings
                )
                if isinstance(claim, Published):
                    unwanted = claim.digest  # if we come round again, it was of no use
                    continue
                async with self._claims.holding(claim):
                    made = await self._field(entrants, on_a_miss)
                    verdict = self._verdicts[contest.plan_digest] = await self._race(made)
                    figures = {name: f"{each:.6g}" for name, each in verdict.seconds.items()}
                    await self._cache.publish_facts(contest.plan_key, figures, claim, warnings)
        use = made.get(winner.backend) or await self._engine(winner, on_a_miss)
        for each in entrants:
            if each is not winner:
                self._registry.unload(each)
        return use

    async def _field(self, entrants: Entrants, on_a_miss: bool) -> dict[str, Use]:
        """One by one, so that all but the first to need the ONNX graph find it in the cache."""
        made, failures = {}, []
        for each in entrants:
            try:
                made[each.backend] = await self._engine(each, on_a_miss)
            except BuildFailedError as error:
                failures.append(error)  # its record shows it
        if not made:
            raise failures[0]
        return made

    async def _engine(self, need: Need, on_a_miss: bool) -> Use:
        found = await self._registry.find(need)
        if isinstance(found, Missing):
            return await self._registry.start_build(found, on_a_miss)
        return found

    async def _race(self, made: dict[str, Use]) -> Choice:
        """Each call takes its turn on the device, so requests go on meanwhile."""
        need = next(iter(made.values())).need
        example = await asyncio.to_thread(example_inputs, need)
        inputs = {name: dict(example) for name in made}
        seconds: dict[str, list[float]] = {name: [] for name in made}
        for _ in range(1 + _ROUNDS):
            for name, use in made.items():
                seconds[name].append(await self._time(use, inputs[name]))
        verdict = _verdict({name: min(times[1:]) for name, times in seconds.items()})
        log.info("%s is fastest for %s: %s", verdict.chosen, need, verdict.seconds)
        return verdict

    async def _time(self, use: Use, inputs: dict[str, torch.Tensor]) -> float:
        assert use.engine, "every entrant can run here"
        hold = Hold({use.engine: "kept"}, "check", use.need.working_bytes)
        async with holding(self._residency, hold):
            run = await asyncio.to_thread(use.engine.value)
            timing = partial(_seconds, run, inputs, use.need.model.device)
            return await asyncio.wrap_future(self._executor.submit(timing))


def contest_of(entrants: Entrants) -> Need:
    first = entrants[0]
    key = {name: first.plan_key[name] for name in _SHOWN_FIELDS} | {"backend": FASTEST}
    key["entrants"] = key_digest({each.backend: each.plan_digest for each in entrants})
    return Need(first.call, first.recipe, key)


def _verdict(seconds: dict[str, float]) -> Choice:
    return Choice(min(seconds, key=seconds.__getitem__), seconds)


def _seconds(run: Runner, inputs: dict[str, torch.Tensor], device: torch.device) -> float:
    start, outputs = Marker(device), run(inputs)
    seconds = Marker(device).seconds_since(start)
    inputs |= {name: each for name, each in outputs.items() if name.startswith(MEMO)}
    return seconds
