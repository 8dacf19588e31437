"""The product's promise, with separate processes and the real compiler."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import write_fine_tune
from tests.support.pictures import EQUAL_DB, describe, diffusers_pipeline, oracle, outcomes, psnr
from tests.support.servers import eventually
from warmkiln import CacheClient, Client, EngineMissError, EngineState, FailedPreconditionError
from warmkiln_service.system.processes import ServerProcess

PROMPT = "a red circle"
EXACT = "--device=cpu", "--precision=fp32"


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    home = tmp_path_factory.mktemp("fleet") / "Zoë's data: $HOME"
    home.mkdir()
    with ExitStack() as stack:

        def launch(name, *command, **environment):
            server = ServerProcess(command, home / name, home / f"{name}.log", environment)
            return stack.enter_context(server).address

        yield launch


@pytest.fixture(scope="module")
def cache(start):
    return start("cache", "cache", "serve")


@pytest.fixture(scope="module")
def first(start, cache, tmp_path_factory):
    """It finds torch under a path with a space, as in a checkout in "my projects"."""
    packages = tmp_path_factory.mktemp("installed") / "my packages"
    packages.symlink_to(Path(torch.__file__).parent.parent)
    flags = "--cache", cache, *EXACT, "--max-builds=2"
    with Client(start("first", "serve", *flags, PYTHONPATH=str(packages))) as kiln:
        yield kiln


@pytest.fixture(scope="module")
def cold(first):
    """The fleet's first request, and its events."""
    events = []
    return first.generate(PROMPT, seed=1, miss_policy="wait", on_event=events.append), events


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return write_fine_tune(tmp_path_factory.mktemp("models") / "tuned")


@pytest.fixture(scope="module")
def second(start, cache, cold, tuned):
    """It has no compiler, so whatever it runs, it did not build."""
    flags = "--cache", cache, *EXACT, "--model=demo=demo", f"--model=tuned={tuned}"
    flags += ("--warm-from-traffic=0",)
    with Client(start("second", "serve", *flags, CXX="/no/such/g++", PATH="")) as kiln:
        yield kiln


def test_a_cold_request_is_built_and_the_next_loaded(first, cold):
    result, events = cold
    assert outcomes(result.engines) == ["BUILT", "BUILT"]
    assert {(use.backend, use.precision) for use in result.engines} == {("inductor", "fp32")}
    assert EngineState.ENGINE_STATE_BUILDING in {event.compiling.state for event in events}
    assert result.timings.compile_wait_seconds > 0
    assert psnr(result.images[0], oracle(PROMPT, 1)) >= EQUAL_DB
    assert describe(result.images[0]) == ("red", "circle")
    again = first.generate(PROMPT, seed=1)
    assert outcomes(again.engines) == ["LOADED", "LOADED"]
    assert again.files == result.files


@pytest.mark.parametrize("scheduler", ["ddim", "euler_a", "dpmpp_2m_karras", "lcm"])
def test_one_engine_serves_every_kind_of_timestep(first, cold, eager, scheduler):
    options = {"seed": 2, "steps": 7, "scheduler": scheduler}
    (image,) = first.generate(PROMPT, miss_policy="fail", **options).images
    assert psnr(image, eager.generate(PROMPT, **options).images[0]) >= EQUAL_DB


def test_a_second_replica_fetches(second, cold):
    result = second.generate(PROMPT, seed=1, miss_policy="fail")
    assert outcomes(result.engines) == ["FETCHED", "FETCHED"]
    assert result.files == cold[0].files
    assert [use.rewrites for use in result.engines] == [use.rewrites for use in cold[0].engines]
    assert result.engines[0].rewrites["prompt_projections"] > 0
    assert all(engine.choices for engine in second.list_engines())


def test_other_weights_are_rebound_and_give_their_own_image(second, cache, cold, tuned):
    with CacheClient(cache) as store:
        before = store.stats()
        result = second.generate(PROMPT, model="tuned", seed=1, guidance_scale=3)
        after = store.stats()
    assert outcomes(result.engines) == ["REBOUND", "REBOUND"]
    assert [list(use.mismatch) for use in result.engines] == [["model_hash"]] * 2
    assert (after.entries, after.blob_bytes) == (before.entries + 2, before.blob_bytes)
    assert psnr(result.images[0], cold[0].images[0]) < 30
    assert psnr(result.images[0], oracle(PROMPT, 1, diffusers_pipeline(tuned))) >= EQUAL_DB
    assert second.generate(PROMPT, seed=1).files == cold[0].files


def test_with_no_compiler_a_miss_is_eager_and_says_how_to_get_one(second):
    result = second.generate(PROMPT, seed=1, width=96)
    assert outcomes(result.engines) == ["EAGER", "EAGER"]
    assert "apt-get install g++" in result.engines[0].reason
    assert psnr(result.images[0], oracle(PROMPT, 1, width=96, height=128)) >= EQUAL_DB
    with pytest.raises(FailedPreconditionError, match=r"no C\+\+ compiler"):
        second.compile([(96, 128)])
    inductor = second.server_info().backends[0]
    assert (inductor.can_build, inductor.can_load) == (False, True)


@pytest.mark.slow
def test_a_new_height_is_served_at_once_and_recompiles_behind(first, cold):
    def draw():
        result = first.generate(PROMPT, seed=1, height=104)  # its latents do not halve evenly
        assert psnr(result.images[0], oracle(PROMPT, 1, width=128, height=104)) >= EQUAL_DB
        return result.engines

    uses = draw()
    assert outcomes(uses) == ["EAGER", "EAGER"]
    assert [list(use.mismatch) for use in uses] == [["height"]] * 2
    loaded = {EngineState.ENGINE_STATE_LOADED}
    eventually(lambda: {engine.state for engine in first.list_engines()} == loaded, 500)
    assert outcomes(draw()) == ["LOADED", "LOADED"]
    assert outcomes(first.generate(PROMPT, steps=1).engines) == ["LOADED", "LOADED"]


@pytest.mark.slow
def test_a_new_batch_fails_under_fail_until_it_is_compiled(first, cold):
    with pytest.raises(EngineMissError) as caught:
        first.generate(PROMPT, batch_size=2, miss_policy="fail")
    assert caught.value.mismatch == ("batch",)
    uses = first.compile(batch_sizes=[2])
    assert outcomes(uses) == ["BUILT", "BUILT"]
    assert [list(use.mismatch) for use in uses] == [["batch"]] * 2
    result = first.generate(PROMPT, seed=8, batch_size=2, miss_policy="fail")
    assert outcomes(result.engines) == ["LOADED", "LOADED"]
    for image, seed in zip(result.images, (8, 9), strict=True):
        assert psnr(image, oracle(PROMPT, seed)) >= EQUAL_DB
