"""Each rewrite keeps a graph's result, applies where it suits, and can be switched off."""

import re
import time

import pytest
import torch
from diffusers.models.upsampling import Upsample2D
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.support import upscalers
from tests.support.checkpoints import load, write_tiny_sdxl
from tests.support.graphs import FixedTuner, Rewritten, error
from tests.support.marks import slow_but
from tests.support.modules import whole
from warmkiln_service.backends.base import MEMO
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.engines.keys.spec import spec_for
from warmkiln_service.engines.loading.verification import example_inputs
from warmkiln_service.pipeline.job import RequestShape
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.tracing.shape_trace import trace_shapes
from warmkiln_service.rewrites import EXACT
from warmkiln_service.rewrites.gpu.group_norm import group_norm
from warmkiln_service.rewrites.tuning import Tuner

SHAPE = Shape(64, 48, 2, True, 77, deep_cache=True)
PICTURE = {"x": torch.randn(2, 32, 5, 6, generator=torch.Generator().manual_seed(0))}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    return {"demo": load("demo", home), "sdxl": load(write_tiny_sdxl(home / "sdxl"), home)}


def checked(model, call, recipe=None, tuner=None):
    """The call's rewritten graph, once it has matched eager PyTorch, and the inputs."""
    spec = spec_for(call, Recipe(), {})
    inputs, repeated = example_inputs(spec), call.component.repeated if call.shape.guided else ()
    facts = {"repeated": repeated, "invariant_inputs": call.component.invariant_inputs}
    module = whole(call.part.weights)
    graph = Rewritten(module, call.component.run, inputs, recipe, tuner, **facts)
    actual = graph.engine(inputs)
    for name, expected in call.component.run(module, inputs).items():
        assert error(actual[name], expected) < 1e-4
    return graph, inputs


def step(model, shape=SHAPE, variant=""):
    return next(
        call
        for call in trace_shapes(RequestShape(model, shape))
        if (call.component.name, call.component.variant) == ("denoiser", variant)
    )


@pytest.mark.parametrize("name", ["demo", pytest.param("sdxl", marks=pytest.mark.slow)])
def test_every_component_keeps_its_result_and_a_denoiser_uses_every_rewrite(models, name):
    model = models[name]
    calls = trace_shapes(RequestShape(model, SHAPE, "image"))
    unsteered = {
        c for c in model.family.components if not re.search("control|image|ip_", c.name + c.variant)
    }
    assert {call.component for call in calls} == unsteered
    places = {call.component: checked(model, call)[0].places for call in calls}
    for_others = {"dense_blocks", "few_pixels", "one_frame", "rotary", "strassen", "widening"}
    assert set(places[step(model).component]) == set(EXACT) - for_others


@pytest.mark.parametrize("place", [0, -2], ids=["in fp32", "paired"])
def test_bf16_has_every_rewrite_and_passes_the_check(models, place):
    call = step(models["demo"])
    module, inputs = whole(call.part.weights), example_inputs(spec_for(call, Recipe(), {}))
    exact = call.component.run(module, inputs)["output"]
    narrow = whole(call.part.weights, "bf16")
    allowed = 2 * error(call.component.run_eager(narrow, "bf16", inputs)["output"], exact)
    cast = {name: each if name == "timestep" else each.bfloat16() for name, each in inputs.items()}
    graph = Rewritten(module, call.component.run, cast, Recipe("bf16"), FixedTuner(place))
    kernels = {"winograd", "upsampler", "linear", "attention", "group_norm", "fused_neighbours"}
    assert kernels <= graph.places.keys()
    assert error(graph.engine(cast)["output"], exact) < allowed


def test_a_layer_that_stays_in_fp32_is_left_to_pytorch():
    layers = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).requires_grad_(False)
    layers._keep_in_fp32_modules = ["1"]

    def run(module, given):
        return {"output": module[1](module[0](given["x"]).float() + given["wide"])}

    inputs = {"x": torch.ones(3, 32).bfloat16(), "wide": torch.ones(3, 32)}
    assert Rewritten(layers, run, inputs, Recipe("bf16")).places == {"linear": 1}


@pytest.mark.parametrize("name", slow_but(EXACT, "linear", "upsampler"))
def test_each_rewrite_can_be_switched_off(models, name):
    call = step(models["sdxl"], variant="" if name == "upsampler" else "shallow")
    places = checked(models["sdxl"], call, Recipe(disabled_rewrites=(name,)))[0].places
    assert name not in places
    assert places


@pytest.mark.parametrize("name", ["demo", pytest.param("sdxl", marks=pytest.mark.slow)])
def test_the_rewrites_for_a_gpu_keep_every_result(models, name):
    calls, recipe = trace_shapes(RequestShape(models[name], SHAPE, "image")), Recipe(target="gpu")
    places = {call.component: checked(models[name], call, recipe)[0].places for call in calls}
    assert places[step(models[name]).component].keys() == {
        *("guidance_prefix", "prompt_projections", "upsampler"),
        *("channels_last", "fused_qkv", "group_norm"),
    }


def test_the_rewrites_for_another_compiler_keep_every_result(models):
    model, small = models["demo"], Shape(32, 24, 1, True, 77)
    graph, _ = checked(model, step(model, small), Recipe(target="other"))
    assert graph.places.keys() == {
        *("guidance_prefix", "prompt_projections", "channels_last", "few_pixels", "upsampler")
    }
    assert "constant_pad_nd" in graph.code.code, "a convolution became a product"


@pytest.mark.parametrize("size", [(2, 32, 67, 1), (1, 64, 24, 40), (3, 32, 130)])
def test_the_gpus_group_norm_is_right_for_any_count_of_pixels_far_from_zero(size):
    picture = 1000 + torch.randn(size, generator=torch.Generator().manual_seed(0))
    gain, offset = torch.linspace(-1, 2, size[1]), torch.linspace(3, 0, size[1])
    expected = nn.functional.group_norm(picture.double(), 8, gain.double(), offset.double())
    assert error(group_norm(picture, 8, gain, offset, 1e-5), expected) < 1e-4


def test_where_pytorch_is_faster_a_layer_is_left_alone(models):
    graph, _ = checked(models["sdxl"], step(models["sdxl"]), tuner=FixedTuner(-1))
    assert graph.places.keys().isdisjoint({"winograd", "upsampler", "linear", "attention"})


def test_the_guidance_prefix_saves_arithmetic_and_only_under_guidance(models):
    def arithmetic(shape, *kept):
        recipe = Recipe(disabled_rewrites=tuple(set(EXACT) - set(kept)))
        graph, inputs = checked(models["demo"], step(models["demo"], shape, "shallow"), recipe)
        with FlopCounterMode(display=False) as counter:
            graph.engine(inputs)
        return counter.get_total_flops()

    unguided, plain = Shape(64, 48, 4, False, 77, deep_cache=True), arithmetic(SHAPE)
    assert arithmetic(SHAPE, "guidance_prefix") < plain == arithmetic(unguided, "guidance_prefix")


def test_keys_and_values_are_computed_once_and_belong_to_the_caller(models):
    graph, inputs = checked(models["sdxl"], step(models["sdxl"], variant="shallow"))
    first = graph.engine(inputs)
    memos = {name: each for name, each in first.items() if name.startswith(MEMO)}
    assert len(memos) == graph.places["prompt_projections"] > 0
    other = {**inputs, "encoder_hidden_states": -inputs["encoder_hidden_states"]}
    again = graph.engine(other | memos)
    assert list(again) == ["output"]
    assert torch.equal(again["output"], first["output"])
    assert not torch.equal(graph.engine(other)["output"], first["output"])


class ToSize(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.up, self.size = Upsample2D(32, use_conv=True), size

    def forward(self, picture):
        return self.up(picture, self.size)


def alone(layer, inputs):
    return {"output": layer(inputs["x"])}


@pytest.mark.parametrize(
    ("layer", "rewrite"),
    [
        (nn.Conv2d(32, 64, 3, padding=1), "winograd"),
        (ToSize(None), "upsampler"),
        (ToSize((10, 12)), "upsampler"),
        (ToSize((9, 12)), "winograd"),
        (nn.Conv2d(32, 64, 1), "linear"),
        (nn.Conv2d(32, 3, 1), None),
        (nn.Conv2d(32, 64, 1, stride=2), "channels_last"),
        (nn.Conv2d(32, 3, 3, padding=1), "channels_last"),
        (nn.Conv2d(32, 64, 3), "channels_last"),
        (nn.Conv2d(32, 64, 3, padding=1, stride=2), "channels_last"),
        (nn.Conv2d(32, 64, 3, padding=1, dilation=2), "channels_last"),
        (nn.Conv2d(32, 64, 3, padding=1, groups=2), "channels_last"),
        (nn.Conv2d(32, 64, 3, padding=1, bias=False), "channels_last"),
        (nn.Conv2d(32, 64, 3, padding=1, padding_mode="circular"), "channels_last"),
        (nn.GroupNorm(8, 32), "group_norm"),
        (nn.GroupNorm(8, 32, affine=False), None),
    ],
)
def test_a_layer_is_rewritten_only_if_it_suits_and_keeps_its_result(layer, rewrite):
    graph = Rewritten(layer.requires_grad_(False), alone, PICTURE)
    assert graph.places == ({rewrite: 1} if rewrite else {})
    assert error(graph.engine(PICTURE)["output"], alone(layer, PICTURE)["output"]) < 2e-5


@pytest.mark.parametrize("plus", [False, True])
def test_an_esrgan_is_left_with_no_join_of_channels_and_keeps_its_result(plus):
    net = upscalers.vivid(upscalers.ESRGAN(num_filters=32, num_blocks=1, plus=plus))
    picture = {"x": PICTURE["x"][:1, :3].contiguous()}
    graph = Rewritten(net.requires_grad_(False), alone, picture)
    # Each of three blocks has four joins, four activations and a gain. Three activations follow.
    assert graph.places["dense_blocks"] == 3 * 9 + 3
    assert error(graph.engine(picture)["output"], alone(net, picture)["output"]) < 1e-4


@pytest.mark.parametrize("method", ["int8_weights", "int8_dynamic"])
@pytest.mark.parametrize(
    ("layers", "place", "quantized"), [("faster", 0, 0), ("faster", -1, 1), ("all", 0, 1)]
)
def test_int8_takes_1x1_convolutions_and_by_default_only_those_that_get_faster(
    method, layers, place, quantized
):
    layer = nn.Sequential(nn.Conv2d(32, 64, 1), nn.Conv2d(64, 4, 1)).requires_grad_(False)
    recipe = Recipe(quantization=method, quantize_layers=layers)
    graph = Rewritten(layer, alone, PICTURE, recipe, FixedTuner(place))
    assert graph.places.get("int8", 0) == quantized
    assert [slot.dtype for slot in graph.slots].count("int8") == quantized
    difference = error(graph.engine(PICTURE)["output"], alone(layer, PICTURE)["output"])
    assert 1e-4 < difference < 0.03 if quantized else difference < 1e-5


def test_the_tuner_takes_the_fastest_by_a_margin_and_times_a_sample_once(monkeypatch):
    spent, tuner = [], Tuner(None)
    monkeypatch.setattr(time, "thread_time", lambda: sum(spent))

    def costing(**seconds):
        return lambda: {name: lambda s=s: spent.append(s) for name, s in seconds.items()}

    assert tuner.fastest("clear", costing(a=2, b=1, c=4)) == "b"
    assert tuner.fastest("close", costing(a=1, b=0.99)) == "a"
    assert tuner.fastest("clear", costing(a=0)) == "b"
    assert tuner.choices["clear"].seconds == {"a": 2, "b": 1, "c": 4}


@pytest.mark.parametrize("model", ["qwen-image", pytest.param("qwen-2.1", marks=pytest.mark.slow)])
def test_a_video_vae_on_one_frame_has_only_2d_convolutions(transformer_zoo, model):
    vae = transformer_zoo.pipeline(model).vae
    inputs = {"x": torch.randn(2, vae.config.z_dim, 1, 3, 4)}

    def decode(module, given):
        return {"output": module.decode(given["x"]).sample}

    graph = Rewritten(vae, decode, inputs)
    assert error(graph.engine(inputs)["output"], decode(vae, inputs)["output"]) < 1e-4
    assert "conv3d" not in graph.code.code


def test_complex_numbers_become_pairs():
    def turn(module, given):
        pairs = torch.view_as_complex(module(given["x"]).unflatten(-1, (-1, 2)))
        turned = pairs * torch.view_as_complex(given["angles"]).unsqueeze(1)
        return {"output": torch.view_as_real(turned).flatten(-2)}

    layer, inputs = nn.Linear(8, 8), {"x": torch.randn(5, 3, 8), "angles": torch.randn(5, 4, 2)}
    graph = Rewritten(layer, turn, inputs)
    assert error(graph.engine(inputs)["output"], turn(layer, inputs)["output"]) < 1e-5
    assert "complex" not in graph.code.code
