"""`fastest`, among fake backends whose speed a test sets."""

import json
import time
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from tests.support.fakes import FakeCompiler
from tests.support.pictures import outcomes, states
from tests.support.servers import cache_server, eventually, inference_server
from warmkiln import Client, cli
from warmkiln_service.commands import precompile
from warmkiln_service.engines import setup
from warmkiln_service.engines.planning import assignment


@dataclass(eq=False)
class Paced(FakeCompiler):
    slow_at: str = ""
    calls: int = 0

    def bind(self, plan, weights):
        run, is_slow = super().bind(plan, weights), f" {self.slow_at} ".encode() in plan

        def paced(inputs):
            self.calls += 1
            time.sleep(0.4 * is_slow)
            return run(inputs)

        return paced


@pytest.fixture
def alternatives(monkeypatch):
    both = {"hare": Paced("hare", slow_at="denoiser"), "fox": Paced("fox", slow_at="vae_decoder")}

    class BuildLauncher:
        async def build(self, spec, destination, is_awaited):
            await both[spec.backend].build(spec, destination)

    for each in both.values():
        each.may_finish.set()
    monkeypatch.setattr(assignment, "choose_backend", lambda name, offered: list(both.values()))
    monkeypatch.setattr(setup, "BuildLauncher", lambda *settings: BuildLauncher())
    return both


@pytest.fixture
def replica(alternatives, tmp_path):
    with ExitStack() as stack:
        cache = stack.enter_context(cache_server(tmp_path / "cache"))

        def start(name, **settings):
            settings |= {"backend": "fastest", "cache": cache, "replica": name}
            address = stack.enter_context(inference_server(tmp_path / name, **settings))
            return stack.enter_context(Client(address))

        start.cache = cache
        yield start


def backends(kiln, miss_policy="fail"):
    result = kiln.generate("a red circle", steps=1, width=32, height=32, miss_policy=miss_policy)
    return [use.backend for use in result.engines]


def test_each_component_gets_its_fastest_and_one_replica_measures_for_the_fleet(
    replica, alternatives
):
    first = replica("first")
    assert [use.backend for use in first.compile([(32, 32)])] == backends(first) == ["fox", "hare"]
    (choice,), _ = (each.choices for each in first.list_engines())  # the losers are unloaded
    assert (choice.sample, choice.chosen) == ("backend", "fox")
    assert choice.seconds["hare"] > choice.seconds["fox"]
    before = [(each.calls, len(each.builds)) for each in alternatives.values()]
    uses = replica("second", build="never").compile([(32, 32)])
    assert ([use.backend for use in uses], outcomes(uses)) == (["fox", "hare"], ["FETCHED"] * 2)
    assert [(each.calls, len(each.builds)) for each in alternatives.values()] == before


@pytest.mark.slow
def test_precompile_compares_backends_and_check_needs_its_verdict(
    replica, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(precompile, "prepare_process", lambda settings: None)
    flags = ["--backend=fastest", "--device=cpu", "--precision=fp32", "--size=32x32"]
    flags += f"--cache={replica.cache}", f"--data-dir={tmp_path / 'gate'}"

    def gate(*more):
        status = cli.main(["precompile", *flags, *more])
        engines = json.loads(capsys.readouterr().out)["engines"]
        return status, [each["backend"] for each in engines if each["state"] != "missing"]

    assert gate("--check") == (1, [])
    assert gate() == gate("--check") == (0, ["fox", "hare"])
    assert backends(replica("new", build="never")) == ["fox", "hare"]


@pytest.mark.slow
def test_the_first_engine_that_is_ready_serves_until_backends_are_compared(replica, alternatives):
    kiln = replica("only", components="denoiser")
    alternatives["fox"].may_finish.clear()
    assert backends(kiln, "wait") == ["hare"]
    eventually(lambda: sorted(states(kiln.list_engines())) == ["BUILDING", "LOADED"])
    assert backends(kiln) == ["hare"]
    alternatives["fox"].may_finish.set()
    eventually(lambda: backends(kiln) == ["fox"])


def test_a_backend_that_fails_its_check_cannot_win(replica, alternatives):
    alternatives["fox"].error = 0.1
    kiln = replica("only", components="denoiser")
    assert [use.backend for use in kiln.compile([(32, 32)])] == ["hare"]
    assert {each.backend: states([each]) for each in kiln.list_engines()}["fox"] == ["FAILED"]
