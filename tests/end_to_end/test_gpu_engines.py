"""Inductor's engines on a GPU at half precision, where they replay CUDA graphs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.pictures import outcomes, psnr, share_drawn_right
from tests.support.servers import inference_server
from tests.support.transformer_zoo import request_for
from warmkiln import Client

pytestmark = pytest.mark.gpu


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=pytest.mark.xdist_group(each)) for each in ("fp16", "bf16")],
)
def server(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("data")

    def start(**settings):
        return inference_server(home, device="cuda", precision=request.param, **settings)

    with start(max_builds=3) as address, Client(address) as kiln:
        assert outcomes(kiln.compile()) == ["BUILT"] * 3
    gc.collect()  # its graphs go, and the pool that they shared
    return start


def test_engines_have_the_gpus_rewrites_and_draw_what_was_asked(server):
    with server() as address, Client(address) as kiln:
        text, denoiser, decoder = kiln.generate("a red circle", miss_policy="fail").engines
        assert outcomes([text, denoiser, decoder]) == ["FETCHED"] * 3
        assert denoiser.key_fields["hardware"].startswith("sm_")
        assert {"attention", "fused_qkv", "group_norm"} <= set(denoiser.rewrites)
        assert share_drawn_right(kiln, miss_policy="fail") >= 0.9


def test_requests_that_take_turns_on_a_graph_get_what_they_would_with_none(server):
    def draw(kiln, seed):
        prompt = ("a red circle", "a blue square")[seed % 2]
        return kiln.generate(prompt, seed=seed, miss_policy="fail", preview_every=3).images[0]

    plain = {"inductor": {"cuda_graphs": False}}
    with server(backend_options=plain) as address, Client(address) as kiln:
        alone = [draw(kiln, seed) for seed in range(6)]
    with server() as address, Client(address) as kiln, ThreadPoolExecutor(3) as callers:
        together = list(callers.map(lambda seed: draw(kiln, seed), range(6)))
    assert min(map(psnr, alone, together)) >= 60


@pytest.mark.xdist_group("int8")
def test_int8_on_tensor_cores_draws_what_diffusers_does(transformer_zoo, tmp_path):
    request = request_for("klein-wide")
    settings = transformer_zoo.settings("klein-wide") | {"components": ["denoiser", "text_encoder"]}
    settings |= {"quantize": "denoiser=int8_dynamic", "quantize_layers": "all", "device": "cuda"}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        result = kiln.generate(**request, miss_policy="wait")
    assert [use.rewrites.get("int8") for use in result.engines] == [None, 14]
    assert psnr(result.images[0], transformer_zoo.draw(**request)) > 30
