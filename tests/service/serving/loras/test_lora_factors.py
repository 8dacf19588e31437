"""LoRAs as factors beside a transformer's weights, and when they are merged in their place."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch

from tests.support import loras
from tests.support.cases import HIRES
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import eventually
from tests.support.trainer import Trainer
from tests.support.transformer_zoo import request_for
from tests.support.zoo import seeded
from warmkiln import WarmkilnError
from warmkiln_service.engines.choosing import chooser
from warmkiln_service.engines.choosing.records import Loras

SAME_DB = EQUAL_DB + 10
MODEL = "klein"
REQUEST = request_for(MODEL)


@pytest.fixture(scope="module")
def offered(transformer_zoo):
    """Other ranks, layers outside the blocks, half precision, a DoRA, and split keys."""
    kinds = {
        "outer": (["x_embedder", "proj_out", "to_qkv_mlp_proj"], {"r": 20}),
        "lengths": (["to_v"], {"use_dora": True}),
    }
    for name, (targets, settings) in kinds.items():
        with seeded(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(loras, "RANK", settings.pop("r", loras.RANK))
            module = copy.deepcopy(transformer_zoo.pipeline(MODEL).transformer)
            tensors = loras.in_peft_style(
                {"transformer": loras.trained(module, targets, **settings)}
            )
        halves = {key: each.to(torch.bfloat16) for key, each in tensors.items()}
        loras.save(halves, transformer_zoo.lora_file(name))
    split, start = Trainer(transformer_zoo, MODEL, "transformer"), "single_transformer_blocks.0"
    for name, rows in {"attn.to_v": slice(64, 96), "proj_mlp": slice(96, None)}.items():
        split.pair(f"{start}.{name}", f"{start}.attn.to_qkv_mlp_proj", rows=rows)
    loras.save(split.tensors, transformer_zoo.lora_file("split"))


def with_loras(*names, scale=0.6):
    return REQUEST | {"loras": [{"name": each, "scale": scale} for each in names]}


def method(result):
    return result.engines[0].lora_method


def test_factors_and_merging_draw_the_same(block_replica, graph_compiler, transformer_zoo, offered):
    sets = [MODEL], ["outer"], [MODEL, "outer"], ["outer", "lengths"], ["outer", "split"]
    with block_replica(MODEL) as kiln:
        kiln.compile([(64, 64)])
        plain = kiln.generate(**REQUEST)
        merged = [kiln.generate(**with_loras(*each), miss_policy="fail") for each in sets]
        assert len(graph_compiler.builds) == 1
    with block_replica(MODEL) as kiln:
        uses = kiln.compile(requests=[with_loras(MODEL)])
        assert [each.key_fields.get("loras") for each in uses] == [None, "factors"]
        factored = [kiln.generate(**with_loras(*each), miss_policy="fail") for each in sets]
        assert kiln.generate(**REQUEST).files == plain.files
        held = {(each.kind, tuple(each.loras)) for each in kiln.server_info().residents}
    assert {loras for kind, loras in held if kind != "factors"} == {(), ("outer", "lengths")}
    assert psnr(factored[0].images[0], transformer_zoo.draw(**with_loras(MODEL))) >= SAME_DB
    for first, second, before in zip(merged, factored, [plain, *merged], strict=False):
        assert (method(first), method(second), second.warnings) == ("merged", "factors", [])
        assert psnr(first.images[0], before.images[0]) < EQUAL_DB
        assert psnr(first.images[0], second.images[0]) >= SAME_DB
    assert (method(plain), len(graph_compiler.builds)) == ("", 2)


def test_a_set_that_keeps_coming_is_merged_if_there_is_room(block_replica):
    for room, last in {"1GB": "merged", "1KiB": "factors"}.items():
        with block_replica(MODEL, exact_after_requests=2, lora_cache_size=room) as kiln:
            kiln.compile(requests=[with_loras(MODEL)])
            methods = [method(kiln.generate(**with_loras(MODEL))) for _ in range(3)]
        assert methods == ["factors", "factors", last]


def test_with_no_room_the_plan_for_factors_is_built_behind(block_replica, graph_compiler):
    with block_replica(MODEL, lora_cache_size="1KiB") as kiln:
        kiln.compile([(64, 64)])
        assert method(kiln.generate(**with_loras(MODEL), miss_policy="fail")) == "merged"
        assert len(graph_compiler.builds) == 1
        assert kiln.generate(**with_loras(MODEL)).engines[0].backend == "fake"
        eventually(lambda: method(kiln.generate(**with_loras(MODEL))) == "factors")


@pytest.mark.slow
def test_both_passes_of_hires_run_a_lora_in_one_way(
    block_replica, transformer_zoo, monkeypatch, caplog
):
    plain = request_for("z-image-turbo", steps=4, **HIRES)
    request = plain | {"loras": [{"name": "z-image-turbo", "scale": 1.5}]}
    expected = transformer_zoo.draw(**request)
    assert psnr(expected, transformer_zoo.draw(**plain)) < EQUAL_DB

    def methods():
        result = kiln.generate(**request)
        assert psnr(result.images[0], expected) >= SAME_DB
        return [each.lora_method for each in result.engines]

    def arrives_between_the_passes(known, variant):
        return next(answers) if variant.takes_factors else known.is_loaded(variant)

    def one_of_each(needs, facts, rules):
        first, second = (replace(each, loras=None) for each in needs)
        as_factors = replace(second, loras=Loras(can_merge=False))
        return [*for_request([first], facts, rules), *for_request([as_factors], facts, rules)]

    for_request = chooser.for_request
    answers = itertools.chain([False], itertools.repeat(True))
    with block_replica("z-image-turbo", exact_after_requests=3) as kiln:
        kiln.compile(requests=[request])
        with monkeypatch.context() as patch:
            patch.setattr(chooser._KnownFacts, "is_ready", arrives_between_the_passes)
            assert methods() == ["merged"] * 2
        assert [methods() for _ in range(3)] == [["factors"] * 2] * 2 + [["merged"] * 2]
        monkeypatch.setattr(chooser, "for_request", one_of_each)
        with pytest.raises(WarmkilnError) as caught:
            kiln.generate(**request)
        assert caught.value.code.name == "INTERNAL"
        assert "would drop the LoRA" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"offload": "sequential"}, {"precision": "bf16"}], ids=str)
def test_factors_offloaded_and_at_half_precision(block_replica, changes):
    with block_replica(MODEL, **changes) as kiln:
        kiln.compile([(64, 64)])
        request = with_loras(MODEL, scale=1.5)
        plain, merged = (kiln.generate(**each).images[0] for each in (REQUEST, request))
        kiln.compile(requests=[request])
        result = kiln.generate(**request)
    assert method(result) == "factors"
    assert psnr(result.images[0], merged) > psnr(plain, merged) + 10
