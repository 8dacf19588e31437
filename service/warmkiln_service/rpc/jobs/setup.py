"""Puts a replica's side of jobs together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from warmkiln_hosting.telemetry import Telemetry
from warmkiln_service.jobs.store import JobStore
from warmkiln_service.rpc.jobs.offers import Offers
from warmkiln_service.rpc.jobs.upkeep import JobUpkeep
from warmkiln_service.rpc.jobs.worker import JobWorker
from warmkiln_service.serving.replica import Replica


@asynccontextmanager
async def open_worker(
    replica: Replica, store: JobStore, telemetry: Telemetry
) -> AsyncIterator[JobWorker]:
    """It takes no job until it is started."""
    offers = Offers(replica.snapshots, store)
    upkeep = JobUpkeep(replica.snapshots.current.settings, store, offers)
    worker = JobWorker(replica, store, offers, telemetry)
    chores = asyncio.create_task(upkeep.run())
    try:
        with telemetry.collecting(upkeep):
            yield worker
    finally:
        chores.cancel()
        await worker.close()
