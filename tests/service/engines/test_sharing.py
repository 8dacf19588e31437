"""Replicas with a data directory each and one cache, with a compiler that takes no time."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from tests.support.certificates import Authority
from tests.support.checkpoints import write_fine_tune
from tests.support.pictures import outcomes, states
from tests.support.servers import cache_server, eventually, free_address, inference_server
from warmkiln import BuildFailedError, CacheClient, Client, FailedPreconditionError, cli
from warmkiln_service.backends.base import Availability

READ, WRITE = "reader-0123456789", "writer-0123456789"


@pytest.fixture
def address():
    return free_address()


@pytest.fixture
def serve_cache(tmp_path, address):
    @contextmanager
    def start(**settings):
        with cache_server(tmp_path / "cache", address, **settings), CacheClient(address) as client:
            yield client

    return start


@pytest.fixture
def cache(serve_cache):
    with serve_cache() as client:
        yield client


@pytest.fixture
def replica(compiler, tmp_path, address):
    @contextmanager
    def start(name, **settings):
        settings = {"cache": address, "replica": name, "components": "denoiser"} | settings
        with inference_server(tmp_path / name, **settings) as at, Client(at) as client:
            client.draw = partial(client.generate, "a red circle", steps=1, miss_policy="wait")
            client.states = lambda: states(client.list_engines())
            yield client

    return start


@pytest.fixture
def tokens(tmp_path):
    for token in (READ, WRITE):
        (tmp_path / token).write_text(token)
    return {"read_token_file": tmp_path / READ, "write_token_file": tmp_path / WRITE}


def test_one_that_never_builds_does_without_and_loads_what_another_publishes(
    cache, replica, compiler
):
    with replica("server", build="never") as server, replica("builder") as builder:
        (use,) = server.draw(miss_policy="eager").engines
        assert (outcomes([use]), "never builds" in use.reason) == (["EAGER"], True)
        eventually(lambda: server.states() == ["WAITING"])
        builder.compile()
        eventually(lambda: server.states() == ["LOADED"])
    assert compiler.builds == ["denoiser"]


def test_one_that_never_builds_waits_for_a_build_but_not_for_ever(cache, replica, compiler):
    compiler.may_finish.clear()
    with replica("builder") as builder, ThreadPoolExecutor(1) as caller:
        builder.draw(miss_policy="eager")
        eventually(lambda: builder.states() == ["BUILDING"])
        compiler.availability = lambda: Availability(cannot_build="no compiler")
        with replica("server", build="never", build_wait_seconds=1) as server:
            waiting = caller.submit(server.draw)
            eventually(lambda: server.states() == ["WAITING"])
            with pytest.raises(FailedPreconditionError, match=r"no other started.*call Compile"):
                server.draw(width=96)
            compiler.may_finish.set()
            assert outcomes(waiting.result().engines) == ["FETCHED"]
            assert server.states() == ["LOADED"]


def test_a_build_longer_than_its_lease_keeps_it_through_a_restart_of_the_cache(
    serve_cache, replica, compiler
):
    compiler.may_finish.clear()
    with replica("first", build_lease_seconds=4) as first, replica("second") as second:
        with serve_cache():
            for kiln, state in ((first, "BUILDING"), (second, "WAITING")):
                kiln.draw(miss_policy="eager")
                eventually(lambda kiln=kiln, state=state: kiln.states() == [state])
        with serve_cache() as cache:
            eventually(lambda: time.time() > cache.stats().builds[0].started_unix_seconds + 4.5)
            compiler.may_finish.set()
            eventually(lambda: second.states() == ["LOADED"])
    assert compiler.builds == ["denoiser"]


def test_replicas_share_out_the_work_and_a_queued_engine_is_fetched_at_once(
    cache, replica, compiler
):
    compiler.may_finish.clear()
    with replica("first") as first, replica("second") as second:
        first.draw(miss_policy="eager", width=64)
        eventually(lambda: first.states() == ["BUILDING"])
        first.draw(miss_policy="eager", width=96)
        second.draw(miss_policy="eager", width=64)
        eventually(lambda: second.states() == ["WAITING"])
        held, compiler.may_finish = compiler.may_finish, type(compiler.may_finish)()
        compiler.may_finish.set()
        assert outcomes(second.draw(width=96).engines) == ["BUILT"]
        eventually(lambda: first.states() == ["BUILDING", "LOADED"])
        held.set()
        eventually(lambda: second.states() == ["LOADED", "LOADED"])
    assert len(compiler.builds) == 2


def test_a_failed_build_stops_the_fleet_until_an_operator_clears_it(cache, replica, compiler):
    compiler.failure = "the compiler said no"
    with replica("first") as first, replica("second") as second:
        for kiln, words in ((first, "^the"), (second, "^on first/.*, the")):
            with pytest.raises(BuildFailedError, match=f"{words} compiler said no") as caught:
                kiln.compile()
        assert "said no" in second.draw(miss_policy="eager").engines[0].reason
        assert len(compiler.builds) == 1
        compiler.failure = ""
        advice = str(caught.value).split("`")[1].split()
        assert cli.main([*advice[1:], f"--cache={cache.address}"]) == 0
        assert outcomes([*second.compile(), *first.compile()]) == ["BUILT", "FETCHED"]


def test_a_restart_forgets_a_failure_in_the_embedded_cache(replica, compiler):
    compiler.failure = "the compiler said no"
    with replica("lone", cache=None) as kiln, pytest.raises(BuildFailedError, match="a restart"):
        kiln.compile()
    compiler.failure = ""
    with replica("lone", cache=None) as kiln:
        assert outcomes(kiln.compile()) == ["BUILT"]


def test_weights_that_fail_their_check_stop_no_other_model(cache, replica, compiler, tmp_path):
    models = {"demo": "demo", "tuned": str(write_fine_tune(tmp_path / "tuned"))}
    compiler.error = 0.1
    with replica("first", models=models) as first, replica("second", models=models) as second:
        for kiln in (first, second):
            with pytest.raises(BuildFailedError, match="differs from eager"):
                kiln.compile(model="tuned")
        compiler.error = 0
        assert outcomes(second.compile()) == ["BUILT"]
    assert len(compiler.builds) == 2


def test_a_replica_restarts_from_its_copy_and_publishes_what_it_owes(
    serve_cache, replica, compiler
):
    with serve_cache(), replica("builder") as builder, replica("kiln") as kiln:
        builder.compile([(64, 64)])
        kiln.compile([(64, 64)])
    with replica("kiln") as kiln:
        assert outcomes(kiln.compile([(64, 64), (96, 96)])) == ["FETCHED", "BUILT"]
    with serve_cache() as cache, replica("kiln"):
        eventually(lambda: cache.stats().entries == 4)
        with replica("new") as new:
            assert outcomes(new.compile([(96, 96)])) == ["FETCHED"]


def test_the_copy_saves_downloads_but_the_cache_has_the_last_word(cache, replica, tmp_path):
    def start():
        with replica("kiln") as kiln:
            return outcomes(kiln.compile()), cache.stats().bytes_read > 0

    assert [start(), start()] == [(["BUILT"], False), (["FETCHED"], False)]
    for blob in tmp_path.glob("kiln/plans/blobs/*/*"):
        blob.write_bytes(blob.read_bytes().upper())
    assert start() == (["FETCHED"], True)
    for entry in list(cache.entries()):
        cache.remove(entry.key_digest)
    assert start()[0] == ["BUILT"]


def test_the_copy_stays_within_its_size(cache, replica, compiler, tmp_path):
    compiler.content = bytes(20_000)
    with replica("kiln", local_cache_size="50kB") as kiln:
        kiln.compile([(side, side) for side in (64, 72, 80, 88)])
    assert len(list(tmp_path.glob("kiln/plans/blobs/*/*"))) == 2
    assert cache.stats().blobs == 4


def test_a_cache_that_refuses_a_plan_fails_no_request(serve_cache, replica, compiler):
    compiler.content = bytes(20_000)
    with serve_cache(max_size="10kB"), replica("kiln") as kiln:
        result = kiln.draw()
    assert outcomes(result.engines) == ["BUILT"]
    assert "--max-size" in result.warnings[0]


def test_a_plan_that_the_cache_refuses_holds_up_no_other(serve_cache, replica, compiler):
    with replica("kiln") as kiln:
        for side in range(64, 112, 8):
            compiler.content = bytes(100 if side == 88 else 20_000)
            kiln.compile([(side, side)])
        with serve_cache(max_size="10kB") as cache:
            eventually(lambda: cache.stats().entries == 2)


def test_a_read_token_is_enough_to_serve_and_its_builds_stay_its_own(serve_cache, replica, tokens):
    with serve_cache(**tokens), replica("builder", cache_token=WRITE) as builder:
        builder.compile()
        with replica("reader", cache_token=READ) as reader:
            result = reader.draw(width=96)
            assert (outcomes(result.engines), len(result.warnings)) == (["BUILT"], 1)
            assert "PERMISSION_DENIED" in result.warnings[0]
            assert outcomes(reader.draw().engines) == ["FETCHED"]
        assert states(builder.compile_dry_run([(96, 128)])) == ["MISSING"]


def test_one_that_may_not_remove_a_plan_that_does_not_load_fetches_it_once(
    cache, replica, compiler
):
    with replica("builder") as builder:
        builder.compile()
    compiler.content = b"another format"
    with replica("server", build="never", local_copy=False, build_wait_seconds=1) as server:
        for _ in range(2):
            assert outcomes(server.draw(miss_policy="eager").engines) == ["EAGER"]
            eventually(lambda: server.states() == [])
    stats = cache.stats()
    assert (stats.entries, stats.bytes_read) == (2, 2 * stats.blob_bytes)


def test_a_fleet_with_every_protection_on(serve_cache, replica, tokens, tmp_path):
    authority = Authority(tmp_path, "ours")
    certificate, key = authority.issue("both")
    assert cli.main(["cache", "keygen", str(tmp_path / "fleet")]) == 0
    tls = {"cache_ca": authority.file, "cache_client_cert": certificate, "cache_client_key": key}
    builder = tls | {"cache_token": WRITE, "signing_key": tmp_path / "fleet.key"}
    server = tls | {"cache_token": READ, "trusted_keys": tmp_path / "fleet.pub", "build": "never"}
    models = {"tuned": str(write_fine_tune(tmp_path / "tuned"))}
    with ExitStack() as stack:
        protected = {"tls_cert": certificate, "tls_key": key, "tls_client_ca": authority.file}
        stack.enter_context(serve_cache(**tokens, **protected))
        stack.enter_context(replica("builder", **builder)).compile()
        result = stack.enter_context(replica("server", models=models, **server)).draw()
        assert (outcomes(result.engines), list(result.warnings)) == (["REBOUND"], [])
    with replica("server", models=models, **server) as alone:
        assert outcomes(alone.draw().engines) == ["REBOUND"]
