"""Transformers and their LoRAs in their makers' own names, with diffusers' loaders as oracles."""

import copy
import re
from collections import defaultdict

import pytest
import torch
from safetensors.torch import save_file

from tests.support import loras
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import request_for
from tests.support.zoo import seeded
from warmkiln import Client
from warmkiln_service.models import random_transformers

# From diffusers' names to the makers'. Layers that end with one name are joined, in their order.
MAKERS = {
    "klein": {
        r"^transformer_blocks": "double_blocks",
        r"^single_transformer_blocks": "single_blocks",
        r"attn\.to_qkv_mlp_proj": "linear1",
        r"attn\.to_out\.weight": "linear2.weight",
        r"attn\.to_[qkv]\.": "img_attn.qkv.",
        r"attn\.add_[qkv]_proj": "txt_attn.qkv",
        r"attn\.to_out\.0": "img_attn.proj",
        r"attn\.to_add_out": "txt_attn.proj",
        r"attn\.norm_added_(.)\.weight": r"txt_attn.norm.\1_norm.scale",
        r"(double.*)attn\.norm_(.)\.weight": r"\1img_attn.norm.\2_norm.scale",
        r"attn\.norm_(.)\.weight": r"norm.\1_norm.scale",
        r"\.q_norm": ".query_norm",
        r"\.k_norm": ".key_norm",
        r"\.ff\.": ".img_mlp.",
        r"\.ff_context\.": ".txt_mlp.",
        "linear_in": "0",
        "linear_out": "2",
        "x_embedder": "img_in",
        "context_embedder": "txt_in",
        r"time_guidance_embed\.timestep_embedder\.linear_1": "time_in.in_layer",
        r"time_guidance_embed\.timestep_embedder\.linear_2": "time_in.out_layer",
        r"(modulation\w*)\.linear": r"\1.lin",
        "proj_out": "final_layer.linear",
        r"norm_out\.linear": "final_layer.adaLN_modulation.1",
    },
    "z-image-turbo": {
        r"all_(\w+)\.2-1": r"\1",
        r"to_[qkv]\.": "qkv.",
        r"to_out\.0": "out",
        r"norm_([qk])": r"\1_norm",
    },
    "krea2-turbo": {
        r"^transformer_blocks": "blocks",
        r"^text_fusion": "txtfusion",
        r"^img_in": "first",
        r"time_embed\.linear_1": "tmlp.0",
        r"time_embed\.linear_2": "tmlp.2",
        "time_mod_proj": "tproj.1",
        r"txt_in\.linear_1": "txtmlp.1",
        r"txt_in\.linear_2": "txtmlp.3",
        r"txt_in\.norm\.weight": "txtmlp.0.scale",
        r"final_layer\.linear": "last.linear",
        r"final_layer\.norm\.weight": "last.norm.scale",
        r"to_([qkv])\.": r"w\1.",
        r"to_out\.0": "wo",
        "to_gate": "gate",
        r"\.ff\.": ".mlp.",
        r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
    },
    "qwen-image": {},
    "qwen-2.1": {r"img_mlp\.(gate_layer|proj)": "img_mlp.gate_up"},
}
TRAINERS = {
    "ai-toolkit": lambda layer: (f"diffusion_model.{layer}", "lora_A", "lora_B"),
    "musubi": lambda layer: (f"lora_unet_{layer.replace('.', '_')}", "lora_down", "lora_up"),
}


def as_its_makers_save_it(model, tensors):
    joined = defaultdict(list)
    for name, tensor in tensors.items():
        for pattern, theirs in MAKERS[model].items():
            name = re.sub(pattern, theirs, name)
        joined[name].append(tensor)
    if model == "klein":  # shift, then scale
        name = "final_layer.adaLN_modulation.1.weight"
        joined[name] = joined[name][0].chunk(2)[::-1]
    if model == "qwen-2.1":  # the gate comes first
        joined |= {n: each[::-1] for n, each in joined.items() if "gate_up" in n}
    return {name: torch.cat(each) for name, each in joined.items()}


def by_diffusers(zoo, model, tensors):
    """Its image, if the transformer had these weights."""
    pipeline = zoo.pipeline(model)
    with pytest.MonkeyPatch.context() as patch:
        loaded = type(pipeline.transformer).from_single_file(
            dict(tensors), config=str(zoo.home / model), subfolder="transformer"
        )
        patch.setattr(pipeline, "transformer", copy.deepcopy(loaded).float())
        return zoo.draw(**request_for(model))


@pytest.fixture(scope="module")
def originals(transformer_zoo):
    states = {model: transformer_zoo.pipeline(model).transformer.state_dict() for model in MAKERS}
    return {model: as_its_makers_save_it(model, each) for model, each in states.items()}


@pytest.fixture(scope="module")
def kiln(transformer_zoo, originals, tmp_path_factory):
    """Each model is a file with its transformer alone, and some have ComfyUI's prefix."""
    home, models = tmp_path_factory.mktemp("files"), {}
    stray = {"double_blocks.0.img_attn.extra.weight": torch.ones(2)}
    files = {name: (name, each) for name, each in originals.items()}
    files["stray"] = "klein", originals["klein"] | stray
    files["short"] = "klein", dict(list(originals["klein"].items())[1:])
    for at, (name, (model, tensors)) in enumerate(files.items()):
        start, file = "model.diffusion_model." * (at % 2), home / f"{name}.safetensors"
        save_file({start + key: each for key, each in tensors.items()}, file)
        models[name] = {"source": str(file), "config": str(transformer_zoo.home / model)}
    settings = transformer_zoo.settings() | {"models": models, "backend": "eager"}
    with inference_server(home, **settings) as address, Client(address) as client:
        yield client


@pytest.mark.parametrize("model", MAKERS)
def test_a_transformer_alone_takes_the_rest_from_its_config(kiln, transformer_zoo, model):
    result = kiln.generate(**request_for(model))
    assert psnr(result.images[0], transformer_zoo.draw(**request_for(model))) >= EQUAL_DB + 10


def test_a_tensor_too_many_or_too_few_is_named(kiln):
    failures = {each.name: each.error for each in kiln.catalogue().failures}
    assert failures.keys() == {"stray", "short"}
    assert "img_attn.extra.weight" in failures["stray"]
    assert "1 tensors are missing, such as time_guidance_embed" in failures["short"]


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("model", MAKERS)
def test_a_lora_on_every_layer_is_applied(kiln, transformer_zoo, originals, model, trainer):
    tuned, lora = dict(originals[model]), {}
    layers = (n for n, each in tuned.items() if each.ndim == 2 and n.endswith(".weight"))
    with seeded():
        for name in list(layers):
            (rows, columns), rank = tuned[name].shape, loras.RANK
            down, up = torch.randn(rank, columns) / columns**0.5, torch.randn(rows, rank) / 8
            key, first, second = TRAINERS[trainer](name.removesuffix(".weight"))
            lora |= {f"{key}.{first}.weight": down, f"{key}.{second}.weight": up}
            lora |= {f"{key}.alpha": torch.tensor(rank / 2)} if trainer == "musubi" else {}
            tuned[name] = tuned[name] + up @ down / (2 if trainer == "musubi" else 1)
    loras.save(lora, transformer_zoo.lora_file(name := f"{model}-{trainer}"))
    expected = by_diffusers(transformer_zoo, model, tuned)
    assert psnr(expected, transformer_zoo.draw(**request_for(model))) < EQUAL_DB
    result = kiln.generate(**request_for(model, loras=[name]))
    assert (psnr(result.images[0], expected) >= EQUAL_DB + 10, result.warnings) == (True, [])


@pytest.mark.parametrize(
    ("source", "denoiser", "encoders"),
    [
        ("random:flux", 11.9, 4.9),
        ("random:klein", 3.9, 4.0),
        ("random:zimage", 6.2, 4.0),
        ("random:qwen-image", 20.4, 8.3),
    ],
)
def test_a_random_model_has_the_published_billions_of_weights(source, denoiser, encoders):
    parts = random_transformers.on_meta_device(source, None).components

    def billions(start):
        chosen = (each for name, each in parts.items() if name.startswith(start))
        return round(sum(each.num_parameters() for each in chosen) / 1e9, 1)

    assert (billions("transformer"), billions("text_encoder")) == (denoiser, encoders)
