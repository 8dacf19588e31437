"""Three replicas and their cache behind a real Envoy."""

import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc
import pytest

from tests.support.envoy import envoy_before
from tests.support.pictures import EQUAL_DB, outcomes, psnr
from tests.support.servers import eventually, free_addresses
from warmkiln import Client, InvalidArgumentError
from warmkiln.transport import AFFINITY_HEADER
from warmkiln.v1.inference_pb2 import GenerateRequest
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("site", ["disk"], indirect=True)]
CALLERS = 4


class Mesh:
    def __init__(self, fleet, proxy, cache_at, replicas_at):
        self.proxy, self.cache = proxy, fleet.cache(listen=cache_at)
        flags = "--components=denoiser", "--cache-timeout-seconds=30", "--build-lease-seconds=120"
        flags += ("--log-prompts",)  # which shows where a request runs, before it ends

        def start(name, address):
            return name, fleet.replica(name, proxy.cache, *flags, listen=address)

        with ThreadPoolExecutor(3) as threads:
            self.replicas = dict(threads.map(start, "abc", replicas_at))
        proxy.await_healthy(3)
        self.kiln = Client(proxy.inference)

    def draw(self, width, **options):
        return self.kiln.generate("a red circle", **{"steps": 3} | options, width=width, height=32)


@pytest.fixture
def mesh(fleet):
    cache_at, *replicas_at = free_addresses(4)
    with envoy_before(replicas_at, cache_at) as proxy:
        started = Mesh(fleet, proxy, cache_at, replicas_at)
        with started.kiln:
            yield started


@contextmanager
def steady_load(mesh, widths):
    """Yields a function that waits for more results. Any caller's error is raised."""
    results, stop, numbers = [], threading.Event(), itertools.count()

    def call():
        while not stop.is_set():
            number = next(numbers)
            results.append(mesh.draw(widths[number % len(widths)], seed=number % 3, timeout=120))

    def serve_more(count=24):
        wanted = len(results) + count
        eventually(lambda: [c.result() for c in callers if c.done()] or len(results) >= wanted)
        return results[-count:]

    with ThreadPoolExecutor(CALLERS) as threads:
        callers = [threads.submit(call) for _ in range(CALLERS)]
        try:
            yield serve_more
        finally:
            stop.set()
    assert [each.result() for each in callers] == [None] * CALLERS
    assert len(results) == next(numbers)
    firsts = {}
    for each in results:
        (image,) = each.images
        assert psnr(firsts.setdefault((image.size, *each.seeds), image), image) >= EQUAL_DB


def interrupt_a_long_request(mesh, number, width):
    """Its replica gets the signal after a step. Gives the result, and that replica's name."""
    struck = []

    def strike(event):
        if event.HasField("step") and not struck:
            struck.extend(n for n, each in mesh.replicas.items() if mark in each.log.read_text())
            mesh.replicas[struck[0]].signal(number)

    mark = f"struck by {number.name}"
    return mesh.draw(width, steps=150, on_event=strike, negative_prompt=mark), struck[0]


def test_a_restart_of_the_cache_a_drain_and_a_kill_lose_no_request_and_repeat_no_build(fleet, mesh):
    widths = [32, 40]

    def settle():
        eventually(lambda: {outcomes(each.engines)[0] for each in serve_more()} == {"LOADED"})

    with steady_load(mesh, widths) as serve_more:
        settle()
        fleet.hold(*"abc")
        widths.append(48)
        eventually(lambda: len(fleet.builds()) == 3)
        mesh.cache.kill()
        widths.append(56)  # first met while the cache is away
        eventually(lambda: any("UNAVAILABLE" in "".join(each.warnings) for each in serve_more()))
        fleet.cache(listen=mesh.cache.address)
        fleet.hold()
        settle()

        result, drained = interrupt_a_long_request(mesh, signal.SIGTERM, 32)
        assert (result.replica, result.attempts) == (drained, 1)
        (process := mesh.replicas.pop(drained).process).join(60)
        assert process.exitcode == 0
        widths.append(64)
        settle()

        result, killed = interrupt_a_long_request(mesh, signal.SIGKILL, 32)
        del mesh.replicas[killed]
        assert ([result.replica], result.attempts) == (list(mesh.replicas), 2)
        settle()
    assert len(fleet.builds()) == len(widths)


def test_affinity_bounded_load_retries_and_a_wait_past_envoys_usual_timeout(fleet, mesh):
    def home_of(width):
        # Envoy may still count the last call, and would pass its replica over as the busiest.
        eventually(lambda: mesh.proxy.count("cluster.replicas.upstream_rq_active") == 0)
        return mesh.draw(width, miss_policy="wait").replica

    homes = [{home_of(width) for _ in "1234"} for width in range(32, 112, 8)]
    assert {len(each) for each in homes} == {1}
    assert len(set.union(*homes)) > 1
    with pytest.raises(InvalidArgumentError) as caught:
        mesh.draw(33)
    assert caught.value.field == "width"

    fleet.hold(*"abc")
    with ThreadPoolExecutor(9) as callers:
        calls = [callers.submit(mesh.draw, 128, miss_policy="wait") for _ in range(9)]
        try:
            eventually(lambda: mesh.proxy.count("cluster.replicas.upstream_rq_active") == 9)
            time.sleep(16)
        finally:
            fleet.hold()
    assert len({each.result().replica for each in calls}) > 1
    assert {each.result().attempts for each in calls} == {1}
    assert len(fleet.builds()) == len(homes) + 1

    # A client with no retries of its own, before Envoy's health checks can know.
    with grpc.insecure_channel(mesh.proxy.inference) as channel:
        request = GenerateRequest(width=32, height=32, steps=1)
        draw = partial(InferenceServiceStub(channel).Generate, metadata=[(AFFINITY_HEADER, "a")])
        mesh.replicas[home := draw(request).replica].kill()
        assert draw(request).replica != home
