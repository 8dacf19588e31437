"""Every change of a job's state, each for one transaction. A lease says who may end a job."""

import secrets
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, Row, Table, bindparam, delete, func, insert, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.sql import ColumnElement

from warmkiln.errors import AbortedError, ResourceExhaustedError, to_status
from warmkiln.sizes import size_text
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.jobs import JobSettings
from warmkiln_service.jobs.database import CHANNEL
from warmkiln_service.jobs.records import (
    ENDED,
    Checkpoint,
    JobRecord,
    Quota,
    Spent,
    StoredRequest,
    Submission,
    WaitingQueue,
    new_id,
)
from warmkiln_service.jobs.schema import CALLERS, JOBS, QUEUES, REQUESTS

_DEATHS_BY_CHANCE = 1  # a machine may be taken away at any time
_LONGEST_PAUSE = 64  # in leases
_QUOTA_RETRY_SECONDS = 10
_AT_ONCE = 200
# Every change runs these two, and to build a statement takes longer than to run it.
_ADD_TO_CALLER = (
    update(CALLERS)
    .where(CALLERS.c.caller == bindparam("its_caller"))
    .values({each: each + bindparam(f"more_{each.name}") for each in CALLERS.c[1:]})
    .returning(CALLERS)
)
_ADD_TO_QUEUE = (
    update(QUEUES)
    .where(QUEUES.c.caller == bindparam("its_caller"), QUEUES.c.model == bindparam("its_model"))
    .values(waiting=QUEUES.c.waiting + bindparam("more_waiting"))
)


class TakenError(Exception):
    """Another replica was quicker. It undoes the transaction."""


@dataclass(frozen=True)
class JobTable:
    db: Connection
    now: ColumnElement[float]
    settings: JobSettings

    def get(self, caller: str, job_id: str, locks: bool = False) -> JobRecord | None:
        return self._one(locks, JOBS.c.id == job_id, JOBS.c.caller == caller, self._is_kept)

    def with_key(self, caller: str, key: str) -> JobRecord | None:
        return self._one(False, JOBS.c.caller == caller, JOBS.c.idempotency_key == key)

    def page(self, caller: str, state: int, before: str, size: int) -> list[JobRecord]:
        query = select(JOBS).where(JOBS.c.caller == caller, self._is_kept)
        query = query.where(JOBS.c.state == state) if state else query
        query = query.where(JOBS.c.id < before) if before else query
        return list(map(_record, self.db.execute(query.order_by(JOBS.c.id.desc()).limit(size))))

    def queues(self) -> list[WaitingQueue]:
        """Its cost does not grow with the number of jobs."""
        its_own = JOBS.c.caller == QUEUES.c.caller, JOBS.c.model == QUEUES.c.model
        first = self._in_turn(JOBS.c.ready_at, *its_own, QUEUES.c.paused_until <= self.now)
        query = select(
            QUEUES.c.caller,
            QUEUES.c.model,
            QUEUES.c.waiting,
            self.now - first.scalar_subquery(),
            self.now - QUEUES.c.offered_at,
            CALLERS.c.result_bytes,
        ).join_from(QUEUES, CALLERS, QUEUES.c.caller == CALLERS.c.caller)
        return [WaitingQueue(*each) for each in self.db.execute(query.where(QUEUES.c.waiting > 0))]

    def add(self, new: Submission, quota: Quota) -> JobRecord:
        """Or gives the job that has its key."""
        size = len(new.stored.request)
        adding = self._insert(JOBS).values(
            id=new_id(),
            caller=new.caller,
            model=new.model,
            state=pb.JOB_STATE_QUEUED,
            idempotency_key=new.idempotency_key or None,
            request_digest=new.request_digest,
            created_at=self.now,
            ready_at=self.now,
            request_bytes=size,
        )
        if not (row := self.db.execute(adding.returning(JOBS)).first()):
            return self.with_key(new.caller, new.idempotency_key) or self.add(new, quota)
        job = _record(row)
        self.db.execute(insert(REQUESTS).values(id=job.id, **asdict(new.stored)))
        if not self.db.scalar(select(QUEUES.c.model).where(*_is_queue_of(job))):
            self.db.execute(self._insert(CALLERS).values(caller=job.caller))
            self.db.execute(self._insert(QUEUES).values(caller=job.caller, model=job.model))
        totals = self._count(job, waiting=1, request_bytes=size, offered_at=self.now)
        _check(quota, totals.waiting, totals.request_bytes + totals.result_bytes)
        self._notify("")
        return job

    def take(self, queue: WaitingQueue, replica: str) -> tuple[JobRecord, StoredRequest]:
        """Raises TakenError."""
        its_own = JOBS.c.caller == queue.caller, JOBS.c.model == queue.model
        first = self._in_turn(JOBS.c.id, *its_own).with_for_update(skip_locked=True)
        if not (job_id := self.db.scalar(first)):
            raise TakenError
        job = self._set(
            job_id,
            state=pb.JOB_STATE_RUNNING,
            attempts=JOBS.c.attempts + 1,
            ready_at=None,
            leased_until=self.now + self.settings.job_lease_seconds,
            lease=secrets.token_hex(8),
            replica=replica,
        )
        self._count(job, waiting=-1)
        self._take_the_turn_of(job)
        columns = REQUESTS.c.request, REQUESTS.c.weights, REQUESTS.c.request_id
        stored = self.db.execute(select(*columns).where(REQUESTS.c.id == job.id)).one()
        return job, StoredRequest(*stored)

    def renew(self, job: JobRecord, progress: bytes | None) -> bool:
        """False if it has been cancelled, or given to another."""
        until = self.now + self.settings.job_lease_seconds
        held = update(JOBS).where(*_is_held(job), JOBS.c.state == pb.JOB_STATE_RUNNING)
        return bool(self.db.execute(held.values(leased_until=until, progress=progress)).rowcount)

    def save(self, job: JobRecord, checkpoint: Checkpoint | None) -> bool:
        """False if it has been cancelled, or given to another."""
        if not (now := self._one(True, *_is_held(job), JOBS.c.state == pb.JOB_STATE_RUNNING)):
            return False
        size = checkpoint.segment_bytes + checkpoint.step_cache_bytes if checkpoint else 0
        self._set(
            job.id,
            checkpoint=checkpoint.model_dump_json() if checkpoint else "",
            saved_steps=checkpoint.steps if checkpoint else 0,
            saved_bytes=size,
        )
        self._count(job, request_bytes=size - now.saved_bytes)
        return True

    def end(
        self,
        job: JobRecord,
        state: "pb.JobState.ValueType",
        outcome: bytes,
        size: int,
        spent: Spent,
    ) -> bool:
        """Whether this start ended it so. It may be called again, if an answer was lost."""
        if not (now := self._one(True, *_is_held(job))):
            return False
        if now.state == pb.JOB_STATE_RUNNING:
            self._end(now, state, outcome, size, **_adding(spent))
        elif now.state == pb.JOB_STATE_CANCELLED:
            self._set(job.id, lease="", **_adding(spent))
        return now.state in (pb.JOB_STATE_RUNNING, state)

    def put_back(
        self, job: JobRecord, spent: Spent, wait: float = 0, is_unrunnable: bool = False
    ) -> None:
        """This start does not count. With no wait it keeps its place."""
        if not (now := self._one(True, *_is_held(job))):
            return
        if now.state == pb.JOB_STATE_RUNNING:
            since = func.coalesce(JOBS.c.unrunnable_since, self.now) if is_unrunnable else None
            changes = {"attempts": now.attempts - 1, "unrunnable_since": since, **_adding(spent)}
            self._queue(now, wait, **changes)
        elif now.state == pb.JOB_STATE_CANCELLED:
            self._set(job.id, lease="", **_adding(spent))

    def try_again(self, job: JobRecord, error: bytes, spent: Spent) -> None:
        """This start counts, and the last one fails with `error`."""
        if job.attempts >= self.settings.max_job_attempts:
            self.end(job, pb.JOB_STATE_FAILED, error, 0, spent)
        elif now := self._one(True, *_is_held(job), JOBS.c.state == pb.JOB_STATE_RUNNING):
            self._queue(now, self._wait_after(now), **_adding(spent))

    def cancel(self, caller: str, job_id: str) -> JobRecord | None:
        job = self.get(caller, job_id, locks=True)
        if not job or job.state in ENDED:
            return job
        return self._end(job, pb.JOB_STATE_CANCELLED, None, 0)

    def offer(self, queue: WaitingQueue) -> None:
        self.db.execute(update(QUEUES).where(*_is_queue_of(queue)).values(offered_at=self.now))

    def abandoned(self) -> list[JobRecord]:
        late = select(JOBS).where(JOBS.c.leased_until < self.now).order_by(JOBS.c.leased_until)
        return list(map(_record, self.db.execute(late.limit(_AT_ONCE))))

    def recover(self, job: JobRecord) -> JobRecord | None:
        """From a replica that has died. None if another has seen to it."""
        if not (now := self._one(True, *_is_held(job), JOBS.c.leased_until < self.now)):
            return None
        if now.attempts < self.settings.max_job_attempts:
            now = self._queue(now, self._wait_after(now))
        else:
            error = AbortedError(
                f"the job was started {now.attempts} times, and each time its replica died or "
                "lost the database: see their logs, and ask for less if they ran out of memory"
            )
            now = self._end(now, pb.JOB_STATE_FAILED, to_status(error).SerializeToString(), 0)
        its_queue = update(QUEUES).where(*_is_queue_of(job))
        deaths = self.db.scalar(
            its_queue.values(deaths=QUEUES.c.deaths + 1).returning(QUEUES.c.deaths)
        )
        if pause := self._pause_after(deaths or 0):
            self.db.execute(its_queue.values(paused_until=self.now + pause))
        return now

    def untidy(self) -> list[JobRecord]:
        ended = select(JOBS).where(JOBS.c.untidy_since <= self.now).order_by(JOBS.c.untidy_since)
        return list(map(_record, self.db.execute(ended.limit(_AT_ONCE))))

    def mark_tidy(self, job: JobRecord) -> None:
        self.db.execute(update(JOBS).where(JOBS.c.id == job.id).values(untidy_since=None))

    def expired(self) -> list[JobRecord]:
        old = select(JOBS).where(JOBS.c.expires_at < self.now).order_by(JOBS.c.expires_at)
        return list(map(_record, self.db.execute(old.limit(_AT_ONCE))))

    def remove(self, job: JobRecord) -> None:
        if self.db.execute(delete(JOBS).where(JOBS.c.id == job.id)).rowcount:
            self._count(job, result_bytes=-job.result_bytes)

    def time(self) -> float:
        return float(self.db.execute(select(self.now)).scalar_one())

    @property
    def _is_kept(self) -> ColumnElement[bool]:
        return JOBS.c.expires_at.is_(None) | (JOBS.c.expires_at >= self.now)

    def _in_turn(self, column: Any, *conditions: ColumnElement[bool]) -> Any:
        ready = select(column).where(*conditions, JOBS.c.ready_at <= self.now)
        return ready.order_by(JOBS.c.ready_at, JOBS.c.id).limit(1)

    def _take_the_turn_of(self, job: JobRecord) -> None:
        """A queue whose jobs kill replicas gives out one now and then, until one succeeds."""
        its_own = _is_queue_of(job)
        query = select(QUEUES.c.deaths, QUEUES.c.paused_until > self.now).where(*its_own)
        deaths, is_paused = self.db.execute(query).one()
        if is_paused:
            raise TakenError
        if pause := self._pause_after(deaths):
            self.db.execute(update(QUEUES).where(*its_own).values(paused_until=self.now + pause))

    def _pause_after(self, deaths: int) -> float:
        if deaths <= _DEATHS_BY_CHANCE:
            return 0
        leases: int = 2 ** min(deaths - _DEATHS_BY_CHANCE, 10)
        return self.settings.job_lease_seconds * min(leases, _LONGEST_PAUSE)

    def _wait_after(self, job: JobRecord) -> float:
        """Time for the replicas that it may have killed to come back."""
        leases: int = 4 ** (job.attempts - 1) - 1
        return self.settings.job_lease_seconds * min(leases, _LONGEST_PAUSE)

    def _queue(self, job: JobRecord, wait: float, **changes: object) -> JobRecord:
        ready_at = self.now + wait if wait else JOBS.c.created_at
        changes |= {"ready_at": ready_at, "leased_until": None, "lease": "", "progress": None}
        queued = self._set(job.id, state=pb.JOB_STATE_QUEUED, **changes)
        self._count(job, waiting=1)
        self._notify("")
        return queued

    def _end(
        self, job: JobRecord, state: int, outcome: bytes | None, size: int, **changes: object
    ) -> JobRecord:
        changes |= dict.fromkeys(("ready_at", "leased_until", "progress", "checkpoint"))
        if job.checkpoint is not None or job.attempts > 1:
            changes |= {"untidy_since": self.now, "saved_steps": 0, "saved_bytes": 0}
        changes |= {"ended_at": self.now, "outcome": outcome}
        changes |= {"expires_at": self.now + self.settings.job_retention_seconds}
        ended = self._set(job.id, state=state, request_bytes=0, result_bytes=size, **changes)
        self.db.execute(delete(REQUESTS).where(REQUESTS.c.id == job.id))
        waiting = -(job.state == pb.JOB_STATE_QUEUED)
        well = {"deaths": 0, "paused_until": 0} if state == pb.JOB_STATE_SUCCEEDED else {}
        self._count(job, waiting, -job.request_bytes - job.saved_bytes, size, **well)
        self._notify(job.id)
        return ended

    def _count(
        self,
        job: JobRecord,
        waiting: int = 0,
        request_bytes: int = 0,
        result_bytes: int = 0,
        **of_its_queue: object,
    ) -> Row[Any]:
        """Gives its caller's sums."""
        changes = {"waiting": waiting, "request_bytes": request_bytes, "result_bytes": result_bytes}
        given = {f"more_{name}": each for name, each in changes.items()}
        given_keys = {"its_caller": job.caller, "its_model": job.model}
        totals = self.db.execute(_ADD_TO_CALLER, given | given_keys).one()
        to_queue = _ADD_TO_QUEUE.values(**of_its_queue) if of_its_queue else _ADD_TO_QUEUE
        self.db.execute(to_queue, given | given_keys)
        return totals

    def _set(self, job_id: str, **values: object) -> JobRecord:
        changing = update(JOBS).where(JOBS.c.id == job_id).values(**values)
        return _record(self.db.execute(changing.returning(JOBS)).one())

    def _one(self, locks: bool, *conditions: ColumnElement[bool]) -> JobRecord | None:
        query = select(JOBS).where(*conditions)
        row = self.db.execute(query.with_for_update() if locks else query).first()
        return _record(row) if row else None

    def _insert(self, table: Table) -> Any:
        """Unless the row is there."""
        dialect = postgresql if self.db.dialect.name == "postgresql" else sqlite
        return dialect.insert(table).on_conflict_do_nothing()

    def _notify(self, job_id: str) -> None:
        """That this job has ended, or with no id, that one is waiting."""
        if self.db.dialect.name == "postgresql":
            self.db.execute(select(func.pg_notify(CHANNEL, job_id)))


def _record(row: Row[Any]) -> JobRecord:
    return JobRecord(**row._asdict())


def _is_held(job: JobRecord) -> Collection[ColumnElement[bool]]:
    return JOBS.c.id == job.id, JOBS.c.lease == job.lease


def _is_queue_of(each: JobRecord | WaitingQueue) -> Collection[ColumnElement[bool]]:
    return QUEUES.c.caller == each.caller, QUEUES.c.model == each.model


def _adding(spent: Spent) -> dict[str, object]:
    return {name: JOBS.c[name] + value for name, value in asdict(spent).items()}


def _check(quota: Quota, waiting: int, stored_bytes: int) -> None:
    if waiting > quota.waiting:
        problem = f"max_waiting_jobs is {quota.waiting}, and that many of yours wait: cancel some"
    elif stored_bytes > quota.stored_bytes:
        problem = (
            f"max_stored_size is {size_text(quota.stored_bytes)}, and your jobs and results "
            "would pass it: cancel some"
        )
    else:
        return
    raise ResourceExhaustedError(f"{problem}, or try again later", retry_after=_QUOTA_RETRY_SECONDS)
