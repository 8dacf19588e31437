"""Two replicas on a local Ray cluster, from the shipped file, with the real compiler."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import pytest
import yaml

from tests.support.manifests import DEPLOY
from tests.support.pictures import EQUAL_DB, oracle, outcomes, psnr
from tests.support.s3 import BUCKET
from tests.support.servers import cache_server, eventually, free_addresses, health
from warmkiln import (
    CacheClient,
    Client,
    EngineMissError,
    InvalidArgumentError,
    NotFoundError,
    WarmkilnError,
)
from warmkiln.v1.inference_pb2 import JOB_STATE_CANCELLED, GenerateRequest
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
PROMPT = "a red circle"


def local_config(cache, address, pages, data_dir, database):
    config = yaml.safe_load((DEPLOY / "ray/serve.yaml").read_text())
    config["grpc_options"]["port"] = int(address.split(":")[1])
    config["http_options"] = {"host": "127.0.0.1", "port": int(pages.split(":")[1])}
    (application,) = config["applications"]
    application["args"]["flags"] += [f"--cache={cache}", f"--data-dir={data_dir}"]
    application["args"]["flags"] += ["--device=cpu", "--precision=fp32", "--components=denoiser"]
    application["args"]["flags"] += [
        f"--jobs-database={database}",
        f"--results-store=s3://{BUCKET}/ray",
    ]
    application["deployments"][0]["ray_actor_options"]["num_cpus"] = 1
    return yaml.safe_dump(config)


def offline_environment(home):
    """On loopback. A cluster that names its provider does not ask cloud metadata servers."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    switches = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return os.environ | switches | {"HOME": str(home), "RAY_TMPDIR": str(home)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgresql, s3):
    """Its address, the cache's, and its first process."""
    data, (address, pages) = tmp_path_factory.mktemp("ray"), free_addresses(2)
    # Not pytest's folder, in which the names of Ray's sockets would be too long.
    with tempfile.TemporaryDirectory() as home, cache_server(data / "cache") as cache:
        config = local_config(cache, address, pages, data / "replicas", postgresql.new_database())
        (data / "serve.yaml").write_text(config)
        command = Path(sys.executable).with_name("serve"), "run", data / "serve.yaml"
        with (data / "log").open("wb") as log:
            environment = offline_environment(Path(home))
            head = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)

        def is_serving():
            said = (data / "log").read_text()
            assert (head.poll(), "Exception in Replica" in said) == (None, False), said
            with suppress(WarmkilnError), Client(address, retries=0) as kiln:
                return len({kiln.server_info(timeout=5).replica for _ in range(20)}) == 2

        try:
            eventually(is_serving, 900)
            yield address, cache, head
        finally:
            started = [head, *head.children(recursive=True)]
            head.terminate()
            for process in psutil.wait_procs(started, 60)[1]:
                process.kill()


def draw_on_both(kiln):
    with ThreadPoolExecutor(6) as callers:
        calls = [
            callers.submit(kiln.generate, PROMPT, seed=1, miss_policy="fail") for _ in range(24)
        ]
    return [each.result() for each in calls]


def test_two_replicas_serve_the_ordinary_client_from_one_build(cluster):
    address, cache, _ = cluster
    with Client(address) as kiln, CacheClient(cache) as store:
        results = draw_on_both(kiln)
        built = [each for each in store.entries() if "model_hash" in each.manifest.key.fields]
    assert len({each.replica for each in results}) == 2
    assert {outcome for each in results for outcome in outcomes(each.engines)} == {"LOADED"}
    expected = oracle(PROMPT, 1)
    assert min(psnr(each.images[0], expected) for each in results) >= EQUAL_DB
    assert len(built) == 1
    logs = Path(cluster[2].environ()["RAY_TMPDIR"]).glob("ray/session_latest/logs/worker-*.err")
    assert sum(log.read_text().count(" INFO building ") for log in logs) == 1


def test_errors_headers_events_and_large_messages_pass_through(cluster):
    with Client(cluster[0]) as kiln, grpc.insecure_channel(cluster[0]) as channel:
        with pytest.raises(EngineMissError) as missed:
            kiln.generate(PROMPT, width=96, miss_policy="fail")
        with pytest.raises(InvalidArgumentError) as refused:
            kiln.generate(PROMPT, init_image=bytes(8 << 20))
        assert (missed.value.mismatch, refused.value.field) == (("width",), "init_image")
        events = []
        result = kiln.generate(PROMPT, steps=3, request_id="mine", on_event=events.append)
        assert (result.request_id, sum(each.HasField("step") for each in events)) == ("mine", 3)
        assert outcomes(kiln.compile()) == ["LOADED"]
        assert [each.name for each in kiln.list_models()] == ["demo"]
        assert (len(kiln.list_engines()), health(channel)) == (1, "SERVING")
        assert InferenceServiceStub(channel).Generate(GenerateRequest(steps=1)).images[0].data
        with pytest.raises(grpc.RpcError, match="width") as bare:
            InferenceServiceStub(channel).Generate(GenerateRequest(width=3))
        assert bare.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_each_call_on_jobs_passes_through(cluster):
    with Client(cluster[0]) as kiln:
        job = kiln.submit_job(PROMPT, seed=1, idempotency_key="one")
        assert kiln.submit_job(PROMPT, seed=1, idempotency_key="one").id == job.id
        assert psnr(kiln.wait_for_job(job.id).images[0], oracle(PROMPT, 1)) >= EQUAL_DB
        long = kiln.submit_job(PROMPT, steps=150, miss_policy="fail")
        kiln.cancel_job(long.id)
        assert kiln.watch_job(long.id).state == JOB_STATE_CANCELLED
        assert {kiln.get_job(job.id).attempts for _ in range(10)} == {1}
        assert [each.id for each in kiln.list_jobs()] == [long.id, job.id]
        with pytest.raises(NotFoundError):
            kiln.watch_job("none")


def test_ray_replaces_a_replica_that_is_killed_and_the_new_one_fetches(cluster):
    address, _, head = cluster
    with Client(address, retries=10) as kiln:
        before = {each.replica for each in draw_on_both(kiln)}
        actors = (
            p for p in head.children(recursive=True) if "ServeReplica" in "".join(p.cmdline())
        )
        next(actors).kill()
        eventually(lambda: {each.replica for each in draw_on_both(kiln)} - before, 300)
