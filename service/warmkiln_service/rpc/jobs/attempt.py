"""One start of a job: it is drawn while its lease is kept, and what came of it is stored."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TypeVar

from warmkiln.errors import (
    FailedPreconditionError,
    ResourceExhaustedError,
    UnavailableError,
    WarmkilnError,
    to_status,
)
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_hosting.background import log_failure
from warmkiln_hosting.guard import typed
from warmkiln_hosting.logs import fields
from warmkiln_service.config.callers import Caller
from warmkiln_service.jobs.records import JobRecord, Spent, StoredRequest
from warmkiln_service.jobs.seals import sealed
from warmkiln_service.jobs.store import JobStore, until
from warmkiln_service.jobs.table import JobTable
from warmkiln_service.rpc import replies
from warmkiln_service.rpc.jobs.checkpoints import Checkpointer
from warmkiln_service.rpc.jobs.pinning import weights_of
from warmkiln_service.rpc.responder import Responder
from warmkiln_service.serving.events import Event, Step
from warmkiln_service.serving.generation.generator import ParsedRequest
from warmkiln_service.serving.generation.journal import ReplayError
from warmkiln_service.serving.generation.usage import Usage
from warmkiln_service.serving.replica import Replica

log = logging.getLogger(__name__)

T = TypeVar("T")
_RENEWAL_SECONDS = 1  # it brings its progress too, and the news of a cancellation
_RETRY_SECONDS = 0.5
_LAST_CALL_SECONDS = 3  # for the call on the device, after which its usage is known


class Attempt:
    def __init__(
        self, replica: Replica, store: JobStore, job: JobRecord, stored: StoredRequest
    ) -> None:
        self.job = job
        self._settings = replica.snapshots.current.settings
        self._is_known = bool(caller := self._settings.caller(job.caller))
        self.usage = Usage(caller or Caller(job.caller))
        self._replica = replica
        self._store = store
        self._stored = stored
        self.checkpointer = Checkpointer(store, job)
        self._progress: bytes | None = None
        self._is_read = False
        self._drawing: asyncio.Task[pb.GenerateResponse] | None = None
        self._is_stopped = False

    def stop(self) -> None:
        """The job goes back to its queue with its progress, unless it is drawn already."""
        self._is_stopped = True
        if self._drawing:
            self._drawing.cancel()

    async def run(self, after: Collection[asyncio.Task[None]], is_orphan: bool) -> None:
        """It waits for `after`. No replica has offered to run an orphan for a long time."""
        self._drawing = drawing = asyncio.create_task(self._draw(after))
        if self._is_stopped:
            drawing.cancel()
        renewing = asyncio.create_task(self._renew())
        saving = asyncio.create_task(self.checkpointer.save_every(self._settings.job_save_seconds))
        log_failure(saving, "saving a job's progress")
        try:
            await asyncio.wait([drawing])
            if drawing.cancelled():
                await self._hand_over(is_held=not renewing.done())
            elif isinstance(error := drawing.exception(), WarmkilnError):
                await self._fail(error, is_orphan)
            else:
                await self._succeed(drawing.result())
        finally:
            drawing.cancel()
            renewing.cancel()
            saving.cancel()
            self._store.announce(self.job.id)

    @property
    def _spent(self) -> Spent:
        return Spent(self.usage.device_seconds, self.usage.output_pixels)

    async def _draw(self, after: Collection[asyncio.Task[None]]) -> pb.GenerateResponse:
        if after:
            await asyncio.wait(after)
        with typed(f"the job {self.job.id}"):
            if not self._is_known:
                raise FailedPreconditionError("its caller is no longer configured")
            request = pb.GenerateRequest.FromString(self._stored.request)
            responder = Responder(self._replica)
            return await responder.respond(request, self.usage, self._note, checked=self._checked)

    def _checked(self, parsed: ParsedRequest) -> ParsedRequest:
        if weights_of(parsed.job) != self._stored.weights:
            raise FailedPreconditionError(
                "the job's model or one of its add-ons has other weights than when it was "
                "submitted: submit it again"
            )
        self._is_read = True
        return replace(parsed, journal=self.checkpointer.journal_for(parsed.job))

    def _note(self, event: Event) -> None:
        if isinstance(event, Step):
            self._progress = pb.GenerateStreamResponse.Step(**asdict(event)).SerializeToString()

    async def _renew(self) -> None:
        pause = min(_RENEWAL_SECONDS, self._settings.job_lease_seconds / 4)
        with self._store.news_of(self.job.id) as news:
            while True:
                await until(news, pause)
                # While the database is away no other replica can take the job, so it goes on.
                with suppress(UnavailableError):
                    if not await self._store.write(lambda t: t.renew(self.job, self._progress)):
                        return self.stop()

    async def _hand_over(self, is_held: bool) -> None:
        """It saves before the step under way has ended, in case the machine goes first."""
        if is_held:
            with suppress(UnavailableError):
                await self.checkpointer.save()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_CALL_SECONDS if is_held else None):
                await self.usage.settled()
        if is_held:
            with suppress(UnavailableError):
                await self.checkpointer.save()
        await self._persist(lambda table: table.put_back(self.job, self._spent))

    async def _succeed(self, response: pb.GenerateResponse) -> None:
        job = self.job
        results = self._store.results
        data = await asyncio.to_thread(lambda: sealed(response.SerializeToString()))
        await _persistently(lambda: results.write(job.id, job.result_name, data))
        summary = replies.without_data(response).SerializeToString()
        if not await self._end(pb.JOB_STATE_SUCCEEDED, summary, len(data)):
            await _persistently(lambda: results.delete(job.id, job.result_name))

    async def _fail(self, error: WarmkilnError, is_orphan: bool) -> None:
        job = self.job
        spent = self._spent
        status = to_status(error).SerializeToString()
        if isinstance(error, ReplayError):
            self.checkpointer.report_loss(str(error))
            await self._persist(lambda table: table.save(job, None))
            await self._persist(lambda table: table.put_back(job, spent))
        elif isinstance(error, UnavailableError) and not self._store.results.is_up:
            await self._persist(lambda table: table.put_back(job, spent, _RETRY_SECONDS))
        elif type(error) in (WarmkilnError, UnavailableError):  # the fault may be this replica's
            await self._persist(lambda table: table.try_again(job, status, spent))
        elif isinstance(error, ResourceExhaustedError) and error.retry_after:  # of this replica
            await self._persist(lambda table: table.put_back(job, spent, _RETRY_SECONDS))
        elif not (self._is_read or is_orphan) and (wait := await self._wait_for_another()):
            # The replica that accepted it could read it, so this one's files or settings differ.
            await self._persist(lambda table: table.put_back(job, spent, wait, is_unrunnable=True))
        else:
            await self._end(pb.JOB_STATE_FAILED, status, 0)

    async def _wait_for_another(self) -> float:
        """Zero if its time is up. It is random, so that each replica gets to try, and it grows."""
        now = await _persistently(lambda: self._store.read(JobTable.time))
        waited = now - (self.job.unrunnable_since or now)
        left = max(0, self._settings.unrunnable_job_seconds - waited)
        return min(left, random.uniform(_RETRY_SECONDS, 1 + waited / 4))

    async def _end(self, state: "pb.JobState.ValueType", outcome: bytes, size: int) -> bool:
        job = self.job
        if has_ended := await self._persist(
            lambda t: t.end(job, state, outcome, size, self._spent)
        ):
            name = pb.JobState.Name(state).removeprefix("JOB_STATE_").lower()
            log.info("job ended", extra=fields(job=job.id, state=name, attempts=job.attempts))
        return has_ended

    async def _persist(self, work: Callable[[JobTable], T]) -> T:
        return await _persistently(lambda: self._store.write(work))


async def _persistently(call: Callable[[], Awaitable[T]]) -> T:
    """Work that is done is not thrown away for an outage."""
    while True:
        with suppress(UnavailableError):
            return await call()
        await asyncio.sleep(_RETRY_SECONDS)
