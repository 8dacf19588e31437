"""Which waiting jobs this replica has the caller and the model for."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from warmkiln.errors import WarmkilnError
from warmkiln_service.jobs.records import WaitingQueue
from warmkiln_service.jobs.store import JobStore
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.catalog.snapshot_manager import SnapshotManager


@dataclass(frozen=True)
class Offers:
    snapshots: SnapshotManager
    store: JobStore

    async def among(self, queues: Sequence[WaitingQueue]) -> list[WaitingQueue]:
        snapshot = self.snapshots.current
        return await asyncio.to_thread(lambda: [e for e in queues if _can_run(snapshot, e)])

    def is_orphan(self, queue: WaitingQueue) -> bool:
        """After an outage or a start, the other replicas get as long to show up."""
        patience = self.snapshots.current.settings.unrunnable_job_seconds
        up_since = self.store.database.up_since
        return bool(up_since and min(queue.unoffered, time.monotonic() - up_since) > patience)


def _can_run(snapshot: ServingSnapshot, queue: WaitingQueue) -> bool:
    if not (caller := snapshot.settings.caller(queue.caller)):
        return False
    try:
        repository = snapshot.seen_by(caller).repository
        return queue.model in repository.models.loaded or (
            queue.model not in repository.named and bool(repository.checkpoints.find(queue.model))
        )
    except WarmkilnError:
        return False
