"""What no plan can stand for runs in eager PyTorch, with one warning."""

import gc
import types
import weakref

import pytest
import torch
from diffusers.hooks import apply_layerwise_casting
from diffusers.models.transformers.transformer_flux2 import Flux2AttnProcessor
from torch import nn

from tests.support.families import WIDTH, alive
from tests.support.pictures import EQUAL_DB, outcomes
from tests.support.scripts import Mixer, MixerModel, decibels, draw, make
from warmkiln import AccelerationWarning
from warmkiln_service.acceleration import engine_table

SEEN = []


class Halving(Flux2AttnProcessor):
    def __call__(self, *given):
        return tuple(each / 2 for each in super().__call__(*given))


def change_the_processor(block):
    block.attn.set_processor(Halving())


def add_a_hook(block):
    block.ff.register_forward_hook(lambda layer, given, result: -result)


def add_a_hook_before(block):
    block.ff.linear_out.register_forward_pre_hook(lambda layer, given: -given[0])


def replace_a_layer(block):
    block.ff.act_fn = nn.GLU()
    block.attn.norm_q = nn.Identity()


def replace_a_forward(block):
    block.ff.forward = lambda tokens: tokens * 3


def cast_in_layers(block):
    apply_layerwise_casting(block, torch.float8_e5m2, torch.float32)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (change_the_processor, "attention processor was changed"),
        (add_a_hook, "has a hook"),
        (add_a_hook_before, "has a hook"),
        (replace_a_layer, "layer was replaced"),
        (replace_a_forward, "forward was replaced"),
        (cast_in_layers, "has a hook"),
    ],
)
def test_a_change_inside_a_block(accelerate, change, cause):
    pipeline, plain = make("klein"), make("klein")
    handle = accelerate(pipeline)
    before = draw("klein", pipeline)
    for block in (*pipeline.transformer.transformer_blocks, *plain.transformer.transformer_blocks):
        change(block)
    expected = draw("klein", plain)
    assert decibels(before, expected) < EQUAL_DB
    with pytest.warns(AccelerationWarning, match=cause) as warned:
        for _ in range(2):
            assert decibels(draw("klein", pipeline), expected) > EQUAL_DB + 30
    assert len(warned) == 1
    assert outcomes(handle.engines) == ["EAGER"] and cause in handle.engines[0].reason


@pytest.mark.parametrize("path", ["transformer", "transformer.blocks.1"])
def test_a_model_or_a_block_that_is_replaced_is_freed(accelerate, path):
    pipeline, plain = make("community"), make("community")
    handle = accelerate(pipeline)
    before = draw("community", pipeline)
    weight = weakref.ref(pipeline.transformer.blocks[1].out.weight)
    for each in (pipeline, plain):
        other = alive(MixerModel)
        other.blocks[1].gain = -1.0
        if path == "transformer":
            each.transformer = other
        else:
            each.transformer.blocks[1] = other.blocks[1]
    del other
    gc.collect()
    assert weight() is None
    plain.transformer.load_state_dict(pipeline.transformer.state_dict())
    assert decibels(expected := draw("community", plain), before) < EQUAL_DB
    with pytest.warns(AccelerationWarning, match=f"{path}.* was replaced") as warned:
        for _ in range(2):
            assert decibels(draw("community", pipeline), expected) > EQUAL_DB + 30
    assert len(warned) == 1
    handle.remove()


def test_the_engine_is_back_when_the_hook_has_gone(accelerate):
    pipeline = make("community")
    handle, layer = accelerate(pipeline), pipeline.transformer.blocks[0].out
    with layer.register_forward_hook(lambda *given: None), pytest.warns(AccelerationWarning):
        draw("community", pipeline)
    draw("community", pipeline)
    assert outcomes(handle.engines) == ["LOADED"]


def test_a_call_that_needs_gradients_gets_them(accelerate):
    model, latents = alive(MixerModel).requires_grad_(True), torch.randn(1, 4, 8, 8)
    (expected,) = torch.autograd.grad(model(latents, 0.5).sum(), model.blocks[0].out.weight)
    handle = accelerate(model)
    with torch.inference_mode():
        model(latents, 0.5)
    assert outcomes(handle.engines) == ["BUILT"]
    with pytest.warns(AccelerationWarning, match="gradients") as warned:
        model(latents, 0.5).sum().backward()
    assert torch.equal(model.blocks[0].out.weight.grad, expected)
    assert (len(warned), outcomes(handle.engines)) == (1, ["EAGER"])


class Counting(Mixer):
    calls = 0

    def forward(self, tokens, shift):
        self.calls += 1
        return super().forward(tokens, shift) / self.calls


class Recording(Mixer):
    def forward(self, tokens, shift):
        SEEN.append(tokens)
        return super().forward(tokens, shift) / len(SEEN)


class Steered(Mixer):
    def __init__(self):
        super().__init__()
        self.steering = types.SimpleNamespace(strength=2)

    def forward(self, tokens, shift):
        return super().forward(tokens, shift) * self.steering.strength


class Branching(Mixer):
    def forward(self, tokens, shift):
        return super().forward(tokens, shift) if tokens.sum() > 0 else tokens


class Overwriting(Mixer):
    def forward(self, tokens, shift):
        return super().forward(tokens, shift.mul_(2))


class Dropping(Mixer):
    def __init__(self):
        super().__init__()
        self.norm = nn.Dropout(0.5)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Counting, "changes its own attributes"),
        (Recording, "the variable SEEN"),
        (Steered, "steering is a SimpleNamespace"),
        (Branching, "cannot be traced"),
        (Overwriting, "writes into a tensor"),
        (Dropping, "training mode"),
    ],
)
@torch.no_grad()
def test_code_that_is_more_than_a_graph(accelerate, kind, cause):
    def three_results(start=lambda block: None):
        SEEN.clear()
        torch.manual_seed(0)
        block, tokens, shift = kind(), torch.randn(1, 5, WIDTH), torch.ones(1, 1, WIDTH)
        start(block)
        return torch.stack([block(tokens, shift) for _ in range(3)])

    with pytest.warns(AccelerationWarning, match=cause) as warned:
        assert torch.equal(three_results(accelerate), three_results())
    assert len(warned) == 1


def test_autocast_and_a_hook_on_every_module(accelerate):
    pipeline, calls = make("community"), []
    accelerate(pipeline)
    latents = torch.randn(1, 4, 8, 8)
    with torch.autocast("cpu"), pytest.warns(AccelerationWarning, match="autocast"):
        assert pipeline.transformer(latents, 0.5).dtype == torch.bfloat16
    hook = nn.modules.module.register_module_forward_hook(lambda m, *rest: calls.append(m))
    with hook, pytest.warns(AccelerationWarning, match="every module"):
        pipeline.transformer(latents, 0.5)
    assert pipeline.transformer.blocks[1].out in calls


class Scaled(nn.Linear):
    def forward(self, tokens, scale):
        return super().forward(tokens) * scale


@torch.no_grad()
def test_a_number_that_always_changes_stops_making_plans(accelerate, call_compiler, monkeypatch):
    monkeypatch.setattr(engine_table, "MAX_FORMS", 2)
    layer, tokens = Scaled(16, 16), torch.randn(3, 16)
    expected = layer(tokens, 1)
    accelerate(layer)
    with pytest.warns(AccelerationWarning, match="over 2 ways"):
        for scale in range(2, 6):
            torch.testing.assert_close(layer(tokens, scale), expected * scale)
    assert len(call_compiler.builds) == 2
