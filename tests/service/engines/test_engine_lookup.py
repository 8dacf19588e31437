"""Outcomes, policies and faults, through real servers with a compiler that takes no time."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.checkpoints import write_fine_tune
from tests.support.pictures import outcomes, states
from tests.support.servers import cache_server, eventually, free_address, inference_server
from warmkiln import (
    BuildFailedError,
    CacheClient,
    Client,
    DeadlineExceededError,
    EngineMissError,
    FailedPreconditionError,
    ResourceExhaustedError,
)
from warmkiln.v1.inference_pb2 import GenerateRequest


@pytest.fixture
def replica(compiler, tmp_path):
    """Replicas on one data directory, so they share its embedded cache."""

    @contextmanager
    def start(**settings):
        with (
            inference_server(tmp_path, **settings) as address,
            Client(address, retries=0) as client,
        ):
            client.draw = partial(client.generate, "a red circle", steps=1, miss_policy="wait")
            yield client

    return start


@pytest.fixture
def kiln(replica):
    with replica() as client:
        yield client


def test_a_miss_is_served_eager_while_one_build_at_a_time_runs_behind(kiln, compiler):
    compiler.may_finish.clear()
    for _ in range(2):
        result = kiln.draw(miss_policy=None)
        assert outcomes(result.engines) == ["EAGER", "EAGER"]
        assert {use.backend for use in result.engines} == {"eager"}
        assert "background" in result.engines[0].reason
    eventually(lambda: states(kiln.list_engines()) == ["BUILDING", "QUEUED"])
    compiler.may_finish.set()
    eventually(lambda: states(kiln.list_engines()) == ["LOADED", "LOADED"])
    assert outcomes(kiln.draw().engines) == ["LOADED", "LOADED"]
    assert (compiler.builds, compiler.most_at_once) == (["denoiser", "vae_decoder"], 1)


def test_builds_start_in_the_order_asked_for_however_slow_a_lookup_is(kiln, compiler, monkeypatch):
    def slow_for_the_denoiser(cache, key, **options):
        time.sleep(0.1 * (key.get("component") == "denoiser"))
        return lookup(cache, key, **options)

    lookup = CacheClient.lookup
    monkeypatch.setattr(CacheClient, "lookup", slow_for_the_denoiser)
    kiln.draw()
    assert compiler.builds == ["denoiser", "vae_decoder"]


def test_callers_who_miss_together_share_one_build(replica, compiler, tmp_path):
    models = {"demo": "demo", "tuned": str(write_fine_tune(tmp_path / "tuned"))}
    compiler.may_finish.clear()
    with replica(models=models, max_builds=4) as kiln, ThreadPoolExecutor(6) as callers:
        waiting = []
        calls = [
            callers.submit(
                kiln.draw, model=model, on_event=lambda e, at=at: waiting.append((at, e))
            )
            for at, model in enumerate([*models] * 3)
        ]
        eventually(lambda: len({at for at, e in waiting if e.HasField("compiling")}) == 6)
        eventually(lambda: sorted(states(kiln.list_engines())) == ["BUILDING"] * 2 + ["QUEUED"] * 2)
        compiler.may_finish.set()
        seen = sorted(outcomes(call.result().engines)[0] for call in calls)
    assert seen == ["BUILT"] * 3 + ["REBOUND"] * 3
    assert sorted(compiler.builds) == ["denoiser", "vae_decoder"]


def test_fail_names_the_fields_and_starts_no_build(kiln, compiler):
    kiln.draw()
    with pytest.raises(EngineMissError, match=r"differs in batch, width.*Compile") as caught:
        kiln.draw(miss_policy="fail", width=96, batch_size=2)
    assert caught.value.mismatch == ("batch", "width")
    assert len(compiler.builds) == len(kiln.list_engines()) == 2


@pytest.mark.parametrize(
    ("change", "denoiser", "decoder"),
    [
        ({"width": 96}, ["width"], ["width"]),
        ({"guidance_scale": 1}, ["variant"], None),
        ({"negative_prompt": "red " * 76}, ["prompt_tokens"], None),
    ],
)
def test_a_new_shape_names_its_field_and_keeps_the_old_engine(kiln, change, denoiser, decoder):
    assert [list(use.mismatch) for use in kiln.draw().engines] == [[], []]
    uses = kiln.draw(**change).engines
    assert outcomes(uses) == ["BUILT", "BUILT" if decoder else "LOADED"]
    assert [list(use.mismatch) for use in uses] == [denoiser, decoder or []]
    assert outcomes(kiln.draw(miss_policy="fail").engines) == ["LOADED", "LOADED"]


def test_one_guided_image_and_two_unguided_are_different_engines(kiln):
    guided, unguided = kiln.draw(), kiln.draw(guidance_scale=0, batch_size=2)
    assert guided.engines[0].key != unguided.engines[0].key


def test_values_that_are_not_shapes_never_compile(kiln):
    kiln.compile()
    for change in ({"seed": 7}, {"steps": 3}, {"scheduler": "ddim"}, {"guidance_scale": 9}):
        assert outcomes(kiln.draw(miss_policy="fail", **change).engines) == ["LOADED", "LOADED"]


def test_a_checkpoint_under_another_name_is_a_hit_and_a_shared_vae_too(
    replica, demo_copy, tmp_path
):
    tuned = write_fine_tune(tmp_path / "tuned", parts=["unet"])
    with replica(models={"demo": "demo", "copy": str(demo_copy), "tuned": str(tuned)}) as kiln:
        kiln.draw()
        assert outcomes(kiln.draw(model="copy").engines) == ["LOADED", "LOADED"]
        assert outcomes(kiln.draw(model="tuned").engines) == ["REBOUND", "LOADED"]


def test_an_upgraded_runtime_is_a_miss_that_names_the_version(replica, compiler):
    with replica() as kiln:
        kiln.draw()
    compiler.version = "2"
    with replica() as kiln:
        assert [list(use.mismatch) for use in kiln.draw().engines] == [["runtime_version"]] * 2


def test_compile_takes_examples_and_components_and_is_idempotent(kiln, compiler):
    example = GenerateRequest(prompt="red " * 80, width=96)
    assert states(kiln.compile_dry_run(requests=[example])) == ["MISSING", "MISSING"]
    assert not compiler.builds
    assert not kiln.list_engines()
    (denoiser,) = kiln.compile(requests=[example, example], components=["denoiser"])
    assert (denoiser.shape.width, denoiser.shape.prompt_tokens) == (96, 154)
    assert outcomes(kiln.compile([(96, 128)], prompt_tokens=154)) == ["LOADED", "BUILT"]
    kiln.generate(example.prompt, width=96, steps=1, miss_policy="fail")
    assert len(compiler.builds) == 2


def test_deep_cache_needs_one_more_engine_for_every_interval(kiln):
    kiln.compile()
    with pytest.raises(EngineMissError, match="shallow step of the denoiser"):
        kiln.draw(deep_cache_interval=2, miss_policy="fail")
    assert outcomes(kiln.compile(deep_cache=True)) == ["LOADED", "LOADED", "BUILT"]
    assert outcomes(kiln.draw(steps=4, deep_cache_interval=3).engines) == ["LOADED"] * 3


def test_a_dry_run_sees_what_the_cache_has(replica):
    with replica() as first, replica() as second:
        first.compile(components=["vae_decoder"])
        assert states(second.compile_dry_run()) == ["MISSING", "CACHED"]
        assert states(first.compile_dry_run()) == ["MISSING", "LOADED"]


def test_a_build_goes_on_when_its_caller_leaves(kiln, compiler):
    def leave(event):
        if states(kiln.list_engines()) == ["BUILDING", "QUEUED"]:
            raise KeyboardInterrupt

    compiler.may_finish.clear()
    with pytest.raises(KeyboardInterrupt):
        kiln.compile(on_event=leave)
    compiler.may_finish.set()
    eventually(lambda: states(kiln.list_engines()) == ["LOADED", "LOADED"])


def test_a_failed_build_is_reported_and_not_repeated(kiln, compiler):
    compiler.failure = "the compiler said no"
    for call in (kiln.compile, kiln.compile, kiln.draw):
        with pytest.raises(BuildFailedError, match=r"said no\nIt is tried again in \d+ s"):
            call()
    result = kiln.draw(miss_policy="eager")
    assert outcomes(result.engines) == ["EAGER", "EAGER"]
    assert "said no" in result.engines[0].reason
    assert states(kiln.list_engines()) == ["FAILED", "FAILED"]
    assert len(compiler.builds) == 2


def test_a_failed_build_is_tried_again_after_its_wait(replica, compiler):
    compiler.failure = "out of disk"
    with replica(build_retry_seconds=1) as kiln:
        with pytest.raises(BuildFailedError):
            kiln.compile()
        compiler.failure = ""
        eventually(lambda: outcomes(kiln.draw(miss_policy="eager").engines) == ["LOADED"] * 2)
        assert [engine.error for engine in kiln.list_engines()] == ["", ""]


@pytest.mark.parametrize("error", [0.002, float("nan")])
def test_a_wrong_engine_is_neither_used_nor_published(replica, compiler, tmp_path, error):
    compiler.error = error
    with cache_server(tmp_path / "shared") as address, replica(cache=address) as kiln:
        with pytest.raises(BuildFailedError, match="differs from eager"):
            kiln.compile()
        assert outcomes(kiln.draw(miss_policy="eager").engines) == ["EAGER", "EAGER"]
        with CacheClient(address) as cache:
            assert cache.stats().entries == 0


def test_a_rebound_engine_is_checked_too(replica, compiler, tmp_path):
    models = {"demo": "demo", "tuned": str(write_fine_tune(tmp_path / "tuned"))}
    with replica(models=models) as kiln:
        kiln.compile()
        compiler.error = 0.1
        with pytest.raises(BuildFailedError, match="differs from eager"):
            kiln.compile(model="tuned")
    assert len(compiler.builds) == 2


@pytest.mark.parametrize("fault", ["flipped", "truncated", "unloadable"])
def test_a_bad_cached_plan_is_rebuilt_once(replica, compiler, tmp_path, fault):
    with replica() as kiln:
        kiln.compile()
    for blob in (tmp_path / "cache/blobs").glob("*/*"):
        data = blob.read_bytes()
        blob.write_bytes({"flipped": data[:-1] + b"!", "truncated": data[:5]}.get(fault, data))
    if fault == "unloadable":
        compiler.content = b"another format"
    with replica() as kiln:
        result = kiln.draw()
        assert outcomes(result.engines) == ["BUILT", "BUILT"]
        assert fault == "truncated" or "discarded" in result.warnings[0]
    with replica() as kiln:
        assert outcomes(kiln.draw().engines) == ["FETCHED", "FETCHED"]


def test_an_absent_cache_fails_no_request_and_gets_the_builds_when_it_is_back(replica, tmp_path):
    address = free_address()
    with replica(cache=address) as kiln:
        result = kiln.draw()
        assert outcomes(result.engines) == ["BUILT", "BUILT"]
        assert result.warnings[0].startswith("the cache service failed (UNAVAILABLE)")
        assert list(kiln.draw(height=96).engines[0].mismatch) == ["height"]
        with cache_server(tmp_path / "shared", address), CacheClient(address) as cache:
            eventually(lambda: cache.stats().entries == 8)


def test_a_second_replica_uses_the_embedded_cache_and_takes_it_over(replica):
    with ExitStack() as first_running:
        first = first_running.enter_context(replica())
        with replica() as second:
            first.compile([(64, 64), (96, 96)])
            assert outcomes(second.compile([(64, 64)])) == ["FETCHED", "FETCHED"]
            first_running.close()
            assert outcomes(second.compile([(96, 96)])) == ["FETCHED", "FETCHED"]


def test_engines_past_the_limit_are_unloaded_with_their_files(replica, tmp_path):
    with replica(max_engines=2) as kiln:
        kiln.compile([(64, 64)])
        for side in (72, 80, 88):
            with pytest.raises(EngineMissError):
                kiln.draw(width=side, miss_policy="fail")
        assert outcomes(kiln.compile([(64, 64)])) == ["LOADED", "LOADED"]
        kiln.compile([(96, 96)])
        assert [engine.shape.width for engine in kiln.list_engines()] == [96, 96]
        eventually(lambda: len(list(tmp_path.glob("scratch/*/*/plan.bin"))) == 2, 10)
        assert outcomes(kiln.compile([(64, 64)])) == ["FETCHED", "FETCHED"]


def test_pending_builds_are_limited(replica, compiler):
    compiler.may_finish.clear()
    with replica(max_pending_builds=2) as kiln:
        kiln.draw(miss_policy="eager")
        assert "max_pending_builds" in kiln.draw(miss_policy="eager", width=96).engines[0].reason
        with pytest.raises(ResourceExhaustedError, match="max_pending_builds"):
            kiln.draw(width=96)


def test_a_full_queue_refuses_with_a_delay_and_frees_the_places_of_those_who_leave(
    replica, compiler
):
    compiler.may_finish.clear()
    with replica(max_running_requests=1, max_queued_requests=1) as kiln:
        queued = []
        with ThreadPoolExecutor(2) as callers:
            calls = [callers.submit(kiln.draw, timeout=5, on_event=queued.append) for _ in "ab"]
            eventually(lambda: sum(event.HasField("queued") for event in queued) == 2)
            with pytest.raises(ResourceExhaustedError, match="queue is full") as caught:
                kiln.draw()
        assert caught.value.retry_after > 0
        assert [type(call.exception()) for call in calls] == [DeadlineExceededError] * 2

        def is_admitted():  # the server hears of a deadline a moment after its caller does
            with suppress(ResourceExhaustedError):
                return kiln.draw(miss_policy="eager")

        eventually(is_admitted, 10)


def test_many_misses_at_once_do_not_starve_the_embedded_cache(kiln, caplog):
    def miss(number):
        with pytest.raises(EngineMissError):
            kiln.draw(width=8 * number, height=8, miss_policy="fail")

    with ThreadPoolExecutor(48) as callers:
        list(callers.map(miss, range(1, 49)))
    assert "cache service failed" not in caplog.text


def test_a_cache_that_never_answers_fails_no_request(replica):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        replica(cache=f"127.0.0.1:{silent.getsockname()[1]}", cache_timeout_seconds=1) as kiln,
    ):
        result = kiln.draw()
    assert outcomes(result.engines) == ["BUILT", "BUILT"]
    assert "DEADLINE_EXCEEDED" in result.warnings[0]


def test_a_data_directory_that_cannot_hold_plans_is_refused(replica, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(FailedPreconditionError, match=r"noexec.*--data-dir"), replica():
        pass
