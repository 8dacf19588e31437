"""Hires on the families that edit, most of which have no pipeline for image to image."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.support.cases import HIRES, IMAGE, MASK
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import MODELS, request_for
from tests.support.zoo import photo
from warmkiln import Client, InvalidArgumentError

SAME_DB = EQUAL_DB + 10
SIZE = {"width": 96, "height": 96}
EDIT = {"reference_images": [photo((96, 96), 180)], "steps": 4}
EDITORS = "flux2", "klein", "flux3", "flux3-distilled", "kontext", "qwen-edit-plus", "qwen-2.1"


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory):
    settings = transformer_zoo.settings(*MODELS)
    server = inference_server(tmp_path_factory.mktemp("eager"), backend="eager", **settings)
    with server as address, Client(address) as client:
        yield client


@torch.no_grad()
def tokens_of(picture, vae, width):
    """As each family's pipeline scales and packs a reference."""
    mode = "RGBA" if vae.config.get("in_channels") == 4 else "RGB"
    pixels = torch.from_numpy(np.array(picture.convert(mode))).permute(2, 0, 1)[None] / 127.5 - 1
    config = vae.config
    if "z_dim" in config:
        latents = vae.encode(pixels[:, :, None]).latent_dist.mode()[:, :, 0]
        mean, deviation = (torch.tensor(config[n]) for n in ("latents_mean", "latents_std"))
        latents = (latents - mean[:, None, None]) / deviation[:, None, None]
    else:
        latents = vae.encode(pixels).latent_dist.mode()
    tokens = F.pixel_unshuffle(latents, 1 if latents.shape[1] == width else 2).flatten(2).mT
    if hasattr(vae, "bn"):
        return (tokens - vae.bn.running_mean) / (vae.bn.running_var + config.batch_norm_eps).sqrt()
    return tokens if "z_dim" in config else (tokens - config.shift_factor) * config.scaling_factor


def halfway_from(picture, vae):
    """Its second step lands on the picture with the first noise, where a strength of 0.5 starts."""

    def make(own, noise):
        scheduler, seen = copy.deepcopy(own), []
        step = scheduler.step

        def landing(output, timestep, sample, **options):
            seen.append(sample)
            result = step(output, timestep, sample, **options)
            tokens = tokens_of(picture, vae, sample.shape[-1])
            return (tokens.lerp(seen[0], scheduler.sigmas[2]),) if len(seen) == 2 else result

        scheduler.step = landing
        return scheduler

    return make


@pytest.mark.parametrize("model", slow_but(EDITORS, "flux2", "klein", "flux3"))
def test_an_edit_is_made_again_from_the_enlarged_first_pass(kiln, transformer_zoo, model):
    request = request_for(model, **EDIT)
    enlarged = transformer_zoo.draw(**request).resize((96, 96), Image.Resampling.LANCZOS)
    start = halfway_from(enlarged, transformer_zoo.pipeline(model).vae)
    expected = transformer_zoo.draw(**request | SIZE, make_scheduler=start)
    assert psnr(expected, transformer_zoo.draw(**request | SIZE)) < EQUAL_DB
    events = []
    result = kiln.generate(**request, **HIRES, batch_size=2, on_event=events.append)
    assert (psnr(result.images[0], expected) >= SAME_DB, result.warnings) == (True, [])
    assert psnr(result.images[1], kiln.generate(**request | {"seed": 8}, **HIRES).images[0]) >= 50
    assert [each.step.total for each in events if each.step.pass_name == "hires"] == [2, 2]


@pytest.mark.parametrize("model", ["klein", "klein-base", "kontext"])
def test_text_is_redrawn_by_inpainting_the_whole(kiln, transformer_zoo, model):
    request = request_for(model, steps=4)
    whole = {
        "init_image": transformer_zoo.draw(**request),
        "mask_image": photo().point([255] * 768),
    }
    expected = transformer_zoo.draw(**request | HIRES["hires"], **whole)
    result = kiln.generate(**request, **HIRES, batch_size=2)
    assert (psnr(result.images[0], expected) >= SAME_DB, result.warnings) == (True, [])
    assert psnr(result.images[1], kiln.generate(**request | {"seed": 8}, **HIRES).images[0]) >= 50


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"hires": {"width": 1088, "strength": 1}}, IMAGE | MASK])
def test_klein_does_not_shrink_it_to_a_megapixel(kiln, options):
    size = {} if "hires" in options else {"width": 1088, "height": 1088}
    result = kiln.generate(**request_for("klein", steps=1, **size) | options | {"strength": 1})
    assert result.images[0].size == (1088, 1088)


def test_only_a_model_that_takes_no_picture_has_none(kiln):
    without = {each.name for each in kiln.list_models() if not each.takes_hires}
    assert without == {"krea2", "krea2-turbo", "chroma", "ernie"}
    with pytest.raises(InvalidArgumentError, match="leave hires unset"):
        kiln.generate(**request_for("krea2"), **HIRES)
