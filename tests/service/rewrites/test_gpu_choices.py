"""How a GPU's build reads packed weights and chooses kernels, as far as a CPU can show it."""

import time

import pytest
import torch
from torch import nn

from tests.support.graphs import Rewritten
from tests.support.transformer_zoo import request_for
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.quantized.formats import type_name
from warmkiln_service.models.quantized.packed_layers import Packing, with_packed_layers
from warmkiln_service.rewrites.gpu.widening import from_bf16, from_e4m3
from warmkiln_service.rewrites.tuning import PYTORCH, Tuner

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("widen", "integers", "dtype"),
    [(from_e4m3, torch.int8, E4M3), (from_bf16, torch.int16, torch.bfloat16)],
)
def test_every_code_is_widened_exactly(widen, integers, dtype):
    codes = torch.arange(torch.iinfo(integers).min, torch.iinfo(integers).max + 1).to(integers)
    expected = codes.view(dtype).float()
    torch.testing.assert_close(
        widen(codes, torch.float32), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("kind", [type_name(E4M3), "bfloat16", "nvfp4", "mxfp8"])
def test_an_older_gpus_plan_takes_no_type_that_it_cannot_read(kind):
    def run(module, inputs):
        return {"output": module(inputs["ids"].long())}

    packing = Packing(kind, blocks={"nvfp4": 2, "mxfp8": 1}.get(kind, 0))
    layers = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 16, bias=False)).to("meta")
    module = with_packed_layers(layers, {"0": packing, "1": packing}).to_empty(device="cpu")
    generator = torch.Generator().manual_seed(0)
    for each in module.requires_grad_(False).parameters():
        each.copy_(torch.rand(each.shape, generator=generator) * 8 + 120)
    inputs = {"ids": torch.tensor([[1.0, 7.0]])}
    graph = Rewritten(module, run, inputs, Recipe(target="gpu"))
    assert graph.places["widening"] == 2
    assert not {each.dtype for each in graph.slots} & {type_name(E4M3), "bfloat16"}
    assert torch.equal(graph.engine(inputs)["output"], run(module, inputs)["output"])


def failing(error):
    def run():
        raise error

    return run


def test_a_candidate_that_raises_drops_out():
    tuner, broken = Tuner(), failing(RuntimeError("no kernel for this shape"))
    assert tuner.fastest("one", lambda: {"broken": broken, "sound": list}) == "sound"
    assert tuner.fastest("all", lambda: {"broken": broken}) == PYTORCH


def test_but_a_lack_of_memory_fails_the_build():
    with pytest.raises(torch.OutOfMemoryError):
        Tuner().fastest("", lambda: {"large": failing(torch.OutOfMemoryError()), "small": list})


@pytest.mark.parametrize(("steady", "chosen"), [(0.9e-3, "flash"), (0.4e-3, "cudnn")])
def test_a_stall_at_each_new_size_must_be_made_up_for(monkeypatch, steady, chosen):
    clock, stalls, tuner = [0.0], [0.4], Tuner()
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    monkeypatch.setattr(tuner, "_measure", lambda candidates: {"flash": 1e-3, "cudnn": steady})
    new = {"flash": list, "cudnn": lambda: clock.extend(stalls) or stalls.clear()}
    assert tuner.fastest("", dict, lambda: new) == chosen


@pytest.mark.slow
@pytest.mark.parametrize("model", ["klein", "flux"])
def test_rotating_before_the_join_draws_the_same(block_replica, graph_compiler, model):
    graph_compiler.target, pictures = "gpu", []
    requests = request_for(model), request_for(model, width=96, batch_size=2)
    for disabled in ([], ["rotary"]):
        with block_replica(model, precision="bf16", disable_rewrites=disabled) as kiln:
            results = [kiln.generate(**each, miss_policy="wait") for each in requests]
        assert results[0].engines[0].rewrites.get("rotary", 0) == (0 if disabled else 2)
        pictures.append([each.files for each in results])
    assert pictures[0] == pictures[1]
