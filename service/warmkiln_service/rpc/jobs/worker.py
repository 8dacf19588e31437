"""Takes waiting jobs while this replica has room for them."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from warmkiln.context import Origin, working_for
from warmkiln.errors import UnavailableError
from warmkiln_hosting.background import log_failure, surviving
from warmkiln_hosting.telemetry import Telemetry
from warmkiln_service.jobs import choosing
from warmkiln_service.jobs.records import JobRecord, StoredRequest, WaitingQueue
from warmkiln_service.jobs.store import POLL_SECONDS, WAITING, JobStore, until
from warmkiln_service.jobs.table import JobTable, TakenError
from warmkiln_service.rpc.jobs.attempt import Attempt
from warmkiln_service.rpc.jobs.offers import Offers
from warmkiln_service.scheduling.shares import VirtualTimes
from warmkiln_service.serving.replica import Replica

log = logging.getLogger(__name__)

_FINISH_SECONDS, _PUT_BACK_SECONDS = 2, 5


class JobWorker:
    def __init__(
        self, replica: Replica, store: JobStore, offers: Offers, telemetry: Telemetry
    ) -> None:
        self._replica = replica
        self._store = store
        self._offers = offers
        self._telemetry = telemetry
        self._settings = replica.snapshots.current.settings
        self._running: dict[asyncio.Task[None], Attempt] = {}
        self._times = VirtualTimes()
        self._is_open = True
        self._taking: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._settings.max_running_jobs:
            self._taking = asyncio.create_task(self._take_jobs())

    def _stop_taking(self) -> None:
        self._is_open = False
        self._store.announce(WAITING)

    async def drain(self) -> None:
        """Jobs that are nearly done finish. The rest go to other replicas, if they can resume."""
        self._stop_taking()
        with suppress(TimeoutError):
            async with asyncio.timeout(min(_FINISH_SECONDS, self._settings.drain_seconds / 4)):
                await self._until_idle()
        for each in self._running.values():
            if each.checkpointer.can_resume:
                each.stop()
        await self._until_idle()

    async def _until_idle(self) -> None:
        """Once it takes no more."""
        while waits := [t for t in (self._taking, *self._running) if t and not t.done()]:
            await asyncio.wait(waits)

    async def close(self) -> None:
        """Its jobs go back to their queues. If that cannot be stored, their leases run out."""
        self._stop_taking()
        for each in self._running.values():
            each.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_PUT_BACK_SECONDS):
                await self._until_idle()
        for task in filter(None, (self._taking, *self._running)):
            task.cancel()
        await self._until_idle()

    async def _take_jobs(self) -> None:
        with self._store.news_of(WAITING) as news:
            while self._is_open:
                with surviving("taking a job"), suppress(UnavailableError):
                    if self._has_room() and await self._take_one():
                        continue
                await until(news, POLL_SECONDS)

    def _has_room(self) -> bool:
        """A job that has outlived a replica runs alone, in case it is what killed that."""
        jobs = [each.job for each in self._running.values()]
        is_full = len(jobs) >= self._settings.max_running_jobs or any(j.attempts > 1 for j in jobs)
        return not is_full and self._store.database.exists and self._store.results.is_up

    async def _take_one(self) -> bool:
        """Whether to look again at once."""
        if not (queues := await self._store.read(JobTable.queues)):
            return False
        running = (each.job.caller for each in self._running.values())
        self._times.set_busy({*running, *(each.caller for each in queues)})
        offered = await self._offers.among(queues)
        orphans = [e for e in queues if e not in offered and self._offers.is_orphan(e)]
        able = [*filter(self._has_room_for, offered), *orphans]
        is_busy = bool(self._running or self._replica.generator.admission.count)
        warm = await asyncio.to_thread(self._warm_models) if able else ()
        for queue in choosing.in_order(able, self._times.__getitem__, warm, is_busy):
            with suppress(TakenError):
                take = partial(JobTable.take, queue=queue, replica=self._settings.replica)
                job, stored = await self._store.write(take)
                self._begin(job, stored, queue in orphans)
                return sum(each.waiting for each in queues) > 1
        return False

    def _has_room_for(self, queue: WaitingQueue) -> bool:
        generator = self._replica.generator
        caller = self._replica.snapshots.current.settings.caller(queue.caller)
        return bool(
            caller
            and generator.would_admit(caller)
            and generator.admission.held[caller.name] < self._settings.max_running_jobs
            and queue.result_bytes < self._store.quota(caller).stored_bytes
        )

    def _warm_models(self) -> set[str]:
        """Those whose denoiser is in memory."""
        residents = self._replica.machine.residency.residents()[0]
        held = {(each.label.model, each.label.part) for each in residents}
        models = self._replica.snapshots.current.models
        return {each.name for each in models if (each.name, each.family.denoiser.part) in held}

    def _begin(self, job: JobRecord, stored: StoredRequest, is_orphan: bool) -> None:
        attempt = Attempt(self._replica, self._store, job, stored)
        if not self._is_open:
            attempt.stop()
        after = list(self._running) if job.attempts > 1 else []
        with working_for(Origin(stored.request_id, self._telemetry.tracer, job.caller)):
            task = asyncio.create_task(attempt.run(after, is_orphan))
        self._running[task] = attempt
        task.add_done_callback(self._ended)
        log_failure(task, f"the job {job.id}")

    def _ended(self, task: asyncio.Task[None]) -> None:
        usage = self._running.pop(task).usage
        self._times.charge(usage.caller.name, usage.caller.weight, usage.device_seconds)
        self._store.announce(WAITING)
