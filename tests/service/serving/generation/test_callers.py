"""Named callers on a real server: their limits, their usage, and reloads."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.support.callers import EVERYTHING, callers, token_of
from tests.support.gates import StepGate
from tests.support.servers import eventually, free_address, inference_server, metric
from warmkiln import (
    Client,
    DeadlineExceededError,
    FailedPreconditionError,
    NotFoundError,
    ResourceExhaustedError,
    UnauthenticatedError,
)
from warmkiln_hosting.logs import JsonFormatter
from warmkiln_service.scheduling import scheduler

SMALL = {"steps": 2, "width": 32, "height": 32, "seed": 1}


@pytest.fixture
def start(tmp_path, monkeypatch):
    @contextmanager
    def start(alice=(), bob=(), **changes):
        tables = callers(tmp_path, alice=EVERYTHING | dict(alice), bob=EVERYTHING | dict(bob))
        it = SimpleNamespace(edits={}, pages=free_address(), gate=StepGate(monkeypatch))
        settings = {"backend": "eager", "callers": tables, "metrics_listen": it.pages} | changes
        with (
            inference_server(tmp_path, edits=it.edits, **settings) as it.address,
            ThreadPoolExecutor(16) as it.threads,
        ):
            it.alice, it.bob = (Client(it.address, token=token_of(n), retries=0) for n in tables)
            try:
                yield it
            finally:
                it.gate.open.set()

    return start


def hold(it, kiln, count, name):
    held = [it.threads.submit(kiln.generate, "held", **SMALL) for _ in range(count)]
    eventually(lambda: metric(it.pages, "warmkiln_requests", caller=name) == count)
    return held


def test_one_caller_fills_neither_the_queue_nor_the_slots(start):
    with start(max_running_requests=4, max_queued_requests=4) as it:
        held = hold(it, it.alice, 6, "alice")
        eventually(lambda: len(it.gate.waiting) == 3)
        with pytest.raises(ResourceExhaustedError, match="6 requests of alice") as refusal:
            it.alice.generate("a", **SMALL)
        assert refusal.value.retry_after
        events = []
        assert it.bob.generate("a", **SMALL, on_event=events.append).images
        assert events[0].queued.ahead == 0, "it says nothing of others' traffic"
        it.gate.open.set()
        assert all(each.result().images for each in held)


def test_a_callers_limits_refuse_with_a_delay_and_touch_no_other(start):
    with start({"max_requests": 1}, {"device_seconds_per_hour": 1e-6}) as it:
        hold(it, it.alice, 1, "alice")
        with pytest.raises(ResourceExhaustedError, match="max_requests of 1") as open_ones:
            it.alice.generate("a", **SMALL)
        it.bob.generate("a", **SMALL)
        with pytest.raises(ResourceExhaustedError, match="device_seconds_per_hour") as seconds:
            it.bob.generate("a", **SMALL)
        assert 0 < open_ones.value.retry_after < 3000 < seconds.value.retry_after <= 3610
        job = it.bob.submit_job("a", **SMALL)
        it.gate.open.set()
        eventually(lambda: not metric(it.pages, "warmkiln_requests"))
        assert it.alice.wait_for_job(it.alice.submit_job("a", **SMALL).id).images
        assert it.bob.get_job(job.id).attempts == 0, "an older job waits for its caller's hour"


def test_usage_is_in_responses_logs_and_metrics_whatever_the_outcome(start, caplog):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(json.loads(JsonFormatter().format(record)))
    caplog.set_level(logging.INFO, "warmkiln_service")
    caplog.set_level(logging.INFO, "warmkiln_hosting")
    logging.getLogger().addHandler(handler)
    try:
        with start() as it:
            result = it.alice.generate("a", **SMALL, batch_size=2, hires=2)
            it.gate.fault = FailedPreconditionError("no good")
            with pytest.raises(FailedPreconditionError):
                it.bob.generate("faulty", **SMALL)
            with pytest.raises(DeadlineExceededError):
                it.bob.generate("held", **SMALL, timeout=1)
            eventually(lambda: any(each["message"] == "cancelled" for each in lines))
            counted = {
                (caller, outcome): tuple(
                    metric(it.pages, f"warmkiln_{name}_total", caller=caller, outcome=outcome)
                    for name in ("device_seconds", "output_pixels")
                )
                for caller, outcome in (
                    ("alice", "served"),
                    ("bob", "failed"),
                    ("bob", "cancelled"),
                )
            }
            assert metric(it.pages, "warmkiln_call_seconds_count", caller="bob") == 2
    finally:
        logging.getLogger().removeHandler(handler)
    usage, timings = result.usage, result.timings
    assert (usage.caller, usage.output_pixels) == ("alice", 2 * 64 * 64)
    assert 0 < usage.device_seconds < timings.total_seconds
    assert counted["alice", "served"] == (usage.device_seconds, usage.output_pixels)
    logged = {(e["caller"], e["message"]): e for e in lines if "device_seconds" in e}
    assert logged.keys() == counted.keys()
    for key, (seconds, pixels) in counted.items():
        assert seconds > 0
        assert logged[key]["device_seconds"] == round(seconds, 4)
        assert logged[key]["output_pixels"] == pixels == (key[0] == "alice") * usage.output_pixels
    assert {each["caller"] for each in lines if each["message"].endswith(" ended")} == {"bob"}


def test_a_batchs_time_is_divided(start, compiler, monkeypatch):
    monkeypatch.setattr(scheduler, "_GRACE_SECONDS", 1)  # a busy machine is slow between steps
    monkeypatch.setattr(scheduler.Launch, "seconds", lambda launch: 1.0)
    with start(backend="auto", components=["denoiser"], warmup="32x32@1+2") as it:
        asked = SMALL | {"steps": 12}
        it.alice.generate("a", **asked)
        calls = it.alice.generate("a", **asked).usage.device_seconds
        both = [it.threads.submit(each.generate, "held", **asked) for each in (it.alice, it.bob)]
        eventually(lambda: len(it.gate.waiting) == 2)
        it.gate.open.set()
        for each in (each.result() for each in both):
            shared = sum(s.calls for use in each.engines for s in use.shared)
            assert shared > 4
            encodings = each.usage.device_seconds - (calls - shared / 2)
            assert encodings in (1, 2)


def test_a_reload_changes_callers_but_never_opens_the_server(start, tmp_path):
    (deployers := tmp_path / "deployers").write_text(token_of("operator"))
    with start(reload_token_file=deployers) as it:
        operator, carol = (Client(it.address, token=token_of(n)) for n in ("operator", "carol"))
        it.edits["callers"] = callers(tmp_path, alice={}, carol={"models": ["demo"]})
        operator.reload()
        assert carol.generate("a", **SMALL).usage.caller == "carol"
        with pytest.raises(NotFoundError, match="no model for you"):
            it.alice.generate("a", **SMALL)
        with pytest.raises(UnauthenticatedError):
            it.bob.list_models()
        (tmp_path / "carol.token").write_text(token_of("alice"))
        with pytest.raises(FailedPreconditionError, match=r"changed nothing.*same token"):
            operator.reload()


def test_a_reload_that_has_lost_its_callers_changes_nothing(tmp_path):
    (deployers := tmp_path / "deployers").write_text(token_of("operator"))
    edits = {"callers": callers(tmp_path, alice=EVERYTHING)}
    with inference_server(
        tmp_path, edits=edits, backend="eager", reload_token_file=deployers
    ) as at:
        edits.clear()
        with pytest.raises(FailedPreconditionError, match="needs a restart"):
            Client(at, token=token_of("operator")).reload()
        assert Client(at, token=token_of("alice")).generate("a", **SMALL).usage.caller == "alice"
