"""The calls on jobs. Each sees only its own caller's."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from warmkiln.context import origin
from warmkiln.errors import (
    AlreadyExistsError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    WarmkilnError,
    from_status,
    quoted,
)
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.callers import Caller
from warmkiln_service.jobs.records import ENDED, ID, JobRecord, StoredRequest, Submission
from warmkiln_service.jobs.seals import unsealed
from warmkiln_service.jobs.store import POLL_SECONDS, WAITING, JobStore, until
from warmkiln_service.rpc.jobs.pinning import pinned, weights_of
from warmkiln_service.rpc.requests.checks import check_range, choice
from warmkiln_service.rpc.requests.reader import parse_request
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.generation.decoding import Room
from warmkiln_service.serving.replica import Replica

MAX_KEY_CHARACTERS = 255
_USUAL_PAGE, _LARGEST_PAGE = 100, 1000


@dataclass(frozen=True)
class JobCalls:
    replica: Replica
    store: JobStore
    caller: Caller

    async def submit(self, given: pb.SubmitJobRequest) -> pb.Job:
        name = self.caller.name
        key = given.idempotency_key
        if len(key) > MAX_KEY_CHARACTERS or not key.isprintable():
            raise InvalidArgumentError(
                f"idempotency_key must be at most {MAX_KEY_CHARACTERS} printable characters",
                field="idempotency_key",
            )
        digest = await asyncio.to_thread(_digest, given.request)
        job: JobRecord | None
        try:
            self.store.results.require()
            model, stored = await self.replica.opener.serving(partial(self._checked, given.request))
        except WarmkilnError:
            # A retry finds its job, even if the request would now be refused.
            may_exist = key and self.store.database.exists
            job = await self.store.read(lambda t: t.with_key(name, key)) if may_exist else None
            if not job:
                raise
        else:
            new = Submission(name, model, key, digest, stored)
            quota = self.store.quota(self.caller)
            job = await self.store.write(lambda table: table.add(new, quota))
            self.store.announce(WAITING)
        if job.request_digest != digest:
            raise AlreadyExistsError(
                f"the idempotency_key {quoted(key)} belongs to the job {job.id}, whose request "
                "differs: send the same request, or another key",
                field="idempotency_key",
            )
        return _message(job)

    async def get(self, job_id: str, omits_data: bool) -> pb.Job:
        return await self._with_response(await self._find(job_id), omits_data)

    async def watch(self, job_id: str, omits_data: bool) -> AsyncIterator[pb.Job]:
        silence = self.replica.snapshots.current.settings.heartbeat_seconds
        clock = asyncio.get_running_loop().time
        sent, sent_at = None, 0.0
        # PostgreSQL says when a job ends, so only its progress is polled for.
        pause = 4 * POLL_SECONDS if self.store.database.is_postgresql else POLL_SECONDS
        with self.store.news_of(job_id) as news:
            while (job := await self._find(job_id)).state not in ENDED:
                if (message := _message(job)) != sent or clock() + pause >= sent_at + silence:
                    sent, sent_at = message, clock()
                    yield message
                await until(news, pause)
        yield await self._with_response(job, omits_data)

    async def result(self, job_id: str) -> pb.GenerateResponse:
        job = await self._find(job_id)
        if job.state == pb.JOB_STATE_FAILED:
            raise from_status(_message(job).error)
        if job.state != pb.JOB_STATE_SUCCEEDED:
            state = pb.JobState.Name(job.state).removeprefix("JOB_STATE_").lower()
            raise FailedPreconditionError(f"the job is {state}, so it has no result", field="id")
        return await self._response(job)

    async def cancel(self, job_id: str) -> pb.Job:
        await self._find(job_id)
        job = await self.store.write(lambda table: table.cancel(self.caller.name, job_id))
        self.store.announce(job_id)
        return _message(job or await self._find(job_id))

    async def page(self, given: pb.ListJobsRequest) -> pb.ListJobsResponse:
        state = choice("state", given.state, {each: each for each in pb.JobState.values()})
        check_range("page_size", size := given.page_size or _USUAL_PAGE, 1, _LARGEST_PAGE)
        if (token := given.page_token) and not ID.fullmatch(token):
            raise InvalidArgumentError(
                "page_token must be the last page's next_page_token", field="page_token"
            )
        if not self.store.database.exists:
            return pb.ListJobsResponse()
        jobs = await self.store.read(
            lambda table: table.page(self.caller.name, state, token, size + 1)
        )
        return pb.ListJobsResponse(
            jobs=map(_message, jobs[:size]),
            next_page_token=jobs[size - 1].id if jobs[size:] else "",
        )

    async def _checked(self, request: pb.GenerateRequest) -> tuple[str, StoredRequest]:
        """Its model's name, and what to store."""

        def read(snapshot: ServingSnapshot, room: Room) -> tuple[str, StoredRequest]:
            job = parse_request(snapshot.seen_by(self.caller), request, 0, room).job
            data = pinned(request, job).SerializeToString()
            return job.model.name, StoredRequest(data, weights_of(job), origin().request_id)

        with self.replica.snapshots.using() as snapshot:
            return await self.replica.decoder.run(partial(read, snapshot))

    async def _find(self, job_id: str) -> JobRecord:
        name = self.caller.name
        may_exist = ID.fullmatch(job_id) and self.store.database.exists
        job = await self.store.read(lambda table: table.get(name, job_id)) if may_exist else None
        if not job:
            raise NotFoundError(
                f"unknown job {quoted(job_id)}: check its id. One that has ended is deleted after "
                "job_retention_seconds",
                field="id",
            )
        return job

    async def _with_response(self, job: JobRecord, omits_data: bool) -> pb.Job:
        message = _message(job)
        if job.state == pb.JOB_STATE_SUCCEEDED and omits_data:
            message.response.ParseFromString(job.outcome or b"")
        elif job.state == pb.JOB_STATE_SUCCEEDED:
            message.response.CopyFrom(await self._response(job))
        return message

    async def _response(self, job: JobRecord) -> pb.GenerateResponse:
        data = await self.store.results.read(job.id, job.result_name)
        if response := data and await asyncio.to_thread(unsealed, data):
            return pb.GenerateResponse.FromString(response)
        await self._find(job.id)  # it may just have expired
        raise DataLossError(
            "the job's result is missing from its store, or damaged: submit it again"
        )


def _digest(request: pb.GenerateRequest) -> str:
    return hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()


def _message(job: JobRecord) -> pb.Job:
    message = pb.Job(
        id=job.id,
        state=job.state,
        attempts=job.attempts,
        model=job.model,
        idempotency_key=job.idempotency_key or "",
        replica=job.replica,
        saved_steps=job.saved_steps,
        usage=pb.Usage(
            device_seconds=job.device_seconds, output_pixels=job.output_pixels, caller=job.caller
        ),
    )
    times = {"create_time": job.created_at, "end_time": job.ended_at, "expire_time": job.expires_at}
    for name, seconds in times.items():
        if seconds:
            getattr(message, name).FromMilliseconds(round(1000 * seconds))
    if job.progress:
        message.progress.ParseFromString(job.progress)
    if job.state == pb.JOB_STATE_FAILED:
        message.error.ParseFromString(job.outcome or b"")
    return message
