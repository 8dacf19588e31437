"""Jobs on real servers, with the default database."""

from contextlib import contextmanager

import pytest

from tests.support import checkpoints
from tests.support.gates import StepGate
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import eventually, free_address, inference_server, metric
from tests.support.zoo import photo
from warmkiln import (
    AlreadyExistsError,
    Client,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    WarmkilnError,
    cli,
)
from warmkiln.v1 import inference_pb2 as pb

SMALL = {"steps": 2, "width": 32, "height": 32}


@pytest.fixture
def gate(monkeypatch):
    return StepGate(monkeypatch)


@pytest.fixture
def start(tmp_path):
    @contextmanager
    def start(**changes):
        settings = {"backend": "eager", "job_lease_seconds": 4} | changes
        with inference_server(tmp_path, **settings) as address, Client(address, retries=0) as kiln:
            yield kiln

    return start


def stored(home):
    return b"".join(each.read_bytes() for each in (home / "jobs").rglob("*") if each.is_file())


def test_a_job_outlives_its_server_and_leaves_only_its_result(start, tmp_path, capsys):
    asked = {"prompt": "a red circle zebrawood", "init_image": photo(), **SMALL, "steps": 4}
    with start(max_running_jobs=0, metrics_listen=(pages := free_address())) as kiln:
        assert list(kiln.list_jobs()) == []
        assert not (tmp_path / "jobs").exists()
        job = kiln.submit_job(**asked, idempotency_key="one")
        assert (job.state, job.model, job.attempts) == (pb.JOB_STATE_QUEUED, "demo", 0)
        eventually(lambda: metric(pages, "warmkiln_jobs_waiting") == 1)
        assert b"zebrawood" in stored(tmp_path)
    with start(metrics_listen=pages) as kiln:
        result = kiln.wait_for_job(job.id)
        seed = result.seeds[0]
        assert psnr(result.images[0], kiln.generate(**asked, seed=seed).images[0]) >= EQUAL_DB
        assert psnr(result.images[0], kiln.generate(**asked, seed=seed + 1).images[0]) < EQUAL_DB
        eventually(lambda: b"zebrawood" not in stored(tmp_path))
        eventually(lambda: metric(pages, "warmkiln_jobs_waiting") == 0)
    assert not cli.main(["prune", f"--data-dir={tmp_path}"])
    with start() as kiln:
        again = kiln.submit_job(**asked, idempotency_key="one")
        assert (again.id, again.state, again.attempts) == (job.id, pb.JOB_STATE_SUCCEEDED, 1)
        assert again.usage == result.usage
        assert again.expire_time.seconds - again.end_time.seconds == 86_400
        assert kiln.download_job(job.id).files == result.files
        whole = kiln._stub.GetJob(pb.GetJobRequest(id=job.id)).response
        assert whole.images[0].data == result.files[0]
        with pytest.raises(AlreadyExistsError, match=job.id):
            kiln.submit_job(**asked | {"steps": 3}, idempotency_key="one")
        (file,) = (tmp_path / "jobs/results").glob("*/*")
        file.write_bytes(file.read_bytes().replace(b"IDAT", b"IDAX"))
        with pytest.raises(DataLossError):
            kiln.download_job(job.id)


def test_bad_input_is_refused_when_it_is_submitted(start):
    with start(max_running_jobs=0, max_waiting_jobs=2) as kiln:
        for fields, kind, field in (
            ({"width": 33}, InvalidArgumentError, "width"),
            ({"model": "none"}, NotFoundError, "model"),
            ({"idempotency_key": "a\0b"}, InvalidArgumentError, "idempotency_key"),
            ({"idempotency_key": "a" * 256}, InvalidArgumentError, "idempotency_key"),
        ):
            with pytest.raises(kind) as refusal:
                kiln.submit_job("a", **fields)
            assert refusal.value.field == field
        first, second = (kiln.submit_job("a") for _ in range(2))
        with pytest.raises(ResourceExhaustedError, match="max_waiting_jobs is 2"):
            kiln.submit_job("a")
        for job_id in ("", "../jobs.db", "a\0", "0" * 32):
            with pytest.raises(NotFoundError):
                kiln.get_job(job_id)
        assert kiln.cancel_job(first.id).state == pb.JOB_STATE_CANCELLED
        third = kiln.submit_job("a")
        assert [each.id for each in kiln.list_jobs(page_size=2)] == [third.id, second.id, first.id]
        assert [each.id for each in kiln.list_jobs("cancelled")] == [first.id]


def test_a_running_job_shows_progress_and_is_stopped_by_a_cancel_on_another_replica(start, gate):
    with start(replica="runs") as runs, start(max_running_jobs=0) as other:
        job = other.submit_job("held", **SMALL)
        eventually(lambda: other.get_job(job.id).progress.step == 1)
        assert other.get_job(job.id).replica == "runs"
        assert other.cancel_job(job.id).state == pb.JOB_STATE_CANCELLED
        eventually(lambda: runs.get_job(job.id).usage.device_seconds)
        assert gate.steps == [("held", 1)]
        assert runs.get_job(job.id).state == pb.JOB_STATE_CANCELLED


def test_a_server_that_stops_puts_its_job_back_uncounted(start, gate):
    with start() as kiln:
        job = kiln.submit_job("held", **SMALL)
        eventually(lambda: gate.waiting)
    gate.open.set()
    with start() as kiln:
        ended = kiln.watch_job(job.id)
    assert (ended.state, ended.attempts) == (pb.JOB_STATE_SUCCEEDED, 1)
    assert ended.usage.device_seconds > ended.response.usage.device_seconds


def test_a_requests_own_fault_fails_at_once_and_ours_is_tried_again(start, gate):
    with start(max_job_attempts=2) as kiln:
        for gate.fault, kind, attempts in (
            (FailedPreconditionError("no good", field="steps"), FailedPreconditionError, 1),
            (RuntimeError("/a/private/path"), WarmkilnError, 2),
        ):
            job = kiln.submit_job("faulty", **SMALL)
            with pytest.raises(WarmkilnError) as failure:
                kiln.wait_for_job(job.id)
            assert (type(failure.value), kiln.get_job(job.id).attempts) == (kind, attempts)
        assert "incident" in str(failure.value) and "private" not in str(failure.value)


@pytest.mark.slow
def test_a_job_runs_only_on_its_own_weights_and_fails_if_no_replica_has_them(start, demo_copy):
    tuned = checkpoints.fine_tune(demo_copy) or demo_copy
    old, new = ({"models": {"a": str(each)}} for each in ("demo", tuned))
    with start(max_running_jobs=0, models={"a": "demo", "gone": "demo"}) as front:
        job = front.submit_job("a", **SMALL)
        with start(**new, replica="new"):
            eventually(lambda: (now := front.get_job(job.id)).replica and not now.attempts)
            with start(**old, replica="old"):
                ended = front.watch_job(job.id)
        assert (ended.replica, ended.attempts) == ("old", 1)
        assert ended.response.model_hash == front.list_models()[0].model_hash
        changed, gone = (front.submit_job("a", model=each, **SMALL) for each in ("a", "gone"))
        with start(**new, unrunnable_job_seconds=1):
            with pytest.raises(FailedPreconditionError, match="other weights"):
                front.wait_for_job(changed.id)
            with pytest.raises(NotFoundError, match="unknown model 'gone'"):
                front.wait_for_job(gone.id)


def test_a_job_and_its_result_go_after_their_time(start, tmp_path):
    with start(job_retention_seconds=1) as kiln:
        kiln.watch_job((job := kiln.submit_job("a", **SMALL, idempotency_key="one")).id)
        results = tmp_path / "jobs/results" / job.id
        assert results.exists()
        eventually(lambda: not results.exists())
        with pytest.raises(NotFoundError, match="job_retention_seconds"):
            kiln.get_job(job.id)
        eventually(lambda: kiln.submit_job("a", **SMALL, idempotency_key="one").id != job.id)
