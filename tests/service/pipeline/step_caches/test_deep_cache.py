"""DeepCache, against diffusers' pipeline with a hook that does the same."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.pictures import EQUAL_DB, diffusers_pipeline, oracle, psnr, share_drawn_right

PROMPT = "a blue triangle"


def with_stale_features(pipeline, interval):
    """It runs every layer, but between full steps swaps the deep features for the last ones."""
    last, seen = pipeline.unet.up_blocks[-1], []

    def swap(module, inputs, output):
        seen.append(output)
        return seen[(len(seen) - 1) // interval * interval]

    getattr(last, "attentions", last.resnets)[-2].register_forward_hook(swap)
    return pipeline


@pytest.mark.parametrize(("model", "interval"), [("demo", 3), ("sd2", 2), ("sdxl", 4)])
def test_between_full_steps_the_deep_features_are_reused(eager, model, interval):
    options = {"steps": 7, "guidance_scale": 3}
    result = eager.generate(PROMPT, model=model, seed=1, deep_cache_interval=interval, **options)
    assert [use.shape.deep_cache for use in result.engines] == [False, True, False]
    pipeline = diffusers_pipeline(eager.sources[model])
    assert psnr(result.images[0], oracle(PROMPT, 1, pipeline, **options)) < 55
    expected = oracle(PROMPT, 1, with_stale_features(pipeline, interval), **options)
    assert psnr(result.images[0], expected) > 65


def test_it_is_off_unless_asked_for(eager):
    for interval in (None, 0, 1):
        result = eager.generate(PROMPT, seed=1, steps=4, deep_cache_interval=interval)
        assert [use.shape.deep_cache for use in result.engines] == [False, False]
        assert psnr(result.images[0], oracle(PROMPT, 1, steps=4)) >= EQUAL_DB


@pytest.mark.slow
def test_pictures_still_match_the_prompt(eager):
    assert share_drawn_right(eager, deep_cache_interval=3) >= 0.85


def test_requests_at_once_share_no_state(eager):
    def draw(seed):
        prompt = ("a red circle", "a green square")[seed % 2]
        return eager.generate(prompt, seed=seed, steps=6, deep_cache_interval=1 + seed).files

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(draw, range(4))) == list(map(draw, range(4)))
