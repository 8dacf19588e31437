"""Concurrent requests share steps, and each gets the image that it gets alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from tests.support.cases import control, lora, request_for
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import eventually, inference_server
from warmkiln import Client, DeadlineExceededError, FailedPreconditionError
from warmkiln_service.scheduling import scheduler

PROMPTS = "a red circle", "a blue square", "a green triangle"


@pytest.fixture
def replica(compiler, zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_GRACE_SECONDS", 1)  # a busy machine is slow between steps

    @contextmanager
    def start(model="sd", **changes):
        settings = zoo.settings()
        settings |= {"models": {model: settings["models"][model]}, "components": ["denoiser"]}
        with inference_server(tmp_path, **settings | changes) as address, Client(address) as kiln:
            yield kiln

    return start


def at_once(kiln, requests):
    with ThreadPoolExecutor(len(requests)) as callers:
        return [callers.submit(kiln.generate, **each, miss_policy="fail") for each in requests]


def shared_calls(result):
    return sum(each.calls for use in result.engines for each in use.shared)


def check_equal_to_solo(kiln, requests):
    alone = [kiln.generate(**each, miss_policy="fail") for each in requests]
    together = [each.result() for each in at_once(kiln, requests)]
    assert not any(map(shared_calls, alone))
    assert psnr(alone[0].images[0], alone[1].images[0]) < EQUAL_DB
    for solo, shared in zip(alone, together, strict=True):
        assert min(map(psnr, solo.images, shared.images)) >= EQUAL_DB + 10
    return together


@pytest.mark.parametrize(
    ("model", "options"),
    slow_but(
        [
            ("sd", {}),
            ("sd", lora("ink") | control("edges") | {"deep_cache_interval": 2}),
            ("turbo", {}),
            ("sd3", {}),
            ("flux", {}),
            ("kandinsky", {}),
            ("cascade", {}),
        ],
        "sd",
    ),
)
def test_shared_steps_give_the_solo_images(replica, model, options):
    requests = [
        request_for(model, prompt=text, seed=n, steps=12 + n, **options)
        for n, text in enumerate(PROMPTS)
    ]
    with replica(model) as kiln:
        uses = kiln.compile(requests=[requests[0] | {"batch_size": size} for size in (1, 3)])
        results = check_equal_to_solo(kiln, requests)
    assert sum(map(shared_calls, results)) >= 2
    wide = {use.key for use in uses if use.shape.batch_size == 3}
    assert {each.key for r in results for use in r.engines for each in use.shared} <= wide


def test_stateful_schedulers_scales_and_batch_sizes_mix_on_a_profile(replica):
    requests = [
        request_for("sd", steps=16, scheduler="unipc", guidance_scale=2.0),
        request_for("sd", steps=12, scheduler="dpmpp_2m_sde", batch_size=2, seed=1),
        request_for("sd", steps=8, scheduler="heun", guidance_scale=7.0, seed=9),
    ]
    size = {"width": 64, "height": 64}
    with replica() as kiln:
        kiln.compile(profiles=[{"min": size, "opt": size, "max": size | {"batch_size": 4}}])
        assert any(map(shared_calls, check_equal_to_solo(kiln, requests)))


def test_other_loras_scales_and_sizes_never_share(replica):
    options = {}, lora("ink"), lora("ink", 0.5), {"width": 96}, {"guidance_scale": 1.0}
    requests = [request_for("sd", steps=8, **each) for each in options]
    with replica() as kiln:
        kiln.compile(requests=[each | {"batch_size": n} for each in requests for n in (1, 2)])
        assert not any(map(shared_calls, check_equal_to_solo(kiln, requests)))


def test_batching_can_be_switched_off(replica):
    with replica(batching=False) as kiln:
        kiln.compile([(64, 64)], [1, 2])
        requests = [request_for("sd", seed=seed, steps=12) for seed in (1, 2)]
        assert not any(map(shared_calls, check_equal_to_solo(kiln, requests)))


@pytest.mark.parametrize("fault", ["nan", "error"])
def test_one_requests_fault_fails_no_other(replica, compiler, monkeypatch, caplog, fault):
    bind, is_armed = compiler.bind, threading.Event()

    def poisoned(plan, weights):
        def run(inputs):
            outputs, late = engine(inputs), inputs["timestep"] < 500
            is_second = inputs["timestep"] % 100 == 51  # only its schedule of 20 has these
            is_spoilt = late & is_second & is_armed.is_set()
            if fault == "error" and is_spoilt.any():
                raise FailedPreconditionError("this row is refused")
            outputs["output"][is_spoilt] = torch.nan
            return outputs

        engine = bind(plan, weights)
        return run

    monkeypatch.setattr(compiler, "bind", poisoned)
    # A batch is then always worth it.
    monkeypatch.setattr(scheduler.LatencyEstimate, "seconds", lambda latency, now: 1.0)
    requests = [request_for("sd", steps=steps, scheduler="ddim") for steps in (25, 20)]
    with replica() as kiln:
        kiln.compile([(64, 64)], [1, 2])
        alone = kiln.generate(**requests[0])
        is_armed.set()
        good, bad = at_once(kiln, requests)
    assert shared_calls(good.result())
    assert ("a batch of 2 failed" in caplog.text) == (fault == "error")
    assert isinstance(bad.exception(), FailedPreconditionError)
    assert psnr(good.result().images[0], alone.images[0]) >= EQUAL_DB + 10


def test_a_short_request_overtakes_long_ones(replica, compiler, monkeypatch):
    bind, running = compiler.bind, scheduler.StepScheduler.running
    steps, states, steps_at_the_end = [], [], {}

    @contextmanager
    def watched(self, state):
        with running(self, state):
            states.append(state)
            yield
            steps_at_the_end[states.index(state)] = len(steps)

    def short_one_is_waiting_or_done():
        return len(states) == 4 and (states[3].pending or 3 in steps_at_the_end)

    def counted(plan, weights):
        def run(inputs):
            if len(steps) > 10:  # the long ones get no step that the short one did not ask for too
                eventually(short_one_is_waiting_or_done)
            steps.append(1)
            return engine(inputs)

        engine = bind(plan, weights)
        return run

    monkeypatch.setattr(compiler, "bind", counted)
    monkeypatch.setattr(scheduler.StepScheduler, "running", watched)
    with replica() as kiln, ThreadPoolExecutor(3) as callers:
        kiln.compile([(64, 64)])
        longs = [callers.submit(kiln.generate, **request_for("sd", steps=60)) for _ in "abc"]
        eventually(lambda: len(steps) > 10 and len(states) == 3)
        kiln.generate(**request_for("sd", steps=2))
        assert all(each.result().images for each in longs)
    assert steps_at_the_end[3] < 60  # so none of the others can have ended


def test_a_deadline_stops_a_request_within_a_step(replica, compiler, monkeypatch):
    bind, steps, gate = compiler.bind, [], threading.Semaphore(10**6)

    def counted(plan, weights):
        engine = bind(plan, weights)
        return lambda inputs: gate.acquire() and (steps.append(1) or engine(inputs))

    monkeypatch.setattr(compiler, "bind", counted)
    with replica() as kiln:
        kiln.compile([(64, 64)])
        gate = threading.Semaphore(3)
        steps.clear()
        with pytest.raises(DeadlineExceededError):
            kiln.generate(**request_for("sd", steps=60), timeout=2)
        kiln.server_info()  # the server has heard by now
        gate.release(10**6)
        kiln.generate(**request_for("sd", steps=1, scheduler="ddim"))
    assert len(steps) <= 3 + 1 + 1  # those let through, the one under way, and the last request's
