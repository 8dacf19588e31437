"""What every replica does for the fleet's jobs now and then."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial

from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmkiln.errors import UnavailableError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_hosting.background import surviving
from warmkiln_hosting.logs import fields
from warmkiln_service.config.settings import Settings
from warmkiln_service.jobs.store import WAITING, JobStore
from warmkiln_service.jobs.table import JobTable
from warmkiln_service.rpc.jobs.offers import Offers

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 2


class JobUpkeep(Collector):
    def __init__(self, settings: Settings, store: JobStore, offers: Offers) -> None:
        self._settings = settings
        self._store = store
        self._offers = offers
        self._waiting = Counter[str]()  # by caller

    async def run(self) -> None:
        """Without end. The chores do not wait for each other, as either store may hang."""
        chores = self._probe, self._recover, self._offer, self._tidy, self._expire, self._erase
        await asyncio.gather(*map(self._repeat, chores))

    def collect(self) -> Iterator[Metric]:
        waiting = GaugeMetricFamily(
            "warmkiln_jobs_waiting", "The whole fleet's queued jobs", labels=["caller"]
        )
        counts = self._waiting
        for caller in sorted({*counts, *(self._offers.snapshots.current.settings.callers or [""])}):
            waiting.add_metric([caller], counts[caller])
        yield waiting
        is_up = self._store.database.is_up and self._store.results.is_up
        yield GaugeMetricFamily("warmkiln_jobs_up", "0 while either of their stores is away", is_up)

    async def _repeat(self, chore: Callable[[], Awaitable[None]]) -> None:
        settings = self._settings
        shortest = min(settings.job_lease_seconds, settings.unrunnable_job_seconds)
        while True:
            with surviving("the upkeep of jobs"), suppress(UnavailableError):
                if self._store.database.exists:
                    await chore()
            await asyncio.sleep(min(_LONGEST_PAUSE_SECONDS, shortest / 4))

    async def _probe(self) -> None:
        await self._store.results.probe()

    async def _erase(self) -> None:
        await self._store.database.erase_deleted()

    async def _recover(self) -> None:
        abandoned = await self._store.read(JobTable.abandoned)
        # After an outage, replicas that are alive get a whole lease's time to say so.
        up_since = self._store.database.up_since
        if not up_since or time.monotonic() - up_since < self._settings.job_lease_seconds:
            return
        for job in abandoned:
            if now := await self._store.write(partial(JobTable.recover, job=job)):
                facts = {"job": job.id, "caller": job.caller, "attempts": job.attempts}
                log.warning("the replica %s has lost a job", job.replica, extra=fields(**facts))
                if now.state == pb.JOB_STATE_FAILED:
                    log.info("job ended", extra=fields(state="failed", **facts))
                self._store.announce(job.id)
                self._store.announce(WAITING)

    async def _offer(self) -> None:
        queues = await self._store.read(JobTable.queues)
        self._waiting = sum((Counter({e.caller: e.waiting}) for e in queues), Counter[str]())
        stale = [e for e in queues if e.unoffered > self._settings.unrunnable_job_seconds / 4]
        if stale and self._settings.max_running_jobs:
            for queue in await self._offers.among(stale):
                await self._store.write(partial(JobTable.offer, queue=queue))

    async def _tidy(self) -> None:
        for job in await self._store.read(JobTable.untidy):
            await self._store.results.clear(job.id, but=job.result_name)
            await self._store.write(partial(JobTable.mark_tidy, job=job))

    async def _expire(self) -> None:
        while expired := await self._store.read(JobTable.expired):
            for job in expired:
                await self._store.results.clear(job.id)  # first, or a crash would leave them
                await self._store.write(partial(JobTable.remove, job=job))
