"""Jobs on replicas in processes of their own, with PostgreSQL and S3."""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import psycopg
import pytest

from tests.support import video_zoo as video_requests
from tests.support.forks import EXACT, Fleet
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.s3 import BUCKET
from tests.support.servers import eventually, free_address, metric
from tests.support.sites import Site
from warmkiln import AbortedError, Client, UnavailableError
from warmkiln.messages import message
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.serving.generation.run import Run

SMALL = {"steps": 3, "width": 32, "height": 32}
# The database's own record of each ending, which no replica can bend.
AUDIT = """
CREATE TABLE endings (id text, state int);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
  'BEGIN INSERT INTO endings VALUES (NEW.id, NEW.state); RETURN NEW; END';
CREATE TRIGGER note AFTER UPDATE OF state ON warmkiln_jobs
  FOR EACH ROW WHEN (NEW.state > 2 OR OLD.state > 2) EXECUTE FUNCTION note();
"""


class JobFleet(Fleet):
    def __init__(self, home, database):
        super().__init__(Site(home, on_s3=True))
        self.database = database

    def worker(self, name, *flags, prepare=None):
        stores = (
            f"--jobs-database={self.database}",
            f"--results-store={self.site.settings['store']}",
        )
        command = "serve", f"--replica={name}", "--backend=eager", "--log-format=json", *EXACT
        command += (*stores, "--job-lease-seconds=3", *flags)
        return self._start(name, command, "127.0.0.1:0", prepare, partial(Client, retries=0))

    def query(self, text):
        with psycopg.connect(self.database, autocommit=True) as connection:
            found = connection.execute(text)
            return found.fetchall() if found.description else None


@pytest.fixture
def fleet(s3, postgresql, tmp_path):
    with closing(JobFleet(tmp_path, postgresql.new_database())) as made:
        yield made


def drain(server):
    server.signal(signal.SIGTERM)
    server.process.join()
    assert server.process.exitcode == 0


@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_each_job_ends_once_amid_kills_drains_and_a_restart_of_the_database(fleet, postgresql):
    chance, count = random.Random(0), 500
    faults = ["kill", "drain", "kill", "database", "kill", "drain", "kill", "drain", "kill"]
    start = partial(fleet.worker, prepare=_slow_steps)
    replicas = {name: start(name, "--drain-seconds=1") for name in "abc"}
    fleet.query(AUDIT)
    prompts = "a red circle", "a blue square", "a green triangle"

    def on_any(call):
        def attempt():
            with suppress(UnavailableError):
                return call(chance.choice(list(replicas.values())).client)

        return eventually(attempt)

    def submit(number):
        asked = {"prompt": prompts[number % 3], **SMALL, "idempotency_key": f"{number}"}
        return on_any(lambda kiln: kiln.submit_job(**asked, timeout=30)).id

    def states():
        return Counter(dict(fleet.query("SELECT state, count(*) FROM warmkiln_jobs GROUP BY 1")))

    def busy_replica():
        is_live = "leased_until > extract(epoch from now()) + 2.5"
        busy = fleet.query(f"SELECT replica FROM warmkiln_jobs WHERE {is_live} AND attempts = 1")
        return chance.choice(busy)[0] if busy else None

    ids = []
    with ThreadPoolExecutor(1) as caller:
        for at, fault in enumerate(faults):
            numbers = range(at * count // len(faults), (at + 1) * count // len(faults))
            submitted = caller.map(submit, numbers)  # the fault comes amid these too
            name = eventually(busy_replica)
            if fault == "database":
                with postgresql.away():
                    time.sleep(4)  # longer than a lease
            else:
                (drain if fault == "drain" else lambda each: each.kill())(replicas[name])
                replicas[name] = start(name, "--drain-seconds=1")
            ids += submitted
            eventually(lambda: states()[pb.JOB_STATE_QUEUED] < 10, 600)
    eventually(lambda: states().keys().isdisjoint([pb.JOB_STATE_QUEUED, pb.JOB_STATE_RUNNING]), 600)

    assert len(set(ids)) == count
    assert sorted(fleet.query("SELECT * FROM endings")) == [
        (e, pb.JOB_STATE_SUCCEEDED) for e in sorted(ids)
    ]
    assert fleet.query("SELECT count(*) FROM warmkiln_job_requests") == [(0,)]
    jobs = list(replicas["a"].client.list_jobs())
    attempts = Counter(each.attempts for each in jobs)
    print("attempts:", attempts, "by replica:", Counter(each.replica for each in jobs))
    assert 0 < attempts.total() - attempts[1] <= 2 * faults.count("kill"), "only a kill counts"
    assert {each.replica for each in jobs} == {*"abc"}
    oracle = fleet.worker("oracle", "--max-running-jobs=0").client
    seeds = set()
    for number, job_id in enumerate(ids):
        result = on_any(lambda kiln, job_id=job_id: kiln.download_job(job_id))
        seeds.add(seed := result.seeds[0])
        expected = oracle.generate(prompts[number % 3], **SMALL, seed=seed)
        assert psnr(result.images[0], expected.images[0]) >= EQUAL_DB
    assert len(seeds) == count


def _slow_steps(patch):
    """So that a fault finds jobs under way, and with no cost to the other replicas."""
    pictures = Run.pictures

    def slow(run, runners, on_step, on_clip):
        if "poison" in run.job.prompt:
            os.kill(os.getpid(), signal.SIGKILL)
        return pictures(run, runners, lambda at: (time.sleep(0.12), on_step(at)), on_clip)

    patch.setattr(Run, "pictures", slow)


@pytest.mark.slow
def test_a_job_that_kills_its_replica_fails_and_the_rest_are_served(fleet):
    start = partial(fleet.worker, prepare=_slow_steps)
    front = fleet.worker("front", "--max-running-jobs=0").client
    replicas = {name: start(name) for name in "abc"}
    poison = front.submit_job("poison", **SMALL)
    others, deaths = [], 0
    while front.get_job(poison.id).state != pb.JOB_STATE_FAILED:
        others.append(front.submit_job("a red circle", **SMALL))
        dead = [name for name, each in replicas.items() if not each.process.is_alive()]
        assert len(dead) < 3
        deaths += len(dead)
        replicas |= {name: start(name) for name in dead}
        time.sleep(0.5)
    with pytest.raises(AbortedError, match="started 3 times"):
        front.wait_for_job(poison.id)
    assert deaths == 3
    assert all(front.wait_for_job(each.id, timeout=120).images for each in others)


@pytest.mark.slow
def test_generate_goes_on_while_the_database_or_the_store_is_away(fleet, postgresql, monkeypatch):
    def refused(call):
        with pytest.raises(UnavailableError, match="is away") as refusal:
            call()
        return refusal.value.retry_after

    with postgresql.away():
        server = fleet.worker("a", f"--metrics-listen={(pages := free_address())}")
        kiln = server.client
        assert kiln.generate("a", **SMALL).images
        calls = (
            partial(kiln.submit_job, "a"),
            partial(kiln.get_job, "0" * 32),
            lambda: [*kiln.list_jobs()],
        )
        assert all(map(refused, calls))
        assert metric(pages, "warmkiln_jobs_up") == 0
    kiln.watch_job((job := kiln.submit_job("a", **SMALL)).id)
    assert metric(pages, "warmkiln_jobs_up") == 1

    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{free_address()}")
    cut_off = fleet.worker("b").client
    assert refused(partial(cut_off.download_job, job.id))
    assert refused(partial(cut_off.submit_job, "a"))
    assert cut_off.generate("a", **SMALL).images


@pytest.mark.slow
def test_a_replica_with_another_store_of_results_is_refused(fleet):
    fleet.worker("a")
    stores = f"--jobs-database={fleet.database}", f"--results-store=s3://{BUCKET}/other"
    process, log = fleet.run("b", "serve", "--listen=127.0.0.1:0", *stores)
    assert process.exitcode and fleet.site.settings["store"] in log.read_text()


def _counted_steps(home, name, patch):
    """It notes each call of the denoiser, and waits in the fifth step while a file says so."""
    compute = Run._compute

    def counted(run, call, *others):
        with (home / f"{name}.calls").open("a") as file:
            file.write(".")
        while (home / f"{name}.hold").exists() and len((home / f"{name}.calls").read_text()) > 8:
            run.stop_if_cancelled()
            time.sleep(0.02)
        return compute(run, call, *others)

    patch.setattr(Run, "_compute", counted)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["drain", "kill"])
def test_a_video_goes_on_elsewhere_from_its_last_saved_step(fleet, video_zoo, tmp_path, fault):
    def start(name, *flags):
        model = f"--model=wan-experts={video_zoo.settings('wan-experts')['models']['wan-experts']}"
        return fleet.worker(name, model, *flags, prepare=partial(_counted_steps, tmp_path, name))

    asked = video_requests.request_for("wan-experts", steps=8)
    (tmp_path / "first.hold").touch()
    first = start("first", f"--job-save-seconds={1 if fault == 'kill' else 3600}")
    job = first.client._stub.SubmitJob(message(pb.SubmitJobRequest, {"request": asked}))
    eventually(lambda: first.client.get_job(job.id).progress.step == 4)
    other = start("other").client
    if fault == "kill":
        eventually(lambda: other.get_job(job.id).saved_steps == 4)
        first.kill()
    else:
        assert other.get_job(job.id).saved_steps == 0
        drain(first)
    ended = other.watch_job(job.id)
    assert (ended.replica, ended.attempts) == ("other", 2 if fault == "kill" else 1)
    assert len((tmp_path / "other.calls").read_text()) == 2 * (8 - 4)
    (video,) = other._stub.GetJob(pb.GetJobRequest(id=job.id)).response.videos
    (unbroken,) = video_requests.generate(other, **asked).videos
    assert (video_requests.frames_in(video) == video_requests.frames_in(unbroken)).all()
    eventually(lambda: len(fleet.site.paths(job.id)) == 1)
