"""Transformers at fp16, whose activations may pass its range, and prompts across a change to it."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import request_for
from warmkiln import Client
from warmkiln_service.pipeline.families import FAMILIES
from warmkiln_service.pipeline.precisions import PrecisionRule

MODEL = "z-image-turbo"
REQUEST = request_for(MODEL)
# The norm after each branch undoes these, so the picture at fp32 stays.
GAINS = {
    "attention": {"to_v": 400, "to_out.0": 400},
    "feed_forward": {"w3": 4000, "w2": 400},
}


@pytest.fixture(params=GAINS)
def large_activations(request, transformer_zoo, tmp_path):
    """A checkpoint, and what diffusers draws with it at fp32."""
    transformer = copy.deepcopy(transformer_zoo.pipeline(MODEL).transformer)
    folder = shutil.copytree(transformer_zoo.home / MODEL, tmp_path / "large")
    weights = load_file(file := folder / "transformer/diffusion_pytorch_model.safetensors")
    for layer, gain in GAINS[request.param].items():
        weights |= {n: t * gain for n, t in weights.items() if n.endswith(f".{layer}.weight")}
    weights = {name: each.clone() for name, each in weights.items()}
    save_file(weights, file)
    transformer.load_state_dict(weights)
    latents, prompt = torch.ones(16, 1, 8, 8).half(), torch.ones(4, 32).half()
    (output,) = transformer.half()([latents], torch.ones(1), [prompt], return_dict=False)[0]
    assert not output.isfinite().all(), "it does not overflow in diffusers"
    return folder, transformer_zoo.draw_with(weights, **REQUEST)


def test_z_image_draws_at_fp16(block_replica, large_activations):
    folder, expected = large_activations
    model = {"source": str(folder), "precision": {"default": "fp32", "denoiser": "fp16"}}
    with block_replica(models={MODEL: model}) as kiln:
        results = [kiln.generate(**REQUEST, miss_policy=each) for each in ("eager", "wait")]
    ran = [(each.engines[0].backend, each.engines[0].precision) for each in results]
    assert ran == [("eager", "fp16"), ("fake", "fp16")]
    assert all(psnr(each.images[0], expected) >= EQUAL_DB for each in results)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_z_image_draws_at_fp16_on_real_plans(large_activations, tmp_path):
    folder, expected = large_activations
    model = {"source": str(folder), "precision": {"default": "fp32", "denoiser": "fp16"}}
    settings = {"models": {MODEL: model}, "backend": "inductor", "components": ["denoiser"]}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        result = kiln.generate(**REQUEST, miss_policy="wait")
    assert (result.engines[0].backend, result.warnings) == ("inductor", [])
    assert psnr(result.images[0], expected) >= EQUAL_DB


@pytest.mark.parametrize(
    ("family", "expected"),
    [("qwen-image", "fp32"), ("qwen-image-edit-plus", "fp32"), ("z-image", "fp16")],
)
def test_with_no_bf16_a_denoiser_that_overflows_fp16_runs_at_fp32(family, expected):
    rule = PrecisionRule(in_eager=("fp32", "fp16"))
    assert rule.of(FAMILIES[family], "denoiser", None) == expected
    assert rule.of(FAMILIES[family], "text_encoder", None) == "fp16"


def test_a_reload_that_changes_the_encoders_precision_encodes_again(transformer_zoo, tmp_path):
    def at(precision):
        own = {"default": "fp32", "text_encoder": precision}
        return {"models": {MODEL: {"source": str(transformer_zoo.home / MODEL), "precision": own}}}

    settings, edits = transformer_zoo.settings(MODEL), at("bf16")
    server = inference_server(tmp_path, backend="eager", edits=edits, **settings)
    with server as address, Client(address) as kiln:
        narrow = kiln.generate(**REQUEST).images[0]
        edits |= at("fp32")
        kiln.reload()
        wide = kiln.generate(**REQUEST).images[0]
    expected = transformer_zoo.draw(**REQUEST)
    assert psnr(wide, expected) > psnr(narrow, expected) + 5
