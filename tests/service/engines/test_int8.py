"""Rotated int8 through real servers, against a twin that is made of comfy-kitchen's layers."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import comfy_files, int8_twin
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.transformer_zoo import request_for
from warmkiln import FailedPreconditionError
from warmkiln_service.backends.inductor import InductorBackend
from warmkiln_service.config.recipe import Recipe

IN_INT8 = {"quantize": "denoiser=int8_dynamic"}
MODEL, IN_BLOCKS = "krea2-turbo", r"^transformer_blocks\.\d+\.(attn|ff)\."
REQUEST = request_for(MODEL, steps=1)
SAME_DB = EQUAL_DB + 10


def with_twin(zoo, request, *how):
    own = zoo.pipeline(request["model"])
    with pytest.MonkeyPatch.context() as patch:
        twin = int8_twin.rounded(copy.deepcopy(own.transformer), *how)
        patch.setitem(vars(own), "transformer", twin)
        return zoo.draw(**request)


def from_a_file(zoo, file, form, **settings):
    """A server's settings, and the weights that the file means."""
    tensors = zoo.pipeline(MODEL).transformer.state_dict()
    meant = comfy_files.write(tensors, form, file, only=IN_BLOCKS, **settings)
    return {"models": {MODEL: {"source": str(file), "config": str(zoo.home / MODEL)}}}, meant


def test_an_engine_equals_its_twin_and_keeps_no_wide_copy(block_replica, transformer_zoo):
    request = request_for("klein-wide", steps=1)
    wide = 4 * transformer_zoo.pipeline("klein-wide").transformer.num_parameters()
    expected = with_twin(transformer_zoo, request, "transformer_blocks")
    with block_replica("klein-wide", **IN_INT8) as kiln:
        on_a_miss = kiln.generate(**request)
        result = kiln.generate(**request, miss_policy="wait")
        (size,) = {e.size_bytes for e in kiln.server_info().residents if e.kind == "engine"}
    assert psnr(result.images[0], expected) > psnr(transformer_zoo.draw(**request), expected) + 3
    assert dict(on_a_miss.engines[0].rewrites) == {"int8_weights": 2 * 12 + 2 * 2}
    rewrites = result.engines[0].rewrites
    assert (rewrites["int8"], size < 0.5 * wide) == (12 + 2, True)
    # Five norms and three gates, and then five residuals.
    assert (rewrites["int8_neighbours"], rewrites["fused_neighbours"]) == (8, 5)


def test_a_convrot_file_is_multiplied_in_int8_by_default(block_replica, transformer_zoo, tmp_path):
    chosen, meant = from_a_file(transformer_zoo, tmp_path / "model.bin", "int8-convrot-16")
    widened = transformer_zoo.draw_with(meant, **REQUEST)
    expected = with_twin(transformer_zoo, REQUEST, IN_BLOCKS, 16)
    with block_replica(**chosen) as kiln:
        on_a_miss, result = (kiln.generate(**REQUEST, miss_policy=p) for p in ("eager", "wait"))
    (use,) = result.engines
    assert use.rewrites["int8"] > 0
    assert use.key_fields["quantization"].startswith("int8_dynamic")
    assert psnr(result.images[0], expected) > psnr(widened, expected) + 3
    assert dict(on_a_miss.engines[0].rewrites) == {}
    assert psnr(on_a_miss.images[0], widened) > psnr(widened, expected) + 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "marks", "settings", "is_rounded"),
    [
        ("int8-convrot-16", {"full_precision_matrix_mult": True}, {}, False),
        ("int8-convrot-16", {"full_precision_matrix_mult": True}, IN_INT8, False),
        ("int8-convrot-16", {}, {"disable_rewrites": "int8"}, False),
        ("int8-by-row", {}, {}, False),
        ("int8-by-row", {}, IN_INT8, True),
    ],
)
def test_other_files_are_multiplied_in_int8_only_when_asked_and_not_marked(
    block_replica, transformer_zoo, tmp_path, form, marks, settings, is_rounded
):
    chosen, meant = from_a_file(transformer_zoo, tmp_path / "model.bin", form, **marks)
    with block_replica(**chosen, **settings) as kiln:
        result = kiln.generate(**REQUEST, miss_policy="wait")
    assert ("int8" in result.engines[0].rewrites) == is_rounded
    least = EQUAL_DB if is_rounded else SAME_DB
    assert psnr(result.images[0], transformer_zoo.draw_with(meant, **REQUEST)) >= least


def test_a_lora_is_merged_before_the_rounding_or_runs_beside_it(block_replica, transformer_zoo):
    request = request_for(MODEL, loras=[{"name": MODEL, "scale": 1.5}])
    expected = transformer_zoo.draw(**request)
    unchanged = psnr(transformer_zoo.draw(**request_for(MODEL)), expected)
    with block_replica(MODEL, **IN_INT8) as kiln:
        for method, examples in {"merged": [], "factors": [request]}.items():
            kiln.compile([(64, 64)], requests=examples)
            result = kiln.generate(**request, miss_policy="fail")
            assert (result.engines[0].lora_method, "int8" in result.engines[0].rewrites) == (
                method,
                True,
            )
            assert psnr(result.images[0], expected) > unchanged + 10


def test_requests_share_a_batch_and_get_their_own_pictures(block_replica):
    request, together = request_for(MODEL, steps=40), threading.Barrier(2)

    def draw(seed):
        together.wait()
        return kiln.generate(**request | {"seed": seed}, miss_policy="fail")

    with block_replica(MODEL, **IN_INT8) as kiln, ThreadPoolExecutor(2) as callers:
        alone = [kiln.generate(**request | {"seed": seed}, miss_policy="wait") for seed in (1, 2)]
        results = list(callers.map(draw, (1, 2)))
    for result, own in zip(results, alone, strict=True):
        assert result.engines[0].shared
        assert psnr(result.images[0], own.images[0]) >= SAME_DB


@pytest.mark.parametrize(("capability", "has_int8"), [((7, 0), False), ((7, 5), True)])
def test_a_gpu_before_turing_is_refused(monkeypatch, capability, has_int8):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    backend, recipe = InductorBackend(torch.device("cuda:0")), Recipe(quantization="int8_dynamic")
    assert backend.capabilities.multiplies_int8 == has_int8
    if has_int8:
        assert backend.adapt(recipe, "denoiser").target == "gpu"
    else:
        with pytest.raises(FailedPreconditionError, match=r"cuda:0 cannot multiply.*Turing"):
            backend.adapt(recipe, "denoiser")
