"""Servers that cannot start, and builds whose compiler misbehaves."""

import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.checkpoints import WEIGHTS
from tests.support.pictures import outcomes
from tests.support.servers import eventually, inference_server
from warmkiln import BuildFailedError, Client, EngineState
from warmkiln_service.system.processes import ServerProcess


def compiler(tmp_path, script):
    path = tmp_path / "g++"
    path.write_text(f"#!/bin/sh\necho $$ >> '{tmp_path}/runs'\n{script}\n")
    path.chmod(0o755)
    return str(path)


def runs(tmp_path):
    path = tmp_path / "runs"
    return list(map(int, path.read_text().split())) if path.exists() else []


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def refusal(tmp_path, *words):
    command = [sys.executable, "-m", "warmkiln", *words, f"--data-dir={tmp_path}/data"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize("command", [["serve"], ["cache", "serve"]], ids=" ".join)
def test_a_port_in_use_is_one_line(tmp_path, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"--listen=127.0.0.1:{taken.getsockname()[1]}"
        assert "the port is in use" in refusal(tmp_path, *command, listen)


@pytest.mark.slow
def test_a_damaged_model_is_one_line(tmp_path, demo_copy):
    (demo_copy / "unet" / WEIGHTS).write_bytes(b"half a download")
    line = refusal(tmp_path, "serve", "--listen=127.0.0.1:0", f"--model=mine={demo_copy}")
    assert line.startswith(f"warmkiln: model mine: {demo_copy}/unet/{WEIGHTS} is neither")


@pytest.mark.slow
def test_a_failed_build_shows_the_compilers_words_and_is_not_repeated(tmp_path, monkeypatch):
    words = f"echo '{tmp_path}/x.cpp:1: error: out of luck' >&2; exit 1"
    monkeypatch.setenv("CXX", compiler(tmp_path, words))
    with inference_server(tmp_path) as address, Client(address) as kiln:
        for _ in range(2):
            with pytest.raises(BuildFailedError, match=r"x\.cpp:1: error: out of luck") as caught:
                kiln.compile(components=["denoiser"])
        (engine,) = kiln.list_engines()
        assert engine.state == EngineState.ENGINE_STATE_FAILED
        assert "out of luck" in engine.error
        for private in (str(tmp_path), sys.prefix, "Traceback"):
            assert private not in str(caught.value) + engine.error
        assert len(runs(tmp_path)) == 1
        assert outcomes(kiln.generate("a red circle", steps=1).engines) == ["EAGER", "EAGER"]


def test_a_hung_build_is_stopped_and_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler(tmp_path, "exec sleep 600"))
    with inference_server(tmp_path, build_timeout_seconds=1) as address, Client(address) as kiln:
        with pytest.raises(BuildFailedError, match="stopped after 1 s"):
            kiln.compile()
        assert all("build_timeout_seconds" in engine.error for engine in kiln.list_engines())
        assert kiln.generate("a red circle", steps=1).images
        building = [
            each for each in psutil.Process().children() if str(tmp_path) in str(each.cmdline())
        ]
        assert building == []


@pytest.mark.slow
def test_a_killed_server_leaves_nothing_behind_and_the_next_request_builds(tmp_path, request):
    environment = {"CXX": compiler(tmp_path, "exec sleep 600")}
    data = tmp_path / "data"
    with ServerProcess(["serve", "--device=cpu"], data, tmp_path / "log", environment) as server:
        Client(server.address).generate("a red circle", steps=1)
        (pid,) = eventually(lambda: runs(tmp_path))
        assert psutil.Process(pid).nice() > psutil.Process(server.process.pid).nice()
        server.process.kill()
        eventually(lambda: has_ended(pid))
    with inference_server(data) as address:
        statuses = Client(address).compile_dry_run()
        assert {status.state for status in statuses} == {EngineState.ENGINE_STATE_MISSING}
        assert list(data.glob("scratch/*/*")) == []
    request.getfixturevalue("compiler")
    with inference_server(data) as address:
        result = Client(address).generate("a red circle", steps=1, miss_policy="wait")
        assert outcomes(result.engines) == ["BUILT"] * 2
