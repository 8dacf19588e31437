"""Quantised files stay small, and draw what diffusers draws from their dequantised weights."""

import re
from contextlib import contextmanager

import gguf
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.support import comfy_files, loras, quantised_files
from tests.support.pictures import EQUAL_DB, outcomes, psnr
from tests.support.quantised_files import ALL_FORMATS, GGUF_FORMATS, write_denoiser
from tests.support.servers import inference_server
from tests.support.transformer_zoo import request_for
from warmkiln import Client, EngineMissError, FailedPreconditionError
from warmkiln_service.models.formats import gguf_files
from warmkiln_service.models.quantized import gguf_types

SAME_DB = EQUAL_DB + 10
MODEL = "klein-wide"
QUICK = ["Q4_K", "int8-convrot"]
LORA = {"loras": [{"name": MODEL, "scale": 0.5}]}
LLAMA_CPP = {
    "qwen3": {
        r"^(model\.)?layers": "blk",
        r"^(model\.)?embed_tokens": "token_embd",
        r"^(model\.)?norm": "output_norm",
        "lm_head": "output",
        r"self_attn\.o_proj": "attn_output",
        r"self_attn\.(.)_proj": r"attn_\1",
        r"self_attn\.(.)_norm": r"attn_\1_norm",
        r"mlp\.(\w+)_proj": r"ffn_\1",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
    },
    "t5encoder": {
        r"encoder\.block": "enc.blk",
        "shared": "token_embd",
        r"encoder\.final_layer_norm": "enc.output_norm",
        r"layer\.0\.SelfAttention\.relative_attention_bias": "attn_rel_b",
        r"layer\.0\.SelfAttention\.": "attn_",
        r"layer\.0\.layer_norm": "attn_norm",
        r"layer\.1\.layer_norm": "ffn_norm",
        r"layer\.1\.DenseReluDense\.wi_0": "ffn_gate",
        r"layer\.1\.DenseReluDense\.wi(_1)?": "ffn_up",
        r"layer\.1\.DenseReluDense\.wo": "ffn_down",
    },
}


def resident(kiln, part, model):
    residents = (each for each in kiln.server_info().residents if each.part == part)
    return max(each.size_bytes for each in residents if each.model == model and not each.loras)


@pytest.mark.parametrize("kind", GGUF_FORMATS)
@settings(max_examples=5)
@given(seed=st.integers(0, 99), rows=st.integers(1, 3), blocks=st.integers(1, 3))
def test_any_bytes_widen_as_the_gguf_package_says(kind, seed, rows, blocks):
    own = gguf.GGMLQuantizationType[kind]
    size = rows, blocks * gguf.GGML_QUANT_SIZES[own][1]
    data = np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(gguf.dequantize(data, own))
    actual = gguf_types.widened(kind, torch.from_numpy(data))
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize(
    "forms",
    [QUICK[:1], *(pytest.param([e], marks=pytest.mark.slow) for e in ALL_FORMATS if e != QUICK[0])],
    ids="+".join,
)
def test_a_denoiser_stays_small_in_eager_and_on_plans(
    block_replica, transformer_zoo, tmp_path, forms
):
    """On one replica, so a plan that was shared between two packings would show."""
    request, models, expected = request_for(MODEL), {}, {}
    unquantised = transformer_zoo.draw(**request)
    for form in forms:
        chosen, meant = write_denoiser(transformer_zoo, MODEL, form, tmp_path / f"{form}.bin")
        models[form] = chosen["models"][MODEL]
        expected[form] = [transformer_zoo.draw_with(meant, **request | each) for each in ({}, LORA)]
        assert psnr(*expected[form]) < SAME_DB
        assert psnr(expected[form][0], unquantised) < SAME_DB or "int8" in form
    for backend, ran in {"eager": ("eager", "merged"), "auto": ("fake", "factors")}.items():
        # With the tokens left wide, every format gives just what its weights mean.
        with block_replica(models=models, backend=backend, disable_rewrites=["int8"]) as kiln:
            for form in forms:
                kiln.compile([(64, 64)], model=form)
                for options, image in zip(({}, LORA), expected[form], strict=True):
                    result = kiln.generate(
                        **request | options | {"model": form}, miss_policy="fail"
                    )
                    assert psnr(result.images[0], image) >= SAME_DB, form
                    assert result.warnings == []
                assert (result.engines[0].backend, result.engines[0].lora_method) == ran
                size = resident(kiln, "transformer", form)
                assert 0.95 < size / (tmp_path / f"{form}.bin").stat().st_size < 1.15, form


def test_convrot_that_is_ignored_or_in_other_groups_draws_another_picture(
    transformer_zoo, tmp_path
):
    request, files = request_for(MODEL), {"stated": tmp_path / "stated.safetensors"}
    chosen, meant = write_denoiser(transformer_zoo, MODEL, "int8-convrot", files["stated"])
    tensors = load_file(files["stated"])
    wrong = {"ignored": {}, "regrouped": {"convrot": True, "convrot_groupsize": 64}}
    for name, stated in wrong.items():
        descriptor = {"format": "int8_tensorwise", **stated}
        changed = {n: comfy_files.as_tensor(descriptor) for n in tensors if "comfy_quant" in n}
        save_file(tensors | changed, files.setdefault(name, tmp_path / f"{name}.safetensors"))
    models = {name: chosen["models"][MODEL] | {"source": str(file)} for name, file in files.items()}
    expected = transformer_zoo.draw_with(meant, **request)
    with inference_server(tmp_path, backend="eager", models=models) as address:
        drawn = {name: Client(address).generate(**request | {"model": name}) for name in models}
    stated, *others = (psnr(each.images[0], expected) for each in drawn.values())
    assert max(others) < EQUAL_DB - 10 < SAME_DB <= stated


@pytest.mark.slow
def test_a_dora_on_packed_weights_runs_in_eager_and_says_so(
    block_replica, transformer_zoo, tmp_path
):
    chosen, meant = write_denoiser(transformer_zoo, MODEL, "scaled", tmp_path / "model.safetensors")
    name, request = "transformer_blocks.0.attn.to_v", request_for(MODEL)
    plain, weight = transformer_zoo.draw_with(meant, **request), meant[f"{name}.weight"]
    pieces = {"lora_down.weight": torch.ones(4, 256), "lora_up.weight": torch.zeros(256, 4)}
    pieces["dora_scale"] = 3 * weight.norm(dim=1, keepdim=True)
    loras.save({f"{name}.{n}": t for n, t in pieces.items()}, transformer_zoo.lora_file("dora"))
    expected = transformer_zoo.draw_with(meant | {f"{name}.weight": 3 * weight}, **request)
    with block_replica(**chosen) as kiln:
        kiln.generate(**request, miss_policy="wait")
        with pytest.raises(EngineMissError, match="loras"):
            kiln.generate(**request | LORA, miss_policy="fail")
        result = kiln.generate(**request, loras=["dora"])
    assert psnr(plain, expected) < EQUAL_DB < SAME_DB <= psnr(result.images[0], expected)
    assert outcomes(result.engines) == ["EAGER"]
    assert "its weights are packed" in result.engines[0].reason


@pytest.mark.slow
def test_storage_gets_plans_and_streams_into_them(block_replica, transformer_zoo):
    request, images = request_for("klein"), []
    for changes in ({"backend": "eager"}, {}, {"offload": "sequential"}):
        with block_replica("klein", storage="denoiser=fp8", **changes) as kiln:
            images.append((result := kiln.generate(**request, miss_policy="wait")).images[0])
            assert result.engines[0].backend == changes.get("backend", "fake")
    assert psnr(images[0], transformer_zoo.draw(**request)) < SAME_DB
    assert min(psnr(images[0], each) for each in images) >= SAME_DB


@pytest.mark.parametrize("form", ["scaled", "Q4_1", "int8-convrot-16"])
@pytest.mark.parametrize(
    ("model", "part", "architecture"),
    [
        ("z-image-turbo", "text_encoder", "qwen3"),
        ("klein", "text_encoder", "qwen3"),
        ("flux", "text_encoder_2", "t5encoder"),
    ],
)
def test_a_text_encoder_in_a_file_of_its_own(
    transformer_zoo, tmp_path, model, part, architecture, form
):
    def name_for(name):
        for pattern, theirs in LLAMA_CPP[architecture].items():
            name = re.sub(pattern, theirs, name)
        return name

    own = getattr(transformer_zoo.pipeline(model), part).named_parameters()
    tensors = {name: each.detach() * (-1 if each.ndim == 2 else 1) for name, each in own}
    meant = quantised_files.write(
        tensors, form, file := tmp_path / "a file", architecture, name_for
    )
    expected = transformer_zoo.draw_with(meant, part, **(request := request_for(model)))
    assert psnr(expected, transformer_zoo.draw(**request)) < EQUAL_DB
    models = {model: {"source": str(transformer_zoo.home / model), part: str(file)}}
    with inference_server(tmp_path, backend="eager", models=models) as address:
        assert psnr(Client(address).generate(**request).images[0], expected) >= SAME_DB
        assert resident(Client(address), part, model) < 1.15 * file.stat().st_size


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("gguf") / "small.gguf"
    quantised_files.write({"a.weight": torch.ones(2, 32), "a.bias": torch.ones(8)}, "Q8_0", file)
    return file.read_bytes()


def test_each_bad_file_is_refused_by_name(transformer_zoo, tmp_path, small_file):
    weight = {"token_embd.weight": torch.ones(2, 256)}
    quantised_files.write(weight, "Q8_0", tmp_path / "chat", "llama")
    quantised_files.write({"a.weight": torch.ones(2, 256)}, "TQ1_0", tmp_path / "ternary")
    (tmp_path / "cut").write_bytes(small_file[:-8])
    kind = small_file.index(b"a.weight") + len("a.weight") + 4 + 2 * 8
    (tmp_path / "newer").write_bytes(small_file[:kind] + b"\x63" + small_file[kind + 1 :])
    expected = {
        "chat": "is no diffusion model, but a Mistral or Llama",
        "ternary": "a quantisation type that warmkiln cannot use ('TQ1_0')",
        "cut": "is truncated",
        "newer": "99",
        "encoder": "is a GGUF of a 'llama', and does not load as a Qwen3ForCausalLM",
        "third": "it has no text_encoder_3",
    }
    models = transformer_zoo.settings("klein")["models"]
    models |= {name: str(tmp_path / name) for name in list(expected)[:4]}
    models["encoder"] = {"source": models["klein"], "text_encoder": models["chat"]}
    models["third"] = {"source": models["klein"], "text_encoder_3": models["chat"]}
    with inference_server(tmp_path, backend="eager", models=models) as address:
        failures = {each.name: each.error for each in Client(address).catalogue().failures}
    assert {name: text for name, text in failures.items() if expected[name] not in text} == {}
    assert failures.keys() == expected.keys()


@contextmanager
def refused_or_read(file):
    try:
        yield
    except FailedPreconditionError as error:
        assert str(error).startswith(str(file))


@settings(suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(4, 200), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_header_is_read_or_refused_at_once(small_file, tmp_path, changes):
    data = bytearray(small_file)
    for at, value in changes:
        data[at] = value
    (file := tmp_path / "damaged").write_bytes(data)
    with refused_or_read(file):
        for each in gguf_files.read(file).tensors.values():
            assert each.read().shape == each.shape
