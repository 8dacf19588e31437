"""Embeddings inside a LoRA's file, and the adapters that are refused by their own names."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import loras, webui
from tests.support.cases import request_for
from tests.support.pictures import EQUAL_DB, diffusers_pipeline, psnr
from tests.support.servers import inference_server
from tests.support.zoo import seeded
from warmkiln import Client, FailedPreconditionError, NotFoundError

ON_FLUX = {
    "lora_unet_double_blocks_0_img_attn_proj.lora_down.weight": torch.ones(1, 32),
    "lora_unet_double_blocks_0_img_attn_proj.lora_up.weight": torch.ones(32, 1),
}
FLUX_CONTROL = {
    "img_in.lora_A.weight": torch.ones(2, 128),
    "img_in.lora_B.weight": torch.ones(32, 2),
    "double_blocks.0.img_mod.lin.lora_A.weight": torch.ones(2, 32),
    "double_blocks.0.img_mod.lin.lora_B.weight": torch.ones(192, 2),
    "single_blocks.0.norm.key_norm.scale": torch.ones(16),
}


@pytest.mark.parametrize(
    ("model", "keys", "written"),
    [
        ("sd", ["bundle_emb.Toy v1.5.string_to_param.*"], "toy V1.5"),
        ("sd", ["emb_params"], "embedding:new"),
        ("sdxl", ["bundle_emb.<toy>.clip_l", "bundle_emb.<toy>.clip_g"], "<toy>"),
    ],
    ids=["AUTOMATIC1111", "ai-toolkit", "OneTrainer"],
)
def test_a_prompt_names_a_loras_embedding(keeper, zoo, offer, model, keys, written):
    pipeline, request = diffusers_pipeline(zoo.home / model), request_for(model)
    with seeded():
        tensors = loras.in_kohya_style(loras.train(pipeline))
        for key, end in zip(keys, ("", "_2"), strict=False):
            parts = {name: getattr(pipeline, name + end) for name in ("tokenizer", "text_encoder")}
            tensors[key] = torch.randn(3, parts["text_encoder"].config.hidden_size)
            pipeline.load_textual_inversion({"<e>": tensors[key]}, **parts)
    expected, as_text = (webui.drawn(pipeline, request, prompt=f"a {e}") for e in ("<e>", written))
    assert psnr(expected, as_text) < EQUAL_DB
    result = keeper.generate(**request | {"prompt": f"a {written} <lora:{offer(tensors)}>"})
    assert psnr(result.images[0], expected) >= EQUAL_DB + 10
    assert (len(result.embedding_hashes), result.warnings) == (1, [])
    with pytest.raises(NotFoundError):
        keeper.generate(**request | {"prompt": f"embedding:{written.removeprefix('embedding:')}"})


def test_a_loras_embedding_comes_before_the_folders_and_a_later_loras(zoo, offer, tmp_path):
    width = diffusers_pipeline(zoo.home / "sd").text_encoder.config.hidden_size
    ink, (own, other) = load_file(zoo.home / "loras/ink.safetensors"), torch.randn(2, 1, width)
    name = offer(ink | {"bundle_emb.toy.emb_params": own})
    offer(ink | {"bundle_emb.toy.emb_params": other}, "later.safetensors")
    for file in ("toy", "toy-box"):
        loras.save({"emb_params": other}, tmp_path / "embeddings" / f"{file}.safetensors")
    settings = {"models": {"sd": str(zoo.home / "sd")}, "lora_dir": zoo.home / "loras"}
    settings |= {"embedding_dir": tmp_path / "embeddings", "backend": "eager"}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        alone, first, both = (
            kiln.generate(**request_for("sd", prompt="toy, toy-box", steps=1), loras=each)
            for each in ([], [name], [name, f"{offer.folder.name}/later"])
        )
    assert alone.embedding_hashes["toy"] != first.embedding_hashes["toy"]
    assert alone.embedding_hashes["toy-box"] == first.embedding_hashes["toy-box"]
    assert both.embedding_hashes == first.embedding_hashes
    assert ["two LoRAs have an embedding 'toy'" in each for each in both.warnings] == [True]


@pytest.mark.parametrize(
    ("pieces", "named"),
    [
        ({"clip_l": torch.zeros(1, 32), "clip_l_out": torch.ones(1, 32)}, "output embeddings"),
        ({"emb_params": torch.ones(76, 32)}, "1 to 75 vectors"),
        ({"emb_params": torch.ones(1, 8)}, "another architecture"),
    ],
)
def test_one_that_cannot_be_used_is_refused_when_it_is_named(keeper, zoo, offer, pieces, named):
    bundled = {f"bundle_emb.toy.{piece}": each for piece, each in pieces.items()}
    name = offer(load_file(zoo.home / "loras/ink.safetensors") | bundled)
    assert keeper.generate(**request_for("sd", steps=1), loras=[name]).warnings == []
    with pytest.raises(FailedPreconditionError, match=named):
        keeper.generate(**request_for("sd", prompt="embedding:toy"), loras=[name])


def test_a_family_that_takes_no_embeddings_says_so(keeper, offer):
    name = offer(ON_FLUX | {f"bundle_emb.toy.{e}": torch.ones(1, 32) for e in ("clip_l", "t5")})
    (warning,) = keeper.generate(**request_for("flux", prompt="toy"), loras=[name]).warnings
    assert warning.endswith("flux takes no embeddings, so prompt has its name as plain text")


def test_there_is_a_limit_to_them(keeper, offer):
    name = offer(ON_FLUX | {f"bundle_emb.{at}.clip_l": torch.ones(1, 1) for at in range(257)})
    with pytest.raises(FailedPreconditionError, match=r"257 embeddings .*at most 256"):
        keeper.generate(**request_for("flux"), loras=[name])


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        (FLUX_CONTROL, r"is a FLUX\.1 control LoRA.*leave it out"),
        ({"lora_controlnet": torch.ones(0)}, "Stability's Control-LoRAs"),
    ],
)
def test_a_control_lora_is_refused_from_its_header(keeper, offer, monkeypatch, tensors, named):
    name, read, read_bytes = offer(tensors), [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    with pytest.raises(FailedPreconditionError, match=named):
        keeper.generate(**request_for("flux"), loras=[name])
    assert ".safetensors" not in {each.suffix for each in read}


def test_a_lora_on_the_128_channels_of_flux_2_is_no_control_lora(keeper, offer):
    tensors = {key: each for key, each in FLUX_CONTROL.items() if key.startswith("img_in")}
    with pytest.raises(FailedPreconditionError, match="another architecture"):
        keeper.generate(**request_for("flux"), loras=[offer(tensors)])


def test_an_ip_adapter_for_a_transformer_is_refused_by_its_name(tmp_path):
    one = torch.ones(2, 2)
    save_file({"ip_adapter_proj_model.proj.weight": one}, tmp_path / "xlabs")
    layers = {f"{at}.to_{each}_ip.weight": one for at in range(2) for each in "kv"}
    torch.save({"image_proj": {"proj.0.weight": one}, "ip_adapter": layers}, tmp_path / "instantx")
    torch.save({"ip_adapter": layers | {"0.norm_ip.linear.weight": one}}, tmp_path / "sd3")
    kinds = {
        "xlabs": "XLabs' IP-Adapter for FLUX.1",
        "instantx": "InstantX's IP-Adapter for FLUX.1",
        "sd3": "InstantX's IP-Adapter for SD3.5",
    }
    adapters = {name: str(tmp_path / name) for name in kinds}
    settings = {"models": {"demo": "demo"}, "ip_adapters": adapters, "backend": "eager"}
    with inference_server(tmp_path / "data", **settings) as address, Client(address) as kiln:
        errors = {each.name: each.error for each in kiln.catalogue().failures}
    assert {name: kind for name, kind in kinds.items() if kind in errors[name]} == kinds
