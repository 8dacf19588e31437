"""An accelerated pipeline follows what is done to it, and stays on its engines."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch

import warmkiln
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, NoiseInFp32, outcomes
from tests.support.script_changes import follow_every_change
from tests.support.scripts import SIZES, decibels, draw, lora_for, make
from warmkiln_service.acceleration.live_weights import LiveWeights

pytestmark = pytest.mark.filterwarnings("error::warmkiln.AccelerationWarning")
SAME_DB = EQUAL_DB + 30


@pytest.mark.parametrize("name", slow_but(["klein", "sd"], "klein"))
@pytest.mark.slow
def test_any_order_of_changes_equals_a_plain_pipeline(accelerate, name):
    follow_every_change(name, accelerate)


def test_a_second_lora_and_a_second_size_need_no_build(accelerate, call_compiler):
    pipeline, plain = make("klein"), make("klein")
    first, second = lora_for(plain, 1), lora_for(plain, 2, ["to_k", "to_qkv_mlp_proj"], r=24)
    pipeline.load_lora_weights(lora_for(plain, 3, ["to_q", "to_qkv_mlp_proj"]))
    handle = accelerate(pipeline)
    draw("klein", pipeline)
    builds = len(call_compiler.builds)
    for each in (pipeline, plain):
        each.unload_lora_weights()
        each.load_lora_weights(dict(first), adapter_name="ink")
        each.load_lora_weights(dict(second), adapter_name="oil")
        each.set_adapters(["ink", "oil"], [0.5, 1.5])
    for options in ({}, {"attention_kwargs": {"scale": 0.3}}):
        pictures = (draw("klein", each, SIZES[1], **options) for each in (pipeline, plain))
        assert decibels(*pictures) > SAME_DB
    (use,) = handle.engines
    assert (list(use.loras), use.lora_method) == (["ink", "oil"], "factors")
    assert (outcomes([use]), len(call_compiler.builds)) == (["LOADED"], builds)


@pytest.mark.parametrize(("name", "settings"), [("sd", {}), ("sd", {"use_dora": True})])
def test_a_unets_lora_needs_no_build_at_any_scale(accelerate, call_compiler, name, settings):
    pipeline, plain = make(name), make(name)
    accelerate(pipeline)
    before, file = draw(name, pipeline), lora_for(plain, 1, ["to_v", "conv1"], **settings)
    for each in (pipeline, plain):
        each.load_lora_weights(dict(file))
    for scale in (1, 0.4):
        given = {"cross_attention_kwargs": {"scale": scale}}
        expected = draw(name, plain, **given)
        assert decibels(expected, before) < EQUAL_DB
        assert decibels(draw(name, pipeline, **given), expected) > SAME_DB
        before = expected
    assert len(call_compiler.builds) == 1


@pytest.mark.slow
def test_another_precision_gets_its_own_engine(accelerate):
    pipeline, plain = make("klein"), make("klein")
    handle = accelerate(pipeline)
    exact = draw("klein", pipeline)
    with NoiseInFp32():
        narrow, expected = (draw("klein", each.to(torch.bfloat16)) for each in (pipeline, plain))
    assert [(each.precision, each.backend) for each in handle.engines] == [("bf16", "fake")]
    assert decibels(narrow, exact) > decibels(expected, exact) - 3 > 15


def test_a_setting_that_a_layer_reads_gets_its_own_engine(accelerate, call_compiler):
    pipeline, plain = make("community"), make("community")
    accelerate(pipeline)
    before = draw("community", pipeline)
    for each in (pipeline, plain):
        each.transformer.blocks[1].gain = -1.0
    expected = draw("community", plain)
    assert decibels(before, expected) < EQUAL_DB
    assert decibels(draw("community", pipeline), expected) > SAME_DB
    assert call_compiler.builds == ["Mixer", "Mixer"]


@pytest.mark.parametrize("change", ["enable_model_cpu_offload", "enable_group_offload"])
def test_offloading_that_came_first_keeps_its_hooks(accelerate, change):
    pipeline, expected = make("sd"), draw("sd", make("sd"))
    if change == "enable_group_offload":
        pipeline.unet.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
        hook = pipeline.unet.down_blocks[0]._diffusers_hook.get_hook("group_offloading")
    else:
        pipeline.enable_model_cpu_offload(device="cpu")
        hook = pipeline.unet._hf_hook
    handle = accelerate(pipeline)
    calls, usual = [], hook.pre_forward
    hook.pre_forward = lambda *given, **named: calls.append(1) or usual(*given, **named)
    assert decibels(draw("sd", pipeline), expected) > SAME_DB
    assert (outcomes(handle.engines), len(calls)) == (["BUILT"], 2)
    handle.remove()
    assert decibels(draw("sd", pipeline), expected) == float("inf")


def test_only_a_weight_in_another_layout_is_copied_and_it_goes_with_its_source():
    weights = {"plain": torch.randn(4, 8), "turned": torch.randn(4, 8)}
    copies = {}

    def bound(name):
        transform = torch.Tensor.contiguous if name == "plain" else lambda each: each.T.contiguous()
        return LiveWeights(weights, {}, copies).laid_out((name,), "fp32", name, transform)

    assert bound("plain") is weights["plain"]
    assert bound("turned") is bound("turned")
    weights["turned"].data[3, 5] += 1e-3
    assert torch.equal(bound("turned"), weights["turned"].T)
    assert len(copies) == 1
    weights["turned"].data = torch.zeros(4, 8)  # as `.to()` does
    assert not copies


def test_remove_leaves_the_pipeline_as_it_was(accelerate, call_compiler):
    pipeline = make("klein")
    kind, expected = type(pipeline), draw("klein", pipeline)
    attributes = [set(vars(each)) for each in (pipeline, *pipeline.transformer.modules())]
    accelerate(pipeline)
    handle = accelerate(pipeline)  # as when a notebook's cell runs again
    draw("klein", pipeline)
    calls = call_compiler.calls
    handle.remove()
    assert decibels(draw("klein", pipeline), expected) == float("inf")
    assert (type(pipeline), call_compiler.calls) == (kind, calls) and calls
    assert attributes == [set(vars(each)) for each in (pipeline, *pipeline.transformer.modules())]


def test_no_other_pipeline_changes_not_even_a_copy(accelerate, call_compiler, tmp_path):
    pipeline = make("klein")
    accelerate(pipeline)
    copies = copy.deepcopy(pipeline), pickle.loads(pickle.dumps(pipeline))
    pipeline.save_pretrained(tmp_path / "saved")
    saved = type(make("klein")).from_pretrained(tmp_path / "saved")
    for other in (saved, *copies):
        assert type(other) is type(saved)
        assert decibels(draw("klein", other), draw("klein", saved)) == float("inf")
    assert not call_compiler.calls
    draw("klein", pipeline)
    assert call_compiler.calls


def test_a_pipeline_that_is_let_go_is_freed(call_compiler, tmp_path):
    pipeline = make("community")
    warmkiln.accelerate(pipeline, wait=True, data_dir=tmp_path, components=["denoiser"])
    draw("community", pipeline)
    weight = weakref.ref(pipeline.transformer.blocks[0].out.weight)
    del pipeline
    gc.collect()
    assert weight() is None
    assert "warmkiln" not in [each.name for each in threading.enumerate()]
