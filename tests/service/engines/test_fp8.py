"""fp8 engines, against a twin in plain PyTorch that shares no code with them."""

import copy
import re

import pytest
import torch

from tests.support import fp8_twin
from tests.support.graphs import Rewritten, error
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import request_for
from warmkiln import FailedPreconditionError, InvalidArgumentError
from warmkiln_service.backends.inductor import InductorBackend
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.quantized.packing import packed
from warmkiln_service.models.quantized.rounded_layers import is_rounded
from warmkiln_service.models.weights import Weights

IN_FP8 = {"quantize": "denoiser=fp8"}


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_layer_equals_its_twin(target, monkeypatch):
    def by_rows(tokens, weight, scales, weight_scales, out_dtype, use_fast_accum):
        """As a GPU's kernel is documented, and with the checks that torch makes for one."""
        given = tokens, weight, scales, weight_scales
        meta = (
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in given
        )
        scaled_mm(*meta, out_dtype=out_dtype, use_fast_accum=use_fast_accum)
        return (tokens.float() @ weight.float() * scales * weight_scales).to(out_dtype)

    if target == "gpu":
        scaled_mm = torch._scaled_mm
        monkeypatch.setattr(torch, "_scaled_mm", by_rows)
    block = torch.nn.ModuleDict({"to_q": torch.nn.Linear(32, 48)})
    module = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([block])}).requires_grad_(False)
    inputs = {"x": torch.randn(2, 5, 32) * torch.logspace(-3, 3, 5)[:, None]}

    def run(layers, given):
        return {"output": layers["blocks"][0]["to_q"](given["x"])}

    weights = packed(Weights(module), (), "fp8")
    recipe = Recipe(quantization="fp8", target=target)
    graph = Rewritten(weights.meta_module, run, inputs, recipe, weights=weights)
    expected = run(fp8_twin.rounded(copy.deepcopy(module), "to_q"), inputs)["output"]
    assert (graph.places["fp8"], error(run(module, inputs)["output"], expected) > 1e-2) == (1, True)
    assert error(graph.engine(inputs)["output"], expected) < {"cpu": 1e-5, "gpu": 3e-3}[target]


def test_an_engine_equals_its_twin_and_keeps_no_wide_copy(block_replica, transformer_zoo):
    request, own = request_for("klein-wide", steps=1), transformer_zoo.pipeline("klein-wide")
    wide = 4 * own.transformer.num_parameters()
    with pytest.MonkeyPatch.context() as patch:
        twin = fp8_twin.rounded(copy.deepcopy(own.transformer), "transformer_blocks")
        patch.setitem(vars(own), "transformer", twin)
        expected = transformer_zoo.draw(**request)
    with block_replica("klein-wide", **IN_FP8) as kiln:
        on_a_miss = kiln.generate(**request)
        result = kiln.generate(**request, miss_policy="wait")
        (size,) = {e.size_bytes for e in kiln.server_info().residents if e.kind == "engine"}
    lossy = psnr(transformer_zoo.draw(**request), expected)
    assert psnr(result.images[0], expected) > max(EQUAL_DB, lossy + 3)
    assert dict(on_a_miss.engines[0].rewrites) == {"fp8_weights": 2 * 12 + 2 * 2}
    assert (result.engines[0].rewrites["fp8"], size < 0.5 * wide) == (12 + 2, True)


@pytest.mark.slow
def test_a_lora_is_merged_before_the_rounding_or_runs_beside_it(block_replica, transformer_zoo):
    request = request_for("klein", loras=[{"name": "klein", "scale": 1.5}])
    expected = transformer_zoo.draw(**request)
    unchanged = psnr(transformer_zoo.draw(**request_for("klein")), expected)
    with block_replica("klein", **IN_FP8) as kiln:
        for method, examples in {"merged": [], "factors": [request]}.items():
            kiln.compile([(64, 64)], requests=examples)
            result = kiln.generate(**request, miss_policy="fail")
            assert result.engines[0].lora_method == method
            assert psnr(result.images[0], expected) > unchanged + 6


@pytest.mark.parametrize("model", ["flux", "z-image", "qwen-image", "krea2", "sd3"])
def test_only_attention_and_feed_forward_layers_are_rounded(transformer_zoo, model):
    layers = transformer_zoo.pipeline(model).transformer.named_modules()
    linear = {path: each for path, each in layers if isinstance(each, torch.nn.Linear)}
    heavy = re.compile(r"\.\d+\.(attn2?|attention|ff|ff_context|feed_forward|\w+_mlp|proj_out)\b")
    chosen = {path for path, each in linear.items() if is_rounded(path, each)}
    assert chosen == set(filter(heavy.search, linear)) != set()


@pytest.mark.parametrize(("capability", "has_fp8"), [((8, 6), False), ((8, 9), True)])
def test_a_gpu_with_no_fp8_is_refused(monkeypatch, capability, has_fp8):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    backend, recipe = InductorBackend(torch.device("cuda:0")), Recipe(quantization="fp8")
    if has_fp8:
        assert backend.adapt(recipe, "denoiser").target == "gpu"
    else:
        with pytest.raises(FailedPreconditionError, match=r"cuda:0 cannot multiply.*storage"):
            backend.adapt(recipe, "denoiser")


def test_fp8_for_a_vae_is_refused(tmp_path):
    server = inference_server(tmp_path, quantize="vae_decoder=fp8")
    with pytest.raises(InvalidArgumentError, match="for the denoiser or a text encoder"), server:
        pass
