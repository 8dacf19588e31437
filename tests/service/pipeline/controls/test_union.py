"""SDXL's Union ControlNet, and the span of a UNet's control, against diffusers."""

import diffusers
import pytest
import torch
from PIL import Image

from tests.support import comfy_tree, controlnets
from tests.support.cases import IMAGE, MASK, request_for
from tests.support.checkpoints import edit_json
from tests.support.families import alive
from tests.support.pictures import EQUAL_DB, diffusers_pipeline, outcomes, psnr
from tests.support.published_models import PIPELINES, module
from tests.support.servers import inference_server
from tests.support.zoo import photo, seeded
from warmkiln import Client, InvalidArgumentError

SAME_DB = EQUAL_DB + 10
MODES = {"pose": 0, "depth": 1, "canny": 3, "tile": 6}  # as its makers' README has them
KINDS = {
    0: diffusers.StableDiffusionXLControlNetUnionPipeline,
    1: diffusers.StableDiffusionXLControlNetUnionImg2ImgPipeline,
    2: diffusers.StableDiffusionXLControlNetUnionInpaintPipeline,
}


def union_for(unet, modes, widths):
    width = unet.config.block_out_channels[0]
    shared = {key: each for key, each in unet.config.items() if not key.startswith("_")}
    own = {"num_trans_channel": width, "num_proj_channel": width, "num_control_type": modes}
    own["conditioning_embedding_out_channels"] = widths
    with seeded():
        made = alive(diffusers.ControlNetUnionModel.from_config, shared | own)
        for layer in made.controlnet_cond_embedding.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.weight *= 3
        made.task_embedding.normal_()
    return made


@pytest.fixture(scope="module")
def plain(zoo):
    return diffusers_pipeline(zoo.home / "sdxl")


@pytest.fixture(scope="module")
def settings(zoo, plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("union")
    union_for(plain.unet, 8, (8, 8, 16, 16)).save_pretrained(folder)
    edit_json(folder / "config.json", _class_name="ControlNetModel")  # as published
    nets = {"union": str(folder), "xl-edges": str(zoo.home / "xl-edges")}
    return {"models": {"sdxl": str(zoo.home / "sdxl")}, "controlnets": nets}


@pytest.fixture(scope="module")
def kiln(settings, tmp_path_factory):
    server = inference_server(tmp_path_factory.mktemp("data"), backend="eager", **settings)
    with server as address, Client(address) as client:
        yield client


@pytest.fixture(scope="module")
def net(settings):
    return diffusers.ControlNetUnionModel.from_pretrained(settings["controlnets"]["union"])


def asked(turn=90, request=(), **options):
    control = {"name": "union", "image": photo(turn=turn), "mode": "pose"} | options
    return request_for("sdxl", controls=[control], **dict(request))


def by_diffusers(plain, net, request):
    (control,) = request["controls"]
    task = len(request.keys() & {"init_image", "mask_image"})
    given = {name: request[name] for name in ("prompt", "guidance_scale", "width", "height")}
    given |= {name: request[name] for name in ("strength", "mask_image") if name in request}
    given |= {"image": request["init_image"]} if task else {}
    given |= {f"control_guidance_{n}": control[n] for n in ("start", "end") if n in control}
    picture = control["image"].resize((given["width"], given["height"]), Image.Resampling.LANCZOS)
    if "mode" in control:
        kind = KINDS[task]
        given |= {"control_image": [picture], "control_mode": [MODES[control["mode"]]]}
    else:
        kind, given["image"] = diffusers.StableDiffusionXLControlNetPipeline, picture
    pipeline = kind(**plain.components, controlnet=net)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(
        **given,
        controlnet_conditioning_scale=control.get("scale", 1.0),
        num_inference_steps=request["steps"],
        generator=torch.Generator().manual_seed(request["seed"]),
    ).images[0]


CASES = {
    "picture": (asked(), asked(turn=0)),
    "mode": (asked(mode="tile"), asked()),
    "scale": (asked(scale=0.4), asked()),
    "span": (asked(start=0.25, end=0.75), asked()),
    "image": (asked(90, IMAGE), asked(0, IMAGE)),
    "inpaint": tuple(asked(turn, IMAGE | MASK | {"keep_unmasked": False}) for turn in (90, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_equals_diffusers(kiln, plain, net, name):
    expected, other = (by_diffusers(plain, net, each) for each in CASES[name])
    assert psnr(expected, other) < EQUAL_DB
    result = kiln.generate(**CASES[name][0])
    assert (psnr(result.images[0], expected) >= SAME_DB, result.warnings) == (True, [])


def test_a_plain_controlnet_takes_a_span_too(kiln, zoo, plain):
    net = diffusers.ControlNetModel.from_pretrained(zoo.home / "xl-edges")
    whole, part = (
        request_for("sdxl", controls=[controlnets.control("xl-edges", **span)])
        for span in ({}, {"start": 0.5})
    )
    expected = by_diffusers(plain, net, part)
    assert psnr(expected, by_diffusers(plain, net, whole)) < EQUAL_DB
    assert psnr(kiln.generate(**part).images[0], expected) >= SAME_DB


def test_the_images_of_a_batch_do_not_mix(kiln):
    second = kiln.generate(**asked(), batch_size=2).images[1]
    assert psnr(second, kiln.generate(**asked() | {"seed": 8}).images[0]) >= SAME_DB


def test_it_runs_with_its_layers_offloaded(kiln, settings, tmp_path):
    with inference_server(tmp_path, backend="eager", offload="sequential", **settings) as address:
        image = Client(address).generate(**asked()).images[0]
    assert psnr(image, kiln.generate(**asked()).images[0]) >= SAME_DB


def test_it_must_be_told_its_mode_in_any_usual_spelling(kiln):
    with pytest.raises(InvalidArgumentError, match="set mode to one of pose, depth"):
        kiln.generate(**asked(mode=""))
    assert kiln.generate(**asked(mode=" OpenPose")).files == kiln.generate(**asked()).files


@pytest.mark.slow
def test_a_single_file_needs_no_config(tmp_path):
    plain, net = PIPELINES["sdxl"](), union_for(module("sdxl"), 6, (16, 32, 96, 256))
    plain.save_pretrained(tmp_path / "sdxl")
    file = comfy_tree.save(net.state_dict(), tmp_path / "diffusion_pytorch_model")
    settings = {"models": {"sdxl": str(tmp_path / "sdxl")}, "controlnets": {"union": str(file)}}
    with inference_server(tmp_path / "data", backend="eager", **settings) as address:
        kiln = Client(address)
        image = kiln.generate(**asked(mode="canny")).images[0]
        with pytest.raises(InvalidArgumentError, match="has no mode 'tile'"):
            kiln.generate(**asked(mode="tile"))
    assert psnr(image, by_diffusers(plain, net, asked(mode="canny"))) >= SAME_DB


@pytest.mark.slow
@pytest.mark.usefixtures("forked_builds")
def test_one_real_engine_serves_every_mode_and_span(settings, plain, net, tmp_path):
    own = {"backend": "inductor", "components": ["denoiser", "controlnet"]}
    with inference_server(tmp_path, **settings, **own) as address, Client(address) as kiln:
        assert outcomes(kiln.compile(requests=[asked()])) == ["BUILT"] * 2
        for request, _ in CASES.values():
            result = kiln.generate(**request, miss_policy="fail")
            assert (outcomes(result.engines), result.warnings) == (["LOADED"] * 2, [])
            assert psnr(result.images[0], by_diffusers(plain, net, request)) >= SAME_DB
