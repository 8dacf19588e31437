"""The Kubernetes base's own command lines and config, as processes, with the real compiler."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.manifests import DEPLOY, base_with, container, pods
from tests.support.pictures import EQUAL_DB, oracle, outcomes, psnr
from warmkiln import Client
from warmkiln_service.system.processes import ServerProcess

NO_COMPILER = {"PATH": "", "CXX": "/no/such/g++"}
EXACT = "--device=cpu", "--precision=fp32"


@pytest.mark.slow
def test_after_the_job_a_replica_with_no_compiler_serves_from_engines(tmp_path):
    for right in ("read", "write"):
        (tmp_path / right).write_text(f"{right}-0123456789abcdef\n")

    def arguments(component):
        words = container(pods(base_with())[component])["args"]
        words = (word.replace("/etc/warmkiln-tokens", str(tmp_path)) for word in words)
        return [word.replace("/etc/warmkiln", str(DEPLOY / "kubernetes/base")) for word in words]

    def start(name, *flags):
        command = *arguments(name), "--metrics-listen=127.0.0.1:0", *flags
        server = ServerProcess(command, tmp_path / name, tmp_path / f"{name}.log", NO_COMPILER)
        return stack.enter_context(server).address

    with ExitStack() as stack:
        fleet = f"--cache={start('cache')}", *EXACT
        job = [sys.executable, "-m", "warmkiln", *arguments("precompile"), *fleet]
        done = subprocess.run([*job, f"--data-dir={tmp_path / 'job'}"], capture_output=True)
        assert done.returncode == 0, done.stderr
        engines = json.loads(done.stdout)["engines"]
        assert [(each["state"], len(each["pinned"])) for each in engines] == [("built", 2)] * 2

        alone = "--drain-delay-seconds=0", "--http=127.0.0.1:0"
        kiln = stack.enter_context(Client(start("replica", *fleet, *alone)))
        result = kiln.generate("a red circle", seed=1)
        assert not kiln.server_info().backends[0].can_build
    assert outcomes(result.engines) == ["LOADED"] * 2
    assert [use.backend for use in result.engines] == ["inductor"] * 2
    assert psnr(result.images[0], oracle("a red circle", 1)) >= EQUAL_DB
