"""The manual's command for a node with eight GPUs, as real processes on a CPU."""

import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.deploy.helpers import call
from tests.support import forks
from tests.support.pictures import EQUAL_DB, oracle, outcomes, psnr
from tests.support.programs import ROOT
from tests.support.servers import eventually, free_addresses, free_ports, metric
from warmkiln import Client, InvalidArgumentError
from warmkiln.v1.inference_pb2 import JOB_STATE_RUNNING
from warmkiln_service.commands.serve import settings_reader
from warmkiln_service.models.sources.source import DEMO_FOLDER

PROMPT = "a red circle"
CPU = "--device=cpu", "--precision=fp32"
SCRIPT = runpy.run_path(ROOT / "deploy/node.py")


def recipe(count):
    line = re.search(
        r"^python (deploy/node.py 8 .*)", (ROOT / "docs/deployment.md").read_text(), re.M
    )[1]
    changes = {"8": str(count), "xl=/models/sdxl": f"xl={DEMO_FOLDER}", "1024x1024": "128x128"}
    assert changes.keys() < set(line.split())
    return [sys.executable, *(changes.get(word, word) for word in line.split())]


def first_of_free_ports(count):
    while True:
        (first,) = free_ports(1)
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


@dataclass
class Node:
    process: psutil.Popen
    log: Path
    kiln: Client
    gateway: str
    ports: list[str]  # each replica's for gRPC, then for HTTP, then for metrics

    def await_ready(self):
        def has_said_so():
            assert self.process.poll() is None, self.log.read_text()
            return f"warmkiln ready on {self.kiln.address}" in self.log.read_text()

        eventually(has_said_so, 900)

    def replicas(self):
        """Each one's process, by its GPU."""
        ours = (each for each in self.process.children() if "serve" in each.cmdline())
        return {each.environ()["CUDA_VISIBLE_DEVICES"]: each for each in ours}


def placed(home, count, *flags):
    """The recipe on free ports. Also the gateway's address, and the replicas'."""
    (front, gateway), first = free_addresses(2), first_of_free_ports(3 * count)
    places = f"--listen={front}", f"--http={gateway}", f"--first-port={first}"
    command = [*recipe(count), *places, f"--data-dir={home / 'data'}", "--replica=node", *flags]
    return command, gateway, [f"127.0.0.1:{first + n}" for n in range(3 * count)]


def is_ready(metrics):
    with suppress(ConnectionError):
        return metric(metrics, "warmkiln_ready")


@contextmanager
def node(home, count, *flags):
    command, gateway, ports = placed(home, count, *flags)
    front = settings(*(word for word in command if word.startswith("--listen"))).listen
    with (log := home / "log").open("wb") as file:
        process = psutil.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT)
    try:
        with Client(front, retries=10) as kiln:
            yield Node(process, log, kiln, gateway, ports)
    finally:
        if process.poll() is None:
            for each in (process, *process.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def check_one_machine(kiln, gateway, replicas, home):
    """Its replicas divide it, and share an address, their weights and their jobs."""
    count = len(replicas)
    names = {f"node-{n}" for n in range(count)}
    infos = {}

    def has_met_all():
        info = kiln.server_info()
        infos[info.replica] = info
        return infos.keys() == names

    eventually(has_met_all)
    assert (
        sum(each.memory[0].budget_bytes for each in infos.values()) < psutil.virtual_memory().total
    )
    assert sum(each.hardware.threads for each in infos.values()) <= max(count, os.cpu_count())

    eventually(lambda: call(gateway, "/v1/models")[0] == 200)
    status, body = call(gateway, "/v1/jobs", {"prompt": PROMPT, "seed": 1, "steps": 2})
    assert status == 202, body
    job_id = json.loads(body)["id"]
    (image,) = kiln.wait_for_job(job_id).images
    for address in replicas:
        with Client(address) as one:
            assert one.download_job(job_id).images[0].tobytes() == image.tobytes()

    originals = sum(each.stat().st_size for each in DEMO_FOLDER.rglob("*.safetensors"))
    copies = (each for each in (home / "data/weights").rglob("*") if each.is_file())
    assert originals <= sum(each.stat().st_size for each in copies) < 1.5 * originals


@pytest.mark.parametrize("site", ["disk"], indirect=True)
@pytest.mark.slow
def test_the_commands_for_two_replicas_build_once_and_share_the_machine(fleet):
    """They are forked, with a fake compiler: the script's own starts take too long for this."""
    home = fleet.site.home
    command, gateway, ports = placed(home, 2, *CPU, "--components=denoiser")
    envoy, replicas, front = SCRIPT["children"](command[2:])
    assert [each.variables for each in replicas] == [{"CUDA_VISIBLE_DEVICES": n} for n in "01"]
    with ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen(envoy.command)).kill)
        for each in replicas:
            fake = partial(forks._use_fake_compiler, home, each.name, {})
            log = home / f"{each.name}.log"
            given = each.command[3:], log, log, os.environ | each.variables, fake
            (process := forks.fork_context().Process(target=forks._run, args=given)).start()
            stack.callback(process.join)
            stack.callback(process.kill)
        eventually(lambda: all(map(is_ready, ports[4:])))
        check_one_machine(stack.enter_context(Client(front, retries=10)), gateway, ports[:2], home)
    assert len(fleet.builds()) == 1


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_eight_replicas_build_once_and_outlive_a_kill(tmp_path):
    with node(tmp_path, 8, *CPU, "--components=denoiser", "--job-lease-seconds=8") as running:
        running.await_ready()
        kiln, metrics = running.kiln, running.ports[16:]
        check_one_machine(kiln, running.gateway, running.ports[:8], tmp_path)
        assert running.replicas().keys() == set("01234567")

        def draw(address):
            with Client(address, retries=10) as one:
                return one.generate(PROMPT, seed=1, steps=20, guidance_scale=3, miss_policy="fail")

        with ThreadPoolExecutor(8) as callers:
            results = list(callers.map(draw, running.ports[:8]))
        assert {outcomes(each.engines)[0] for each in results} == {"LOADED"}
        expected = oracle(PROMPT, 1)
        assert min(psnr(each.images[0], expected) for each in results) >= EQUAL_DB

        job = kiln.submit_job(PROMPT, steps=150)
        job = eventually(lambda: (now := kiln.get_job(job.id)).state == JOB_STATE_RUNNING and now)
        running.replicas()[number := job.replica.removeprefix("node-")].kill()
        assert kiln.wait_for_job(job.id).images
        assert kiln.get_job(job.id).attempts == 2

        eventually(lambda: is_ready(metrics[int(number)]), 300)
        assert outcomes(draw(running.ports[int(number)]).engines) == ["LOADED"]
        running.process.send_signal(signal.SIGHUP)
        eventually(lambda: all(metric(e, "warmkiln_reloads_total", result="ok") for e in metrics))
        assert running.log.read_text().count(" INFO building ") == 1

        # Envoy stays until the drain has ended.
        def stop(event):
            if event.HasField("step") and event.step.step == 1:
                running.process.terminate()

        children = running.process.children()
        assert kiln.generate(PROMPT, steps=150, on_event=stop).attempts == 1
        assert running.process.wait(120) == 0
        assert (len(children), [each for each in children if each.is_running()]) == (9, [])


@pytest.mark.slow
@pytest.mark.parametrize("culprit", ["Envoy", "node-"])
def test_it_stops_if_its_port_is_taken_or_a_gpu_is_missing(tmp_path, monkeypatch, culprit):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "98,99")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        taken = *CPU, f"--listen=127.0.0.1:{other.getsockname()[1]}"
        with node(tmp_path, 2, *(taken if culprit == "Envoy" else ())) as running:
            assert running.process.wait(300) == 1
    assert re.search(f"warmkiln: {culprit}.* could not start\n$", running.log.read_text())


def settings(*flags):
    return settings_reader(flags)()


def test_a_replica_gets_one_of_the_visible_gpus_and_a_share_that_the_settings_can_change(
    monkeypatch,
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-ab,7")
    assert SCRIPT["gpus_for"](settings(), 2) == ["4", "GPU-ab"]
    with pytest.raises(InvalidArgumentError, match="fewer than 4"):
        SCRIPT["gpus_for"](settings(), 4)
    with pytest.raises(InvalidArgumentError, match="a GPU of its own"):
        SCRIPT["gpus_for"](settings("--device=cuda:1"), 2)

    def shared(*flags):
        return settings(*flags, *SCRIPT["shares"](settings(*flags), 8))

    assert (shared().device, shared().max_memory) == ("cuda", {"cpu": 0.1125})
    assert shared("--max-memory=cuda=1KiB").max_memory == {"cuda:0": 1024, "cpu": 0.1125}
    assert shared("--max-memory=cpu=1KiB").max_memory == {"cpu": 1024}
    assert shared("--device=cpu", "--memory-budget=1GiB").max_memory == {}
    assert shared("--threads=99").threads == 99


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_envoy_listens_beyond_loopback_only_with_plaintext(flag):
    exposed = f"{flag}=0.0.0.0:1"
    with pytest.raises(InvalidArgumentError, match="in the clear"):
        SCRIPT["envoy_config"](settings(exposed), [])
    assert "0.0.0.0" in json.dumps(SCRIPT["envoy_config"](settings(exposed, "--plaintext"), []))
