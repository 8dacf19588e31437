"""A replica's way to the fleet's jobs, and to news of them."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import TypeVar

from warmkiln.errors import UnavailableError
from warmkiln_hosting.background import log_failure
from warmkiln_service.config.callers import Caller
from warmkiln_service.config.jobs import FILE, SQLITE
from warmkiln_service.config.settings import Settings
from warmkiln_service.jobs.database import Database
from warmkiln_service.jobs.records import Quota
from warmkiln_service.jobs.results import Results
from warmkiln_service.jobs.table import JobTable

T = TypeVar("T")
JOBS_FOLDER = "jobs"
POLL_SECONDS = 0.25
WAITING = ""  # in place of a job's id: the news that some job waits


class JobStore:
    def __init__(self, settings: Settings, database: Database, results: Results) -> None:
        self.database = database
        self.results = results
        self._settings = settings
        self._listeners = defaultdict[str, set[asyncio.Event]](set)

    async def read(self, work: Callable[[JobTable], T]) -> T:
        now = self.database.now
        return await self.database.read(lambda db: work(JobTable(db, now, self._settings)))

    async def write(self, work: Callable[[JobTable], T]) -> T:
        now = self.database.now
        return await self.database.write(lambda db: work(JobTable(db, now, self._settings)))

    def quota(self, caller: Caller) -> Quota:
        own = caller.settings
        return Quota(
            (own and own.max_waiting_jobs) or self._settings.max_waiting_jobs,
            (own and own.max_stored_size) or self._settings.max_stored_size,
        )

    def announce(self, job_id: str) -> None:
        for each in self._listeners.get(job_id, ()):
            each.set()

    @contextmanager
    def news_of(self, job_id: str) -> Iterator[asyncio.Event]:
        """It may miss some, so poll too."""
        self._listeners[job_id].add(news := asyncio.Event())
        try:
            yield news
        finally:
            self._listeners[job_id].remove(news)
            if not self._listeners[job_id]:
                del self._listeners[job_id]


async def until(news: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await news.wait()
    news.clear()


@asynccontextmanager
async def open_job_store(settings: Settings) -> AsyncIterator[JobStore]:
    """It refuses a database that is not for this replica, but not one that is away."""
    settings.check_jobs()
    home = settings.data_dir / JOBS_FOLDER
    results_url = settings.results_store or f"{FILE}{home / 'results'}"
    is_all_at_home = not (settings.jobs_database or settings.results_store)  # it may be moved
    url = settings.jobs_database or f"{SQLITE}{home / 'jobs.db'}"
    with (
        closing(Database(url, "" if is_all_at_home else results_url)) as database,
        closing(Results(results_url)) as results,
    ):
        store = JobStore(settings, database, results)
        if database.exists or settings.jobs_database:
            with suppress(UnavailableError):
                await store.read(JobTable.time)
        listening = asyncio.create_task(database.listen(store.announce))
        log_failure(listening, "listening for jobs")
        try:
            yield store
        finally:
            listening.cancel()
            await asyncio.wait([listening])
