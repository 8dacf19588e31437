"""A request that opens a checkpoint is a request like any other, and disturbs no other model."""

import gc
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.support.servers import eventually, free_address, inference_server, metric
from warmkiln import Client, DeadlineExceededError, ResourceExhaustedError
from warmkiln_service.models.sources.source import DEMO_FOLDER
from warmkiln_service.pipeline.loading.loader import Loader
from warmkiln_service.pipeline.tracing import shape_trace
from warmkiln_service.serving.catalog.snapshot_manager import SnapshotManager

SMALL = {"prompt": "a", "steps": 1, "width": 32, "height": 32}


@pytest.fixture
def serve(tmp_path):
    for name in "ab":
        shutil.copytree(DEMO_FOLDER, tmp_path / "models" / name)

    @contextmanager
    def start(**settings):
        settings = {"model_dir": tmp_path / "models", "backend": "eager"} | settings
        with inference_server(tmp_path, **settings) as address, Client(address, retries=0) as kiln:
            yield kiln

    return start


@pytest.fixture
def opening(monkeypatch):
    """Holds up the reading of a model."""
    gate, load = SimpleNamespace(began=threading.Event(), may_end=threading.Event()), Loader.model

    def held(*arguments):
        gate.began.set()
        gate.may_end.wait(60)
        return load(*arguments)

    monkeypatch.setattr(Loader, "model", held)
    return gate


def test_its_wait_is_in_the_queue_and_in_its_timings(serve, opening):
    limits = {"max_running_requests": 1, "max_queued_requests": 1}
    with (
        serve(**limits, metrics_listen=(pages := free_address())) as kiln,
        ThreadPoolExecutor() as callers,
    ):
        try:
            waiting = [callers.submit(kiln.generate, **SMALL)]
            assert opening.began.wait(60)
            started = time.perf_counter()
            assert metric(pages, "warmkiln_requests", state="queued") == 1
            waiting.append(callers.submit(kiln.generate, **SMALL, model="b"))
            eventually(lambda: metric(pages, "warmkiln_requests") == 2)
            with pytest.raises(ResourceExhaustedError, match="the queue is full, with 2"):
                kiln.generate(**SMALL)
            time.sleep(0.3)  # longer than it takes to read the weights
            held = time.perf_counter() - started
        finally:
            opening.may_end.set()
        timings = waiting[0].result().timings
        assert timings.total_seconds > timings.model_load_seconds > held
        assert waiting[1].result().images


def test_a_fault_in_opening_is_logged_though_the_caller_has_left(
    serve, opening, monkeypatch, caplog
):
    with serve() as kiln:
        monkeypatch.setattr(SnapshotManager, "make_room", lambda *models: 1 / 0)
        with pytest.raises(DeadlineExceededError):
            kiln.generate(**SMALL, timeout=0.5)
        opening.may_end.set()
        eventually(lambda: "opening the checkpoint a failed" in caplog.text, 20)
    assert "ZeroDivisionError" in caplog.text


def test_shape_traces_last_as_long_as_their_models(serve, monkeypatch):
    traced, models, perform = [], {}, shape_trace._perform

    def counted(job, compute):
        traced.append(job.model.name)
        models[job.model.name] = weakref.ref(job.model)
        perform(job, compute)

    monkeypatch.setattr(shape_trace, "_perform", counted)
    with serve(models={"demo": "demo"}, max_open_checkpoints=1) as kiln:
        for name in ("demo", "a", "demo", "b", "demo"):
            kiln.generate(**SMALL, model=name)
        kiln.reload()
        for name in ("demo", "b"):
            kiln.generate(**SMALL, model=name)
        assert traced == ["demo", "a", "b"]
        eventually(lambda: gc.collect() >= 0 and models["a"]() is None, 20)
