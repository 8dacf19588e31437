"""Language models on block plans, which do only the work that is read, and files in bf16."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from tests.support import transformer_models
from tests.support.pictures import EQUAL_DB, outcomes, psnr
from tests.support.servers import inference_server
from tests.support.transformer_models import WIDTH
from tests.support.transformer_zoo import LONG_PROMPT, REFERENCE, request_for
from warmkiln import Client
from warmkiln_service.pipeline.prompts.language_calls import reading_only

SAME_DB = EQUAL_DB + 10
ONLY_TEXT = {"components": ["text_encoder"]}


def resident(kiln, kind, component):
    held = kiln.server_info().residents
    return sum(each.size_bytes for each in held if (each.kind, each.part) == (kind, component))


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        ("klein", 27),
        ("z-image-turbo", 1),
        ("krea2-turbo", None),
        ("qwen-image", 1),
        *(pytest.param(each, None, marks=pytest.mark.slow) for each in ("flux2", "qwen-edit")),
    ],
)
def test_one_plan_reads_every_prompt(block_replica, graph_compiler, transformer_zoo, model, layers):
    prompts = "a", LONG_PROMPT, "a prompt that fills the window, " * 15 + "x" * 20
    with block_replica(model, **ONLY_TEXT) as kiln:
        assert outcomes(kiln.compile(requests=[request_for(model)])) == ["BUILT"]
        for prompt in prompts:
            request, before = request_for(model, prompt=prompt, steps=1), graph_compiler.calls
            result = kiln.generate(**request, miss_policy="fail")
            assert [each for each in result.warnings if "reads only" not in each] == []
            assert psnr(result.images[0], transformer_zoo.draw(**request)) >= SAME_DB
        calls = graph_compiler.calls - before  # any negative prompt is remembered by now
        assert calls == layers if layers else calls > 0
    assert graph_compiler.builds == ["text_encoder"]


def test_a_prompt_with_a_picture_runs_on_the_same_plan(block_replica, transformer_zoo):
    request = request_for("qwen-2.1", steps=1, width=96, **REFERENCE)
    with block_replica("qwen-2.1", **ONLY_TEXT) as kiln:
        kiln.compile([(64, 64)])
        result = kiln.generate(**request, miss_policy="fail")
    assert (outcomes(result.engines), result.warnings) == (["LOADED"], [])
    assert psnr(result.images[0], transformer_zoo.draw(**request, read_at=(96, 64))) >= SAME_DB


@pytest.mark.parametrize(
    ("model", "layers", "padding"), [("klein", 27, True), ("z-image", 1, False)]
)
def test_eager_skips_the_same_work(block_replica, monkeypatch, model, layers, padding):
    lengths, forward = [], Qwen3DecoderLayer.forward

    def counted(layer, tokens, **others):
        lengths.append(tokens.shape[1])
        return forward(layer, tokens, **others)

    request = request_for(model, steps=1, guidance_scale=1.0)
    with block_replica(model, backend="eager") as kiln:
        kiln.generate(**request)
        monkeypatch.setattr(Qwen3DecoderLayer, "forward", counted)
        kiln.generate(**request | {"prompt": "a cat"})
    assert len(lengths) == layers
    assert lengths[0] == 512 if padding else lengths[0] < 64


@pytest.mark.parametrize("offload", ["none", "sequential"])
def test_its_plans_take_a_loras_factors_and_streamed_weights(
    block_replica, transformer_zoo, tmp_path, offload
):
    encoder = copy.deepcopy(transformer_zoo.pipeline("klein").text_encoder)
    generator, tensors = torch.Generator().manual_seed(0), {}
    for path in (f"model.layers.{at}.mlp.down_proj" for at in (0, 20, 27)):  # the last is unread
        weight = encoder.get_submodule(path).weight
        down, up = (torch.randn(size, generator=generator) for size in ((4, WIDTH), (WIDTH, 4)))
        tensors |= {f"text_encoder.{path}.lora_A.weight": down}
        tensors |= {f"text_encoder.{path}.lora_B.weight": up}
        weight.data += up @ down
    save_file(tensors, tmp_path / "words.safetensors")
    plain = request_for("klein", steps=1)
    expected = transformer_zoo.draw_with(encoder.state_dict(), "text_encoder", **plain)
    assert psnr(expected, transformer_zoo.draw(**plain)) < EQUAL_DB
    request = plain | {"loras": [{"name": "words"}]}
    with block_replica("klein", **ONLY_TEXT, lora_dir=tmp_path, offload=offload) as kiln:
        kiln.compile(requests=[request])
        result = kiln.generate(**request, miss_policy="fail")
    (use,) = result.engines
    assert (use.backend, use.lora_method, result.warnings) == ("fake", "factors", [])
    assert psnr(result.images[0], expected) >= SAME_DB


def test_a_state_that_was_left_out_cannot_be_read(transformer_zoo):
    encoder, ids = transformer_zoo.pipeline("klein").text_encoder, torch.tensor([[3, 0, 5, 6]])
    given = {"input_ids": ids, "attention_mask": ids > 0, "output_hidden_states": True}
    states = reading_only(encoder, 9, reads_padding=False)(**given).hidden_states
    expected = encoder(**given).hidden_states[9] * (ids > 0)[..., None]
    assert torch.allclose(states[9], expected, atol=1e-5)
    for index in (10, -1):
        with pytest.raises(RuntimeError, match=f"hidden state {index}, which was left out"):
            states[index]


def test_it_has_an_engine_by_default_without_its_unread_layers(
    graph_compiler, transformer_zoo, tmp_path
):
    encoder = transformer_zoo.pipeline("z-image-turbo").text_encoder
    whole, layer = (
        4 * sum(p.numel() for p in e.parameters()) for e in (encoder, encoder.layers[0])
    )
    settings = transformer_zoo.settings("z-image-turbo")
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        uses = kiln.compile([(64, 64)])
        size = resident(kiln, "engine", "text_encoder")
    assert {use.component for use in uses} == {"text_encoder", "denoiser", "vae_decoder"}
    assert size == pytest.approx(whole - layer, rel=0.01)


@pytest.mark.slow
def test_a_bf16_file_stays_in_bf16_and_draws_what_fp32_does(
    block_replica, graph_compiler, transformer_zoo, tmp_path, monkeypatch
):
    own, request = transformer_zoo.pipeline("klein-wide"), request_for("klein-wide")
    names = "transformer", "text_encoder"
    narrow = copy.copy(own)
    for name in names:
        vars(narrow)[name] = module = copy.deepcopy(getattr(own, name))
        for each in module.parameters():
            each.data = each.data.bfloat16()
    transformer_models.save(narrow, tmp_path / "narrow")
    for name in names:
        monkeypatch.setitem(vars(own), name, getattr(narrow, name).float())
    expected = transformer_zoo.draw(**request)
    settings = {"models": {"klein-wide": str(tmp_path / "narrow")}, "precision": "fp32"}
    with block_replica(**settings, components=["denoiser", "text_encoder"]) as kiln:
        graph_compiler.may_finish.clear()  # it exports in this process, which would disturb eager
        results = [kiln.generate(**request)]
        graph_compiler.may_finish.set()
        results.append(kiln.generate(**request, miss_policy="wait"))
        sizes = {name: resident(kiln, "engine", name) for name in names}
    for result in results:
        assert {use.precision for use in result.engines} == {"fp32"}
        assert psnr(result.images[0], expected) >= SAME_DB + 20
    for name, size in sizes.items():
        assert 1.7 < size / getattr(own, name).num_parameters() < 2.2
