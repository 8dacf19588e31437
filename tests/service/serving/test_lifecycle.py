"""Warming up, heartbeats, and the limits on calls and builds."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.pictures import outcomes, states
from tests.support.servers import eventually, free_address, health, inference_server, page
from tests.support.zoo import photo
from warmkiln import (
    BuildFailedError,
    Client,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from warmkiln_service.engines.build.budget import BuildBudget


def test_it_is_alive_during_the_warm_up_and_ready_only_after_it(compiler, tmp_path):
    compiler.may_finish.clear()
    address, pages, example = free_address(), free_address(), {"init_image": photo()}
    warmup = [{"sizes": ["96x64"], "batch_sizes": [1, 2]}, {"requests": [example]}]
    server = inference_server(tmp_path, address, warmup=warmup, metrics_listen=pages)
    with ThreadPoolExecutor(1) as thread, grpc.insecure_channel(address) as channel:
        started, kiln = thread.submit(server.__enter__), Client(address, retries=0)
        try:
            eventually(lambda: compiler.running)
            assert (health(channel, "liveness"), health(channel)) == ("SERVING", "NOT_SERVING")
            assert (page(pages, "/livez")[0], page(pages, "/readyz")[0]) == (200, 503)
            assert "BUILDING" in states(kiln.list_engines())
            with pytest.raises(UnavailableError, match="warming up"):
                kiln.generate("")
            compiler.may_finish.set()
            started.result()
            assert (health(channel), page(pages, "/readyz")[0]) == ("SERVING", 200)
            for options in ({"width": 96, "height": 64, "batch_size": 2}, example):
                result = kiln.generate("", steps=2, miss_policy="fail", **options)
                assert set(outcomes(result.engines)) == {"LOADED"}
        finally:
            compiler.may_finish.set()
            started.result()
            server.__exit__(None, None, None)


@pytest.mark.parametrize(
    ("warmup", "failure", "error", "message"),
    [
        ("64x64,65x64", "", InvalidArgumentError, r"warmup\[1\].*the nearest is 64"),
        ("64x64", "no luck", BuildFailedError, r"warmup\[0\].*no luck"),
    ],
)
def test_a_warm_up_that_fails_stops_the_start(compiler, tmp_path, warmup, failure, error, message):
    compiler.failure = failure
    with pytest.raises(error, match=message), inference_server(tmp_path, warmup=warmup):
        pass


def test_a_queued_stream_gets_heartbeats(compiler, tmp_path, monkeypatch):
    bind, may_run, beats = compiler.bind, threading.Event(), []

    def held(plan, weights):
        engine = bind(plan, weights)
        return lambda inputs: may_run.wait(60) and engine(inputs)

    def hear(event):
        beats.append(event.WhichOneof("event"))
        if beats.count("heartbeat") == 2:
            may_run.set()

    monkeypatch.setattr(compiler, "bind", held)
    may_run.set()
    with inference_server(tmp_path, heartbeat_seconds=1, warmup="128x128") as address:
        may_run.clear()
        assert Client(address).generate("", steps=1, on_event=hear).images
    assert beats[-3:] == ["heartbeat", "heartbeat", "step"]


def test_open_calls_are_bounded(compiler, tmp_path):
    compiler.may_finish.clear()
    limits = {"max_running_requests": 1, "max_queued_requests": 1, "max_other_calls": 1}
    with inference_server(tmp_path, **limits) as address, ThreadPoolExecutor(3) as callers:
        kiln, heard = Client(address, retries=0), set()
        calls = [callers.submit(kiln.compile, on_event=lambda _, n=n: heard.add(n)) for n in "abc"]
        eventually(lambda: len(heard) == 3)
        with pytest.raises(ResourceExhaustedError, match="3 calls are open") as caught:
            kiln.compile()
        compiler.may_finish.set()
        assert [len(each.result()) for each in calls] == [2] * 3
    assert caught.value.retry_after


def test_a_sweep_of_sizes_stops_building_and_compile_does_not(compiler, tmp_path):
    compiler.may_finish.clear()
    with inference_server(tmp_path, miss_build_seconds_per_hour=1) as address:
        kiln = Client(address)
        for width in (32, 40, 48):
            kiln.generate("", width=width, steps=1)
        eventually(lambda: kiln.list_engines()[0].state_seconds > 1)
        compiler.may_finish.set()
        eventually(lambda: states(kiln.list_engines()) == ["LOADED"])
        assert "per_hour" in kiln.generate("", width=56, steps=1).engines[0].reason
        with pytest.raises(ResourceExhaustedError, match="call Compile") as caught:
            kiln.generate("", width=56, steps=1, miss_policy="wait")
        assert 3000 < caught.value.retry_after <= 3600
        assert len(compiler.builds) == 1
        assert outcomes(kiln.compile([(40, 128)])) == ["BUILT"] * 2


def test_the_build_budget_returns_as_builds_leave_the_hour():
    now = 0
    budget = BuildBudget(100, lambda: now)
    budget.spend(60)
    now = 1000
    budget.check()
    budget.spend(60)
    with pytest.raises(ResourceExhaustedError) as caught:
        budget.check()
    assert caught.value.retry_after == 2600
    now = 3600
    budget.check()
