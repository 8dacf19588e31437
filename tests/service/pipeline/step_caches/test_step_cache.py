"""The step cache, against diffusers' first-block cache where that has the model."""

import copy
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from diffusers.hooks import FirstBlockCacheConfig

from tests.support import transformer_models
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import TransformerZoo, request_for
from warmkiln import Client, InvalidArgumentError
from warmkiln_service.scheduling import scheduler

SAME_DB = EQUAL_DB + 10
MODELS = "qwen-image", "klein-base", "z-image", "krea2", "qwen-2.1", "sd3", "ernie"
STEPS = 12


def cached(model, threshold=0.3, **options):
    return request_for(model, steps=STEPS, **options) | {"step_cache_threshold": threshold}


@pytest.fixture(scope="module")
def transformer_zoo(tmp_path_factory):
    """With plain random weights, no two steps would be alike."""

    def calm(name):
        pipeline = make(name)
        for path, weight in pipeline.transformer.named_parameters():
            is_of_time = re.search(r"time|t_embedder", path)
            weight.data *= 0.15 if is_of_time else 1
            if is_of_time and weight.shape[1:] == (256,):
                weight.data.view(-1, 2, 128)[..., :96] = 0  # the time's high frequencies
        return pipeline

    make = transformer_models.make
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformer_models, "make", calm)
        yield TransformerZoo(tmp_path_factory.mktemp("calm"))


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory):
    settings = transformer_zoo.settings(*MODELS)
    server = inference_server(tmp_path_factory.mktemp("steps"), backend="eager", **settings)
    with server as address, Client(address) as client:
        yield client


def test_it_equals_diffusers_with_two_branches(kiln, transformer_zoo, monkeypatch):
    pipeline, request = (
        transformer_zoo.pipeline("qwen-image"),
        request_for("qwen-image", steps=STEPS),
    )
    exact = transformer_zoo.draw(**request)
    monkeypatch.setitem(vars(pipeline), "transformer", copy.deepcopy(pipeline.transformer))
    pipeline.transformer.enable_cache(FirstBlockCacheConfig(0.3))
    expected, result = transformer_zoo.draw(**request), kiln.generate(**cached("qwen-image"))
    assert psnr(exact, expected) + 20 < psnr(result.images[0], expected)
    assert 0 < result.skipped_steps < STEPS - 1


@pytest.mark.parametrize("model", slow_but(MODELS, "klein-base", "z-image"))
def test_each_image_of_a_batch_skips_as_it_does_alone(kiln, model):
    exact, barely = (kiln.generate(**cached(model, each)) for each in (0, 1e-9))
    assert (exact.files, exact.skipped_steps, len(barely.warnings)) == (barely.files, 0, 1)
    assert barely.warnings[0].endswith("no effect, because every step changed by more than that")
    alone = [kiln.generate(**cached(model, seed=seed)) for seed in (7, 8)]
    together = kiln.generate(**cached(model), batch_size=2)
    assert (alone[0].skipped_steps > 0, together.warnings) == (True, [])
    assert 20 < psnr(alone[0].images[0], exact.images[0]) < 70
    assert together.skipped_steps == pytest.approx(sum(each.skipped_steps for each in alone) / 2)
    for solo, image in zip(alone, together.images, strict=True):
        assert psnr(solo.images[0], image) >= SAME_DB


def test_a_request_gives_the_same_image_alone_and_among_others(
    block_replica, graph_compiler, monkeypatch
):
    monkeypatch.setattr(scheduler, "_GRACE_SECONDS", 1)  # a busy machine is slow between steps
    requests = [cached("klein", each, seed=n) for n, each in enumerate([0.15, 0.3, 0.6, 0])]
    with block_replica("klein") as kiln, ThreadPoolExecutor(4) as callers:
        kiln.compile([(64, 64)], [1, 3])
        before, alone = graph_compiler.calls, [kiln.generate(**each) for each in requests]
        skipped = [each.skipped_steps for each in alone]
        assert graph_compiler.calls - before == 4 * 4 * STEPS - 3 * sum(skipped)
        together = list(callers.map(lambda each: kiln.generate(**each), requests))
    assert len(set(skipped)) == 4
    assert sum(each.calls for r in together for each in r.engines[0].shared) >= 2
    for solo, shared in zip(alone, together, strict=True):
        assert psnr(solo.images[0], shared.images[0]) >= SAME_DB
        assert solo.skipped_steps == shared.skipped_steps


def test_a_second_pass_starts_with_no_state(kiln):
    second = {"hires": {"scale": 1, "strength": 0.5, "steps": 2}}  # one step, at the same size
    first, both = (kiln.generate(**cached("z-image", 1, **each)) for each in ({}, second))
    assert first.skipped_steps == both.skipped_steps > 0


def test_a_whole_graph_says_that_it_skips_nothing(compiler, transformer_zoo, tmp_path):
    with inference_server(tmp_path, **transformer_zoo.settings("sd3")) as address:
        result = Client(address).generate(**cached("sd3"), miss_policy="wait")
    assert (result.skipped_steps, len(result.warnings)) == (0, 1)
    assert result.warnings[0].startswith("step_cache_threshold had no effect")


@pytest.mark.parametrize("threshold", [-0.1, 1.5, math.nan, math.inf])
def test_a_threshold_out_of_range_is_refused(kiln, threshold):
    with pytest.raises(InvalidArgumentError, match=r"0.*1") as caught:
        kiln.generate(**cached("sd3", threshold))
    assert caught.value.field == "step_cache_threshold"
