"""A running job's saved progress: files in the store of results, and a list of them in its row."""

import asyncio
import logging
import secrets
from contextlib import suppress
from functools import partial

from pydantic import ValidationError

from warmkiln.errors import UnavailableError
from warmkiln_hosting.logs import fields
from warmkiln_service.jobs.records import Checkpoint, JobRecord
from warmkiln_service.jobs.seals import sealed, unsealed
from warmkiln_service.jobs.store import JobStore
from warmkiln_service.jobs.table import JobTable
from warmkiln_service.pipeline.job import Job
from warmkiln_service.rpc.jobs.pinning import run_of
from warmkiln_service.serving.generation.journal import Journal, ReplayError, SavedSteps

log = logging.getLogger(__name__)


class Checkpointer:
    def __init__(self, store: JobStore, job: JobRecord) -> None:
        self._store = store
        self._job = job
        self._loop = asyncio.get_running_loop()
        self._saving = asyncio.Lock()
        self._journal: Journal | None = None
        self._saved = Checkpoint(run="")

    @property
    def can_resume(self) -> bool:
        """A job that has not begun has nothing to lose."""
        return not self._journal or self._journal.is_recording

    def journal_for(self, job: Job) -> Journal:
        """It goes on from what is saved, if that is of the same run."""
        run = run_of(job)
        self._saved = Checkpoint(run=run)
        steps = None
        if (found := self._stored()) and found.run == run:
            self._saved = found
            segments = map(self._read, found.segments)
            steps = SavedSteps(found.steps, segments, partial(self._read, found.step_cache))
            log.info("job resumed", extra=fields(job=self._job.id, steps=found.steps))
        elif self._job.checkpoint:
            self.report_loss("it is of other weights, settings or versions")
        self._journal = Journal(job, steps)
        return self._journal

    def report_loss(self, cause: str) -> None:
        log.warning(
            "the job starts again, without its saved progress: %s",
            cause,
            extra=fields(job=self._job.id),
        )

    async def save(self) -> None:
        """It raises UnavailableError, and the next call then saves these steps too."""
        async with self._saving:
            journal = self._journal
            if not (journal and (new := await asyncio.to_thread(journal.unsaved))):
                return
            old = self._saved
            names = [f"{kind}-{secrets.token_hex(8)}" for kind in ("steps", "step-cache")]
            for name, data in zip(names, (new.segment, new.step_cache), strict=True):
                stored = await asyncio.to_thread(sealed, data)
                await self._store.results.write(self._job.id, name, stored)
            saved = Checkpoint(
                run=old.run,
                steps=old.steps + new.count,
                segments=(*old.segments, names[0]),
                segment_bytes=old.segment_bytes + len(new.segment),
                step_cache=names[1],
                step_cache_bytes=len(new.step_cache),
            )
            unused = names
            if await self._store.write(partial(JobTable.save, job=self._job, checkpoint=saved)):
                self._saved = saved
                journal.mark_saved(new.count)
                unused = [old.step_cache]
            for name in filter(None, unused):
                await self._store.results.delete(self._job.id, name)

    async def save_every(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            with suppress(UnavailableError):
                await self.save()

    def _stored(self) -> Checkpoint | None:
        with suppress(ValidationError):
            return Checkpoint.model_validate_json(self._job.checkpoint or "")
        return None

    def _read(self, name: str) -> bytes:
        """On the request's thread."""
        reading = self._store.results.read(self._job.id, name)
        stored = asyncio.run_coroutine_threadsafe(reading, self._loop).result()
        if not (data := stored and unsealed(stored)):
            raise ReplayError(f"its file {name} is missing or damaged")
        return data
