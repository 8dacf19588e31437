"""Two replicas with what the manifests give a Pod, behind Envoy, on PostgreSQL and S3."""

import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from tests.deploy.helpers import call, variables
from tests.support.callers import token_of
from tests.support.envoy import envoy_before
from tests.support.manifests import DEPLOY, base_with, container, pods
from tests.support.programs import ROOT
from tests.support.s3 import BUCKET
from tests.support.servers import cache_server, eventually, free_addresses, metric
from warmkiln import Client, NotFoundError
from warmkiln.v1.inference_pb2 import JOB_STATE_RUNNING
from warmkiln_service.models.sources.source import DEMO_FOLDER
from warmkiln_service.system.processes import ServerProcess

pytestmark = pytest.mark.slow
PROMPT = "a red circle"
COMPONENTS = "envoy", "kubernetes/models", "kubernetes/jobs", "kubernetes/callers"


def jobs_secret(url):
    """The manual's, for this database. The `s3` fixture has set the AWS_* variables."""
    shown = re.search(r"```ini\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)[1]
    lines = (line for line in shown.splitlines() if not line.startswith("AWS_"))
    secret = dict(line.replace("your-bucket", BUCKET).split("=") for line in lines)
    at = urlsplit(url)
    ours = {"PGHOST": at.hostname, "PGUSER": at.username, "PGDATABASE": at.path[1:]}
    assert ours.keys() < secret.keys()
    return secret | ours | {"PGPORT": str(at.port), "PGSSLMODE": "disable"}


def test_pods_share_models_callers_and_jobs_and_a_drain_costs_no_attempt(tmp_path, postgresql, s3):
    pod = pods(base_with(*COMPONENTS))["replica"]
    mounts = {each["mountPath"] for each in container(pod)["volumeMounts"]}

    def here(text):
        """A mounted path moves under tmp_path."""
        folder = r'(?<=[="])/etc/[\w-]+|^/etc/[\w-]+|^/models'
        assert set(re.findall(folder, text)) <= mounts
        return re.sub(folder, lambda found: f"{tmp_path}{found[0]}", text)

    config = (DEPLOY / "kubernetes/base/warmkiln.toml").read_text()
    config += (DEPLOY / "kubernetes/callers/callers.toml").read_text()
    files = {f"warmkiln-callers/{n}": token_of(n) for n in ("acme", "trial", "operator")}
    files |= {"warmkiln/warmkiln.toml": here(config), "warmkiln-tokens/read": token_of("read")}
    for name, text in files.items():
        (tmp_path / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "etc" / name).write_text(text)
    for folder in ("checkpoints", "loras"):
        (tmp_path / "models" / folder).mkdir(parents=True)
    environment = jobs_secret(postgresql.new_database())
    environment |= {name: here(value) for name, value in variables(pod).items()}
    gateways = {name: free_addresses(2) for name in "ab"}

    def start(name):
        flags = "--device=cpu", "--backend=eager", "--threads=1", f"--replica={name}"
        flags += f"--http={gateways[name][0]}", f"--metrics-listen={gateways[name][1]}"
        flags += f"--cache={cache}", "--drain-delay-seconds=0", "--drain-seconds=1"
        command = *map(here, container(pod)["args"]), *flags
        server = ServerProcess(command, tmp_path / name, tmp_path / f"{name}.log", environment)
        return name, stack.enter_context(server)

    with ExitStack() as stack:
        cache = stack.enter_context(cache_server(tmp_path / "cache"))
        with ThreadPoolExecutor(2) as threads:
            replicas = dict(threads.map(start, "ab"))
        addresses = [each.address for each in replicas.values()]
        proxy = stack.enter_context(envoy_before(addresses, cache, gateways.values()))
        proxy.await_healthy(2, gateways=2)

        shutil.copytree(DEMO_FOLDER, tmp_path / "models/checkpoints/acme/own")
        (tmp_path / "models/loras/acme").mkdir()
        (tmp_path / "models/loras/acme/ink.safetensors").write_bytes(b"only listed")
        acme, trial = (
            stack.enter_context(Client(proxy.inference, token=token_of(name), retries=10))
            for name in ("acme", "trial")
        )
        assert [list(each.catalogue().loras) for each in (acme, trial)] == [["acme/ink", "ink"], []]
        with pytest.raises(NotFoundError):
            trial.submit_job(PROMPT, model="acme/own")

        host = {"Host": "warmkiln-envoy.warmkiln:8080"}
        known = host | {"Authorization": f"Bearer {token_of('acme')}"}
        request = {"prompt": PROMPT, "model": "acme/own", "steps": 2}
        assert call(proxy.gateway, "/v1/jobs", request, **host)[0] == 401
        assert call(proxy.gateway, "/v1/jobs", request, **known | {"Host": "other"})[0] == 403
        status, body = call(proxy.gateway, "/v1/jobs", request, **known)
        assert status == 202, body
        path = f"/v1/jobs/{json.loads(body)['id']}"
        assert b"JOB_STATE_SUCCEEDED" in call(proxy.gateway, f"{path}/events", **known)[1]
        (file,) = {call(at, f"{path}/files/0", **known) for at, _ in gateways.values()}
        assert (file[0], file[1][1:4]) == (200, b"PNG")

        # Each takes two, which are too long for the drain.
        jobs = [acme.submit_job(PROMPT, steps=150, batch_size=8) for _ in range(6)]
        waiting = "warmkiln_jobs_waiting"
        eventually(
            lambda: [metric(at, waiting, caller="acme") for _, at in gateways.values()] == [2, 2]
        )
        running = list(acme.list_jobs(JOB_STATE_RUNNING))
        kept = next(each for each in running if each.replica == "a")
        replicas["a"].process.send_signal(signal.SIGTERM)
        assert replicas["a"].process.wait(120) == 0
        proxy.await_healthy(1, gateways=1)
        for each in jobs:
            if each.id != kept.id:
                acme.cancel_job(each.id)
        job = eventually(lambda: (now := acme.get_job(kept.id)).replica == "b" and now)
        assert job.attempts == 1
        acme.cancel_job(kept.id)
