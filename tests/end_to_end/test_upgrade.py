"""A fleet of separate processes warms itself, and is upgraded with no cold start."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.pictures import EQUAL_DB, oracle, outcomes, psnr
from tests.support.servers import eventually
from warmkiln import Client, cli
from warmkiln_service.system.processes import ServerProcess

on_disk = pytest.mark.parametrize("site", ["disk"], indirect=True)
SHAPES = {"width": 64, "height": 64}, {"width": 96, "height": 64}
SHAPES += ({"width": 64, "height": 64, "batch_size": 2},)


@pytest.mark.slow
def test_with_the_real_compiler_a_new_replica_has_the_fleets_engines_loaded(tmp_path):
    def start(name, *command):
        return ServerProcess(command, tmp_path / name, tmp_path / f"{name}.log")

    with start("cache", "cache", "serve") as cache:
        serve = "serve", f"--cache={cache.address}", "--device=cpu", "--precision=fp32"
        with start("first", *serve, "--max-builds=2") as first, Client(first.address) as kiln:
            for shape in SHAPES:
                kiln.generate("a red circle", steps=1, miss_policy="wait", **shape)
        with start("new", *serve) as new, Client(new.address) as kiln:
            for shape in SHAPES:
                result = kiln.generate("a blue square", seed=3, **shape)
                assert outcomes(result.engines) == ["LOADED", "LOADED"]
                assert {each.backend for each in result.engines} == {"inductor"}
                expected = oracle("a blue square", 3, width=shape["width"], height=64)
                assert psnr(result.images[0], expected) >= EQUAL_DB


@pytest.mark.slow
@on_disk
def test_an_upgrade_under_load_fails_no_request_and_runs_none_eager(fleet):
    cache, done, answers = fleet.cache(), threading.Event(), Counter()
    flags = "--build=never", "--demand-report-seconds=1"
    status, old, _ = fleet.precompile(cache.address, "--pin", "--warmup=64x64@1+2,96x64")
    assert status == 0
    ready = [fleet.replica(f"old{n}", cache.address, *flags, starts_warm=True) for n in (1, 2)]
    routing = threading.Lock()

    def load():
        for number, shape in enumerate(itertools.cycle(SHAPES)):
            if done.is_set():
                return
            with routing:
                result = ready[number % 2].draw(miss_policy="eager", **shape)
            answers.update((result.replica, each) for each in outcomes(result.engines))

    with ThreadPoolExecutor(1) as thread:
        callers = thread.submit(load)
        try:
            eventually(lambda: callers.done() or len(cache.client.demand()) == len(SHAPES))
            gate = cache.address, "--from-traffic=10", "--pin"
            status, new, _ = fleet.precompile(*gate, version="2")
            assert (status, [each["state"] for each in new["engines"]]) == (0, ["built"] * 6)
            for at in (0, 1):
                started = fleet.replica(f"new{at}", gate[0], *flags, starts_warm=True, version="2")
                with routing:
                    leaving, ready[at] = ready[at], started
                leaving.process.terminate()
            eventually(lambda: callers.done() or answers["new1", "LOADED"] >= 2 * len(SHAPES))
        finally:
            done.set()
        callers.result()
    assert "EAGER" not in {outcome for _, outcome in answers}
    assert {outcome for name, outcome in answers if name.startswith("new")} == {"LOADED"}

    def pins(report):
        return {digest for each in report["engines"] for digest in each["pinned"]}

    elsewhere = dict(next(cache.client.entries(old["engines"][0]["key"])).manifest.key.fields)
    cache.client.publish(elsewhere | {"hardware": "another"}, [])
    (other,) = cache.client.entries(fields={"hardware": "another"})
    cache.client.pin(other.key_digest)
    check = cache.address, "--check", "--unpin-old", "--size=64x64"
    assert "unpinned" not in fleet.precompile(*check, version="3")[1]
    assert set(fleet.precompile(*check, version="2")[1]["unpinned"]) == pins(old)
    left = {each.key_digest for each in cache.client.entries(pinned_only=True)}
    assert left == pins(new) | {other.key_digest}


@on_disk
@pytest.mark.slow
def test_the_written_list_warms_a_replica_and_its_local_copy_can_be_listed(fleet, site, capsys):
    cache, config = fleet.cache(), site.home / "warmkiln.toml"
    first = fleet.replica("first", cache.address, "--demand-report-seconds=1")
    first.draw(width=64, height=64, hires=1.5, steps=2)
    eventually(cache.client.demand)
    assert cli.main(["shapes", f"--cache={cache.address}", "--toml"]) == 0
    config.write_text("max_steps = 30\n" + capsys.readouterr().out)
    second = fleet.replica("second", cache.address, f"--config={config}")
    assert set(outcomes(second.draw(width=64, height=64, hires=1.5, steps=2).engines)) == {"LOADED"}

    key, folder = second.client.list_engines()[0].key, f"--data-dir={site.home / 'second'}"
    assert cli.main(["cache", "list", folder]) == cli.main(["cache", "verify", folder]) == 0
    assert key[:12] in capsys.readouterr().out
    assert cli.main(["cache", "pin", key, folder]) == cli.main(["shapes", folder]) == 1
    assert capsys.readouterr().err.count("run this with --cache HOST:PORT") == 2
