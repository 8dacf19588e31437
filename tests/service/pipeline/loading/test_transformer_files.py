"""Transformers and their LoRAs in their makers' own names, with diffusers' loaders as oracles."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from tests.support import loras
from tests.support.makers_names import MAKERS, as_its_makers_save_it
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import request_for
from tests.support.zoo import seeded
from warmkiln import Client
from warmkiln_service.models.random import transformers as random_transformers

TRAINERS = {
    "ai-toolkit": lambda layer: (f"diffusion_model.{layer}", "lora_A", "lora_B"),
    "musubi": lambda layer: (f"lora_unet_{layer.replace('.', '_')}", "lora_down", "lora_up"),
}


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
    assert "img_attn.extra" in failures["stray"]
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
