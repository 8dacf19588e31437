"""Seeded changes of state, on both databases, beside a plain count."""

import asyncio
import random
from collections import Counter
from contextlib import closing, suppress
from functools import partial

import pytest
from sqlalchemy import func, select

from warmkiln import FailedPreconditionError, ResourceExhaustedError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.jobs import JobSettings
from warmkiln_service.jobs import choosing
from warmkiln_service.jobs.database import Database
from warmkiln_service.jobs.records import (
    ENDED,
    Quota,
    Spent,
    StoredRequest,
    Submission,
    WaitingQueue,
)
from warmkiln_service.jobs.schema import CALLERS, JOBS, REQUESTS
from warmkiln_service.jobs.table import JobTable, TakenError

ROOMY = Quota(1000, 1 << 30)
SETTINGS = JobSettings(job_lease_seconds=10, job_retention_seconds=500)


class Jobs:
    """Its clock can be put forward."""

    def __init__(self, url):
        self.url, self.database, self.ahead = url, Database(url, "results"), 0

    async def change(self, work):
        now = self.database.now + self.ahead
        return await self.database.write(lambda db: work(JobTable(db, now, SETTINGS)))

    def __call__(self, work, **arguments):
        return asyncio.run(self.change(partial(work, **arguments)))

    def add(self, caller="a", model="m", key="", quota=ROOMY):
        new = Submission(caller, model, key, "digest", StoredRequest(b"0123456789", "", ""))
        return self(JobTable.add, new=new, quota=quota)

    def take(self):
        for queue in self(JobTable.queues):
            with suppress(TakenError):
                return self(JobTable.take, queue=queue, replica="r")[0]
        return None

    def succeed(self, job):
        ending = {"state": pb.JOB_STATE_SUCCEEDED, "outcome": b"", "size": 100}
        return self(JobTable.end, job=job, spent=Spent(1, 1), **ending)

    def lose_leases(self):
        self.ahead += SETTINGS.job_lease_seconds + 1
        return [self(JobTable.recover, job=each) for each in self(JobTable.abandoned)]


@pytest.fixture(params=["sqlite", "postgresql"])
def jobs(request, tmp_path):
    url = f"sqlite:///{tmp_path}/jobs.db"
    if request.param == "postgresql":
        url = request.getfixturevalue("postgresql").new_database()
    with closing((made := Jobs(url)).database):
        yield made


def test_sums_stay_true_and_a_job_ends_once(jobs):
    chance, added, taken, endings = random.Random(0), [], [], {}
    for _ in range(250):
        match chance.choice(
            ["add", "add", "take", "take", "end", "back", "again", "cancel", "time"]
        ):
            case "add":
                added.append(
                    jobs.add(chance.choice("ab"), chance.choice("mn"), chance.choice(["", "", "k"]))
                )
            case "take":
                taken += filter(None, [jobs.take()])
            case "end" if taken:  # also one whose lease has gone
                jobs.succeed(chance.choice(taken[-3:]))
            case "back" if taken:
                jobs(JobTable.put_back, job=chance.choice(taken[-3:]), spent=Spent())
            case "again" if taken:
                jobs(JobTable.try_again, job=chance.choice(taken[-3:]), error=b"", spent=Spent())
            case "cancel" if added:
                job = chance.choice(added)
                jobs(JobTable.cancel, caller=job.caller, job_id=job.id)
            case "time":
                jobs.ahead += 30
                jobs.lose_leases()
                for job in jobs(JobTable.expired) * 2:
                    jobs(JobTable.remove, job=job)
        rows = jobs(lambda table: table.db.execute(select(JOBS)).all())
        for row in (each for each in rows if each.state in ENDED or each.id in endings):
            assert endings.setdefault(row.id, (row.state, row.ended_at)) == (
                row.state,
                row.ended_at,
            )
    queued = [each for each in rows if each.state == pb.JOB_STATE_QUEUED]
    waiting = {(each.caller, each.model): each.waiting for each in jobs(JobTable.queues)}
    assert waiting == Counter((each.caller, each.model) for each in queued)
    for caller, *sums in jobs(lambda table: table.db.execute(select(CALLERS)).all()):
        states = Counter(each.state for each in rows if each.caller == caller)
        open_ones = states[pb.JOB_STATE_QUEUED] + states[pb.JOB_STATE_RUNNING]
        assert sums == [
            states[pb.JOB_STATE_QUEUED],
            10 * open_ones,
            100 * states[pb.JOB_STATE_SUCCEEDED],
        ]
    kept = jobs(lambda table: table.db.scalars(select(REQUESTS.c.id)).all())
    assert {*kept} == {each.id for each in rows if each.state not in ENDED}
    assert {state for state, _ in endings.values()} >= {
        pb.JOB_STATE_SUCCEEDED,
        pb.JOB_STATE_CANCELLED,
    }
    assert len(rows) < len({each.id for each in added}), "some have expired"


def test_a_lost_lease_cannot_end_the_job_and_an_ending_may_be_repeated(jobs):
    jobs.add()
    first = jobs.take()
    jobs.lose_leases()
    second = jobs.take()
    assert not jobs(JobTable.renew, job=first, progress=None)
    assert [jobs.succeed(each) for each in (first, second, second, first)] == [0, 1, 1, 0]
    job = jobs(JobTable.get, caller="a", job_id=first.id)
    assert (job.attempts, job.device_seconds, job.result_name) == (2, 1, second.result_name)


def test_a_drain_is_no_attempt_and_keeps_the_jobs_place(jobs):
    first, _ = jobs.add(), jobs.add()
    for _ in range(5):
        job = jobs.take()
        assert (job.id, job.attempts) == (first.id, 1)
        jobs(JobTable.put_back, job=job, spent=Spent())


def test_jobs_that_kill_replicas_are_given_out_ever_more_slowly_and_then_fail(jobs):
    for _ in range(20):
        jobs.add()
    other = jobs.add("b")
    started = []
    while jobs.ahead < 400:
        while job := jobs.take():
            started.append(job.id)
            if job.id == other.id:
                jobs.succeed(job)
            else:
                break
        failed = [each for each in jobs.lose_leases() if each.state == pb.JOB_STATE_FAILED]
        assert all(each.attempts == 3 for each in failed)
    assert other.id in started
    assert len(started) < 8
    jobs.ahead += 1000
    jobs.succeed(jobs.take())
    assert all(jobs.take() for _ in range(10)), "a success ends the caution"


def test_racing_replicas_make_one_job_of_a_key_and_keep_to_the_quota(jobs):
    async def race():
        with closing((other := Jobs(jobs.url)).database):
            new = [
                Submission("a", "mn"[n % 2], f"{n // 4}", "", StoredRequest(b"", "", ""))
                for n in range(32)
            ]
            adds = [partial(JobTable.add, new=each, quota=Quota(5, 1000)) for each in new]
            work = [each.change(add) for each, add in zip([jobs, other] * 16, adds, strict=True)]
            return await asyncio.gather(*work, return_exceptions=True)

    outcomes = asyncio.run(race())
    made = {
        (e.idempotency_key, e.id) for e in outcomes if not isinstance(e, ResourceExhaustedError)
    }
    assert len(made) == len(dict(made)) == 5
    assert jobs(lambda table: table.db.scalar(select(func.count()).select_from(JOBS))) == 5


def test_stored_bytes_have_a_limit_for_each_caller(jobs):
    jobs.add()
    jobs.succeed(jobs.take())
    with pytest.raises(ResourceExhaustedError, match="max_stored_size") as refusal:
        jobs.add(quota=Quota(5, 109))
    assert refusal.value.retry_after
    assert jobs.add("b", quota=Quota(5, 109)) and jobs.add(quota=Quota(5, 110))


def test_another_store_of_results_or_a_newer_format_is_refused(jobs):
    def open_with(results):
        with closing(Database(jobs.url, results)) as database:
            asyncio.run(database.read(lambda db: None))

    jobs.add()
    with pytest.raises(FailedPreconditionError, match="are in results: give that"):
        open_with("elsewhere")
    jobs(lambda table: table.db.exec_driver_sql("UPDATE warmkiln_format SET version = 2"))
    with pytest.raises(FailedPreconditionError, match="format version 2"):
        open_with("results")


def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    (file := tmp_path / "jobs.db").write_text(text := "notes " * 100)
    with pytest.raises(FailedPreconditionError, match="move it away"):
        Jobs(f"sqlite:///{file}").add()
    assert file.read_text() == text


def test_the_order_is_by_caller_and_then_for_models_in_memory():
    def order(is_busy=False, **waited):
        queues = [WaitingQueue(name[0], name[2:], 1, each, 0, 0) for name, each in waited.items()]
        ordered = choosing.in_order(queues, {"a": 0, "b": 5}.get, {"warm"}, is_busy)
        return [f"{each.caller}_{each.model}" for each in ordered]

    assert order(b_warm=90, a_cold=30, a_warm=1) == ["a_warm", "a_cold", "b_warm"]
    assert order(a_cold=90, a_warm=1, b_warm=None) == ["a_cold", "a_warm"]
    assert order(a_cold=0.1, b_warm=0.1) == ["b_warm"]
    assert order(True, a_warm=0.1, b_warm=1) == ["b_warm"]
