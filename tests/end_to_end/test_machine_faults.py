"""One machine is sick or busy, and the fleet goes on."""

import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial

import grpc
import psutil
import pytest

from tests.support.checkpoints import write_fine_tune
from tests.support.pictures import outcomes, states
from tests.support.servers import (
    cache_server,
    eventually,
    free_address,
    health,
    inference_server,
    page,
)
from warmkiln import BuildFailedError, CacheClient, Client, FailedPreconditionError, cli
from warmkiln_service.engines.build import launcher, starvation, worker

on_disk = pytest.mark.parametrize("site", ["disk"], indirect=True)
ONE_ENGINE = {"components": ["denoiser"]}


@pytest.fixture
def build_runs(tmp_path, monkeypatch):
    """The real launcher starts this Python in place of the compiler."""

    def use(script):
        (tmp_path / "stand_in.py").write_text(f"import os, signal, sys, time\n{script}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), os.pathsep)
        monkeypatch.setattr(worker, "__name__", "stand_in")

    return use


@pytest.mark.slow
def test_only_a_failure_that_any_replica_would_meet_is_shared(tmp_path, build_runs, monkeypatch):
    is_shared = {
        "open('/dev/full', 'wb', 0).write(b'plan')": False,
        "os.kill(os.getpid(), signal.SIGKILL)": False,
        "sys.exit('g++: fatal error: Killed signal terminated program cc1plus')": False,
        "time.sleep(60)": False,
        "sys.exit('error: no such operator')": True,
        "os.abort()": True,
    }
    with (
        cache_server(tmp_path / "cache") as address,
        CacheClient(address) as cache,
        inference_server(tmp_path, cache=address, build_timeout_seconds=8, **ONE_ENGINE) as server,
        Client(server) as kiln,
    ):

        def fails_for_the_fleet(script, side):
            build_runs(script)
            before = len(cache.stats().builds)
            with pytest.raises(BuildFailedError):
                kiln.compile([(side, side)])
            return len(cache.stats().builds) > before

        found = {s: fails_for_the_fleet(s, 32 + 8 * at) for at, s in enumerate(is_shared)}
        assert found == is_shared
        monkeypatch.setattr(launcher, "_NEARLY_FULL_BYTES", 1 << 62)  # and so its log is empty
        assert not fails_for_the_fleet("sys.exit(1)", 128)


@on_disk
@pytest.mark.slow
def test_another_replica_takes_over_at_once_from_one_whose_disk_fills(fleet):
    cache = fleet.cache()
    fleet.hold("sick")
    sick = fleet.replica("sick", cache.address, "--components=denoiser", is_sick=True)
    sound = fleet.replica("sound", cache.address, "--components=denoiser")
    sick.draw(miss_policy="eager")
    eventually(fleet.builds)
    sound.draw(miss_policy="eager")
    eventually(lambda: states(sound.client.list_engines()) == ["WAITING"])
    fleet.hold()
    assert outcomes(sound.draw().engines) in (["BUILT"], ["LOADED"])
    assert outcomes(sick.draw().engines) == ["FETCHED"]


@contextmanager
def busy_core():
    core = {min(os.sched_getaffinity(0))}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            os.sched_setaffinity(hog.pid, core)
            yield core
        finally:
            hog.kill()


@pytest.mark.parametrize("is_privileged", [False, True])
def test_a_starved_build_gets_its_share_once_a_caller_waits(
    tmp_path, build_runs, monkeypatch, is_privileged
):
    def refuse(process, *value):
        if value:
            raise psutil.AccessDenied
        return os.nice(0)

    if is_privileged and os.geteuid():
        pytest.skip("only root can raise a priority")
    if not is_privileged:
        monkeypatch.setattr(psutil.Process, "nice", refuse)
    monkeypatch.setattr(starvation, "_WINDOW_SECONDS", 1)
    with busy_core() as core, inference_server(tmp_path, **ONE_ENGINE) as address:
        build_runs(
            f"os.nice(int(sys.argv[2])), os.sched_setaffinity(0, {core})\n"
            "os.mkdir(sys.argv[1] + '/plan/half-made')\n"
            f"print(os.getpid(), file=open({str(runs := tmp_path / 'runs')!r}, 'a'))\n"
            # os.nice(0) also sets it, and could undo the server's change.
            f"while os.getpriority(os.PRIO_PROCESS, 0) > {os.nice(0)}: pass\n"
            "sys.exit('it had its share')"
        )
        Client(address).generate("a red circle", steps=1)
        pid = int(eventually(lambda: runs.exists() and runs.read_text()))
        assert os.getpriority(os.PRIO_PROCESS, pid) > os.nice(0)
        with pytest.raises(BuildFailedError, match="it had its share"):
            Client(address).generate("a red circle", steps=1, miss_policy="wait", timeout=120)
    assert len(runs.read_text().split()) == (1 if is_privileged else 2)


def test_compile_into_a_file_has_a_line_for_each_state(tmp_path, compiler):
    compiler.may_finish.clear()
    with (
        inference_server(tmp_path, **ONE_ENGINE) as address,
        (log := tmp_path / "log").open("w") as file,
        redirect_stdout(file),
        ThreadPoolExecutor(1) as thread,
    ):
        status = thread.submit(cli.main, ["compile", f"--server={address}"])
        try:
            eventually(lambda: log.read_text().endswith(": building\n"))
        finally:
            compiler.may_finish.set()
        assert status.result() == 0
    lines = log.read_text().splitlines()
    assert (len(set(lines)), "BUILT" in lines[-1]) == (len(lines), True)


@on_disk
def test_a_full_disk_is_one_line_and_the_index_is_kept(fleet, site):
    """A limit on file size stands in: it fails the same calls, and needs no privilege."""
    cache, most = fleet.cache(), (4000, resource.RLIM_INFINITY)
    replica = fleet.replica("full", cache.address)
    index = site.home / "full/weights/index/cache.db"
    before = index.read_bytes()
    resource.prlimit(replica.process.pid, resource.RLIMIT_FSIZE, most)
    with pytest.raises(FailedPreconditionError, match=r"data directory .* is full"):
        replica.client.reload()
    assert replica.draw(miss_policy="eager").images
    replica.kill()

    process, log = fleet.run("full", "serve", "--listen=127.0.0.1:0", prepare=partial(limit, most))
    (line,) = log.read_text().splitlines()
    assert (process.exitcode, "is full or cannot be written" in line) == (1, True)
    assert index.read_bytes() == before


def limit(most, patch):
    resource.setrlimit(resource.RLIMIT_FSIZE, most)


@pytest.mark.parametrize("start", [inference_server, cache_server])
def test_a_server_whose_data_directory_is_deleted_fails_both_probes(tmp_path, compiler, start):
    pages, data = free_address(), tmp_path / "data"
    with start(data, metrics_listen=pages) as address, grpc.insecure_channel(address) as channel:
        assert health(channel) == "SERVING"
        shutil.rmtree(data)
        eventually(lambda: health(channel, "liveness") == "NOT_SERVING")
        assert health(channel) == "NOT_SERVING"
        assert [page(pages, path)[0] for path in ("/readyz", "/livez")] == [503, 503]


@pytest.mark.slow
def test_copies_of_models_that_are_no_longer_served_are_pruned(tmp_path, capsys):
    def copies():
        return {each.name for each in (data / "weights/files").iterdir()}

    data, edits = tmp_path / "data", {}
    folders = [
        write_fine_tune(tmp_path / f"v{n}", parts) for n, parts in enumerate([["unet"], ["vae"]])
    ]
    edits["models"] = {"photo": str(folders[0])}
    with ExitStack() as stack:
        server = inference_server(data, backend="eager", edits=edits)
        kiln = Client(stack.enter_context(server))
        first, picture = copies(), kiln.generate("a red circle", steps=1, seed=1).files
        for folder in (folders[1], folders[0]):  # out, and back
            edits["models"] = {"photo": str(folder)}
            kiln.reload()
        assert copies() > first

        def pruned():
            assert cli.main(["prune", f"--data-dir={data}"]) == 0
            return copies() == first

        assert cli.main(["prune", f"--data-dir={data}", "--dry-run"]) == 0
        assert copies() > first
        eventually(pruned, 30)
        assert kiln.generate("a red circle", steps=1, seed=1).files == picture


@on_disk
def test_they_are_bounded_with_the_latest_kept(fleet, site):
    def copies_after(*flags):
        fleet.replica("one", cache.address, "--backend=eager", *flags).kill()
        return {e.name: e.stat().st_size for e in (site.home / "one/weights/files").iterdir()}

    cache = fleet.cache()
    unet, vae = (write_fine_tune(site.home / part, [part]) for part in ("unet", "vae"))
    usual = copies_after()
    (older,) = copies_after(f"--model=a={unet}").keys() - usual
    ((newer, size),) = (
        (n, s) for n, s in copies_after(f"--model=a={vae}").items() if n not in (*usual, older)
    )
    assert copies_after(f"--unused-weights-size={size + 1}").keys() == {*usual, newer}
