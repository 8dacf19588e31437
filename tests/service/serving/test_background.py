"""A fault in work that no caller waits for is logged, and the work goes on."""

import threading
from contextlib import contextmanager

import pytest

from tests.support.pictures import states
from tests.support.servers import cache_server, eventually, free_address, inference_server, metric
from warmkiln import CacheClient, Client, DeadlineExceededError, WarmkilnError
from warmkiln_hosting import server as hosting
from warmkiln_service.engines import resolver
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.cache.demand import DemandClient
from warmkiln_service.engines.prefetcher import Prefetcher
from warmkiln_service.scheduling.scheduler import StepScheduler
from warmkiln_service.serving.generation.runners import Runners

SMALL = {"prompt": "a", "steps": 1, "width": 32, "height": 32}
SOON = 20


@pytest.fixture
def replica(compiler, tmp_path):
    @contextmanager
    def start(name="replica", **settings):
        settings = {"components": ["denoiser"], "demand_report_seconds": 1} | settings
        with inference_server(tmp_path / name, **settings) as address, Client(address) as kiln:
            yield kiln

    return start


@pytest.fixture
def fail_once(monkeypatch):
    def arm(owner, name):
        """Gives a list that grows with each call."""
        calls, real = [], getattr(owner, name)

        def faulty(*arguments, **keywords):
            calls.append(name)
            if len(calls) == 1:
                raise RuntimeError(f"a fault in {name}")
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, faulty)
        return calls

    return arm


def test_the_loops_of_a_replica_go_on(replica, compiler, fail_once, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(resolver, "_REPUBLISH_SECONDS", 0.1)
    with (
        cache_server(tmp_path / "cache") as address,
        replica(cache=address, build_lease_seconds=1) as kiln,
    ):
        loops = [
            fail_once(DemandClient, "of_the_fleet"),
            fail_once(DemandClient, "_report"),
            fail_once(EngineCache, "publish_owed"),
            fail_once(CacheClient, "renew_build"),
            fail_once(hosting, "filterfalse"),
        ]
        compiler.may_finish.clear()
        kiln.generate(**SMALL)
        eventually(lambda: all(calls[1:] for calls in loops), SOON)
    assert all(f"a fault in {calls[0]}" in caplog.text for calls in loops)


def test_a_kind_that_fails_holds_up_no_other(replica, fail_once, tmp_path, caplog):
    with cache_server(tmp_path / "cache") as address:
        with replica("reader", cache=address, build="never") as kiln:
            for width in (32,) * 4 + (40,) * 3:
                kiln.generate(**SMALL | {"width": width})
        fail_once(Prefetcher, "build_wanted")
        with replica(cache=address) as kiln:
            eventually(lambda: states(kiln.list_engines()) == ["LOADED"], SOON)
            assert kiln.list_engines()[0].shape.width == 40
    assert "following demand failed" in caplog.text


def test_an_outage_ends_though_a_probe_fails(replica, fail_once, tmp_path, caplog):
    address, pages = free_address(), free_address()
    with replica(cache=address, local_copy=False, metrics_listen=pages, build="never") as kiln:
        kiln.generate(**SMALL)
        assert metric(pages, "warmkiln_cache_up") == 0
        fail_once(CacheClient, "lookup")
        with cache_server(tmp_path / "cache", address):
            eventually(lambda: metric(pages, "warmkiln_cache_up") == 1, SOON)
    assert "a fault in lookup" in caplog.text


def test_faults_beside_requests_are_logged_and_hang_none(replica, fail_once, monkeypatch, caplog):
    async def a_faulty_build(*arguments):
        raise RuntimeError("a fault in a build")

    caplog.set_level("INFO")
    with replica() as kiln:
        monkeypatch.setattr(resolver.EngineResolver, "_run_build", a_faulty_build)
        kiln.generate(**SMALL)
        eventually(lambda: "a fault in a build" in caplog.text, SOON)

        fail_once(StepScheduler, "_choose")
        with pytest.raises(WarmkilnError, match="internal error"):
            kiln.generate(**SMALL, timeout=SOON)
        assert kiln.generate(**SMALL, timeout=SOON).images

        has_left, ended = threading.Event(), caplog.text.count("ended")
        monkeypatch.setattr(Runners, "for_run", lambda *_: has_left.wait(SOON) and 1 / 0)
        with pytest.raises(DeadlineExceededError):
            kiln.generate(**SMALL, timeout=0.5)
        eventually(lambda: caplog.text.count("ended") == ended + 1, SOON)
        has_left.set()
        eventually(lambda: "ZeroDivisionError" in caplog.text, SOON)
