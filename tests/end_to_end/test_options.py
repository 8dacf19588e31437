"""Engines for the other components, for DeepCache, in int8 and in bf16, from the real compiler."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from diffusers import StableDiffusionImg2ImgPipeline
from PIL import Image

from tests.support import loras
from tests.support.checkpoints import write_tiny_sdxl
from tests.support.pictures import diffusers_pipeline, oracle, outcomes, psnr, share_drawn_right
from tests.support.servers import inference_server
from tests.support.zoo import seeded
from warmkiln import Client

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked_builds")]
PROMPT = "a green square"


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    return write_tiny_sdxl(tmp_path_factory.mktemp("models") / "sdxl")


@pytest.fixture(scope="module")
def ink(tmp_path_factory):
    """A LoRA for the demo, and diffusers' pipeline with it."""
    pipeline = diffusers_pipeline()
    with seeded():
        tensors = loras.in_peft_style(loras.train(pipeline))
    return loras.save(tensors, tmp_path_factory.mktemp("loras") / "ink.safetensors"), pipeline


@pytest.fixture(scope="module")
def servers(tmp_path_factory, sdxl, ink):
    """A build uses one core, so the two servers build side by side."""
    int8 = {
        "components": "text_encoder,denoiser",
        "quantize": "denoiser=int8_dynamic,text_encoder=int8_weights",
        "quantize_layers": "all",
        "loras": {"ink": str(ink[0])},
    }
    bf16 = {
        "models": {"sdxl": str(sdxl)},
        "components": "text_encoder_2,denoiser,vae_encoder",
        "precision": "bf16",
    }
    with ExitStack() as stack, ThreadPoolExecutor(2) as callers:
        started = {}
        for name, settings in {"int8": int8, "bf16": bf16}.items():
            server = inference_server(tmp_path_factory.mktemp(name), **settings)
            kiln = stack.enter_context(Client(stack.enter_context(server)))
            started[name] = kiln, callers.submit(kiln.compile, deep_cache=name == "int8")
        yield started


def test_int8_engines_with_deep_cache_still_draw_what_was_asked(servers, eager):
    kiln, compiling = servers["int8"]
    assert outcomes(compiling.result()) == ["BUILT"] * 3
    options = {"seed": 1, "deep_cache_interval": 3, "scheduler": "euler"}
    result = kiln.generate(PROMPT, miss_policy="fail", **options)
    assert [
        (use.component, use.shape.deep_cache, "int8" in use.rewrites) for use in result.engines
    ] == [
        ("text_encoder", False, True),
        ("denoiser", False, True),
        ("denoiser", True, True),
    ]
    assert share_drawn_right(kiln, deep_cache_interval=3, miss_policy="fail") >= 0.85
    unrounded = eager.generate(PROMPT, **options)
    assert 25 < psnr(result.images[0], unrounded.images[0]) < 70


def test_a_lora_applies_in_both_passes_of_a_quantised_model(servers, ink):
    def by_diffusers(first, second):
        small = oracle(PROMPT, 1, first, steps=4).resize((160, 160), Image.Resampling.LANCZOS)
        again = StableDiffusionImg2ImgPipeline(**second.components, requires_safety_checker=False)
        return oracle(PROMPT, 1, again, steps=4, image=small, strength=0.5)

    kiln, plain, inked = servers["int8"][0], diffusers_pipeline(), ink[1]
    request = {"prompt": PROMPT, "seed": 1, "steps": 4, "hires": 1.25}
    kiln.compile(requests=[request])
    result = kiln.generate(**request, loras=["ink"], miss_policy="fail")
    assert [(use.loras, "int8" in use.rewrites) for use in result.engines] == [(["ink"], True)] * 3
    both, first_only, second_only = (
        psnr(result.images[0], by_diffusers(*passes))
        for passes in ((inked, inked), (inked, plain), (plain, inked))
    )
    assert both > max(first_only, second_only) + 6


def test_bf16_engines_for_sdxl_are_close_to_diffusers(servers, sdxl):
    kiln, compiling = servers["bf16"]
    assert [(use.component, use.backend, use.precision) for use in compiling.result()] == [
        (name, "inductor", "bf16") for name in ("text_encoder_2", "denoiser", "vae_encoder")
    ]
    result = kiln.generate(PROMPT, seed=1, steps=4, miss_policy="fail")
    expected = oracle(PROMPT, 1, diffusers_pipeline(sdxl), steps=4, guidance_scale=5)
    assert 30 < psnr(result.images[0], expected) < 65
