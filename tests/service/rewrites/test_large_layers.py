"""The rewrites of a transformer's linear layers: rotated int8, Strassen's, and weights in bf16."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import int8_twin
from tests.support.graphs import FixedTuner, Rewritten, error
from tests.support.zoo import seeded
from warmkiln_service import kernels
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.quantized.packing import in_bf16, packed
from warmkiln_service.models.weights import Weights

WIDTH = 64


def written_out_rms(x):
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)


def swiglu_beside_attention(x):
    attended, both = torch.cat([x, 2 * x], -1).split([WIDTH // 2, WIDTH * 3 // 2], -1)
    gates, values, _ = both.chunk(3, -1)
    return torch.cat([attended.sin(), F.silu(gates) * values], -1)


# What comes before the layer, and whether its kernel takes that over. `row` is for each image.
BEFORE = {
    "layer norm": (lambda x, row: F.layer_norm(x, [WIDTH]) * (1 + row) + row.sin(), True),
    "norm's own gain": (lambda x, row: row * F.layer_norm(x, [WIDTH], row[0, 0], row[1, 0]), True),
    "rms norm": (lambda x, row: (F.rms_norm(x, [WIDTH], row[0, 0], 1e-5) + row) * row, True),
    "written out": (lambda x, row: row[0, 0] * written_out_rms(x), True),
    "swiglu": (lambda x, row: swiglu_beside_attention(x), True),
    "geglu": (lambda x, row: x.cos() * F.gelu(x), True),
    "sliced": (lambda x, row: F.gelu(x.repeat(1, 1, 2)[..., 16:80], approximate="tanh"), True),
    "a row for each place": (lambda x, row: F.layer_norm(x, [WIDTH]) * x[:1].cos(), False),
    "norm of two sides": (lambda x, row: F.layer_norm(x, [5, WIDTH]), False),
    "another's norm": (lambda x, row: x * torch.rsqrt(x.cos().pow(2).mean(-1, True) + 1e-6), False),
    "gate of one row": (lambda x, row: x * F.silu(row), False),
}
AFTER = {
    "residual": (lambda made, x, row: made + x, True),
    "gated": (lambda made, x, row: x + row * made, True),
    "gate for each place": (lambda made, x, row: x + made * x[:1], False),
    "halved residual": (lambda made, x, row: torch.add(made, x, alpha=0.5), False),
}


def stack(inputs=WIDTH, outputs=WIDTH):
    with seeded():
        block = nn.ModuleDict({"proj": nn.Linear(inputs, outputs)})
    return nn.ModuleDict({"blocks": nn.ModuleList([block])}).requires_grad_(False)


def given(width=WIDTH, tokens=5):
    with seeded():
        return {"x": torch.randn(2, tokens, width), "row": torch.randn(2, 1, width)}


def between(before=lambda x, row: x, after=lambda made, x, row: made):
    def run(layers, inputs):
        return {"output": after(layers["blocks"][0]["proj"](before(**inputs)), **inputs)}

    return run


def in_int8(module, run, inputs, tuner=None, **recipe):
    weights = packed(Weights(module), (), "int8_dynamic")
    recipe = Recipe(quantization="int8_dynamic", packed_int8=True, **recipe)
    return Rewritten(weights.meta_module, run, inputs, recipe, tuner, weights)


def assert_equals_its_twin(graph, module, run, inputs):
    expected = run(int8_twin.rounded(copy.deepcopy(module), "proj"), inputs)["output"]
    assert error(run(module, inputs)["output"], expected) > 1e-3
    assert error(graph.engine(inputs)["output"], expected) < 1e-5


@pytest.mark.parametrize("name", BEFORE)
def test_what_comes_before_an_int8_layer(name):
    module, run = stack(), between(before=BEFORE[name][0])
    graph = in_int8(module, run, given())
    assert graph.places == {"int8": 1} | ({"int8_neighbours": 1} if BEFORE[name][1] else {})
    assert_equals_its_twin(graph, module, run, given())


@pytest.mark.parametrize("name", AFTER)
def test_what_comes_after_an_int8_layer(name):
    module, run = stack(), between(after=AFTER[name][0])
    graph = in_int8(module, run, given())
    assert graph.places == {"int8": 1} | ({"fused_neighbours": 1} if AFTER[name][1] else {})
    assert_equals_its_twin(graph, module, run, given())


@pytest.mark.parametrize("width", [48, 320, 512])
@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_every_route_gives_one_result_and_keeps_no_wide_weight(width, target, is_packed):
    module, run, inputs = stack(width), between(), given(width)
    if is_packed:
        graph = in_int8(module, run, inputs, target=target)
    else:
        recipe = Recipe(quantization="int8_dynamic", quantize_layers="all", target=target)
        graph = Rewritten(module, run, inputs, recipe)
    matrices = [slot.dtype for slot in graph.slots if slot.shape == (WIDTH, width)]
    assert (graph.places, matrices) == ({"int8": 1}, ["int8"])
    assert_equals_its_twin(graph, module, run, inputs)


def test_a_layer_whose_width_fits_no_group_stays_wide():
    module, run, inputs = stack(40), between(), given(40)
    asked = Recipe(quantization="int8_dynamic", quantize_layers="all")
    for graph in (in_int8(module, run, inputs), Rewritten(module, run, inputs, asked)):
        assert graph.places == {}
        assert torch.equal(graph.engine(inputs)["output"], run(module, inputs)["output"])


def test_a_packed_layer_is_widened_if_that_is_faster():
    graph = in_int8(stack(), between(), given(), FixedTuner(-1))
    assert "int8" not in graph.places
    assert (
        1e-3 < error(graph.engine(given())["output"], between()(stack(), given())["output"]) < 0.01
    )


def test_layers_that_read_one_input_round_it_once():
    module = stack()
    module["blocks"][0]["other"] = copy.deepcopy(module["blocks"][0]["proj"])

    def run(layers, inputs):
        return {name: layer(inputs["x"]) for name, layer in layers["blocks"][0].items()}

    calls = Counter(node.target for node in in_int8(module, run, given()).code.graph.nodes)
    assert (calls[kernels.ROUNDED_TOKENS], calls[kernels.INT8_LINEAR]) == (1, 2)


@pytest.mark.parametrize(
    ("width", "tokens", "places"),
    [(2048, 128, {"strassen": 1, "fused_neighbours": 1}), (2048, 5, {"linear": 1})],
)
def test_the_kernels_read_a_bf16_weight_as_it_is_stored(width, tokens, places):
    module, inputs = stack(width, width).bfloat16().float(), given(width, tokens)
    sources = {name: Stored.of(each.bfloat16()) for name, each in module.state_dict().items()}
    weights, run = Weights(module, sources), between(after=AFTER["gated"][0])
    weights = packed(weights, in_bf16(weights))
    graph = Rewritten(weights.meta_module, run, inputs, Recipe(for_profile=True), weights=weights)
    (call,) = (e for e in graph.code.graph.nodes if e.target in (kernels.LINEAR, kernels.STRASSEN))
    assert (graph.places, call.args[1].op) == (places, "placeholder")
    assert error(graph.engine(inputs)["output"], run(module, inputs)["output"]) < 1e-6
