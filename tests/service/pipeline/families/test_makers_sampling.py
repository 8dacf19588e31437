"""Where a model's makers and diffusers differ. The oracle is diffusers with their settings."""

import math
import shutil
from contextlib import nullcontext
from functools import partial

import diffusers
import pytest

from tests.support import transformer_zoo as zoo_module
from tests.support.cases import IMAGE
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import request_for
from tests.support.zoo import mask, photo
from warmkiln import Client

SAME_DB = EQUAL_DB + 10
FLOW = diffusers.FlowMatchEulerDiscreteScheduler
EDITORS = "kontext", "klein", "qwen-edit", "qwen-edit-plus", "qwen-2.1"
QWENS = "qwen-image", "qwen-edit", "qwen-edit-plus", "qwen-2.1"
IN_PLACE = {"width": 96, "height": 64, "reference_images": [photo((144, 96))]}
MASKED = {"init_image": photo((96, 64), 90), "mask_image": mask((96, 64)), "strength": 1.0}
LIGHTNING = {"base_shift": math.log(3), "max_shift": math.log(3), "shift_terminal": None}


def keener(weights):
    """A fresh language model barely heeds where a token is."""
    names = (name for name in weights if "self_attn" in name and name.endswith("proj.weight"))
    return {name: weights[name] * 16 for name in names}


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory):
    others = "qwen-image", "z-image", "krea2", "krea2-turbo", "sd3"
    settings = transformer_zoo.settings(*EDITORS, *others)
    home, models = tmp_path_factory.mktemp("makers"), settings["models"]
    for name in (*QWENS, "z-image", "krea2"):
        models[f"{name} distilled"] = {"source": models[name], "distilled": True}
    for name in ("klein", "krea2-turbo"):
        models[f"{name} undistilled"] = {"source": models[name], "distilled": False}
    fixed = shutil.copytree(models["qwen-image"], home / "fixed")
    edit_json(fixed / "scheduler/scheduler_config.json", use_dynamic_shifting=False, shift=5.0)
    listed = shutil.copytree(models["qwen-2.1"], home / "listed")
    edit_json(listed / "model_index.json", sample_sigmas=[1.0, 0.9, 0.5])
    models |= {each.name: {"source": str(each), "distilled": True} for each in (fixed, listed)}
    models["small kontext"] = {"source": models["kontext"], "defaults": {"width": 16}}
    keen = shutil.copytree(models["qwen-edit-plus"], home / "keen")
    edit_weights(keen / "text_encoder/model.safetensors", lambda it: it.update(keener(it)))
    models["keen"] = str(keen)
    del models["krea2-turbo"], models["qwen-image"], models["krea2"]
    with inference_server(home, backend="eager", **settings) as address, Client(address) as client:
        assert not client.catalogue().failures
        yield client


def with_scheduler(**settings):
    return {"make_scheduler": lambda own, generator: FLOW.from_config(own.config, **settings)}


def check(result, expected, other):
    assert psnr(expected, other) < EQUAL_DB, "it changes nothing"
    assert psnr(result.images[0], expected) >= SAME_DB
    assert not result.warnings


@pytest.mark.parametrize("model", QWENS)
def test_a_distilled_qwen_has_lightnings_schedule(kiln, transformer_zoo, model):
    request = request_for(model, steps=4, guidance_scale=1.0, **IN_PLACE if "edit" in model else {})
    base, served = transformer_zoo.draw(**request), request | {"model": f"{model} distilled"}
    expected = transformer_zoo.draw(**request, **with_scheduler(**LIGHTNING))
    check(kiln.generate(**served), expected, base)
    check(kiln.generate(**served, skip_defaults=["flow_shift"]), base, expected)


def test_a_lightning_lora_in_few_steps_has_its_schedule(transformer_zoo, zoo, tmp_path):
    transformer_zoo.pipeline("qwen-image")
    settings = {
        "models": {
            "qwen-image": str(transformer_zoo.home / "qwen-image"),
            "sdxl": str(zoo.home / "sdxl"),
        },
        "loras": {
            "Qwen-Image-Lightning-4steps": str(transformer_zoo.lora_file("qwen-image")),
            "sdxl_lightning_4step": str(zoo.home / "loras/xl-ink.safetensors"),
        },
    }
    cases = [
        ("qwen-image", "Qwen-Image-Lightning-4steps", "flow_shift", 3),
        ("sdxl", "sdxl_lightning_4step", "timestep_spacing", "trailing"),
    ]
    with inference_server(tmp_path, backend="eager", **settings) as address:
        for model, name, field, value in cases:
            request = request_for(model, steps=4, guidance_scale=1.0, loras=[name])
            draw = partial(Client(address).generate, **request)
            asked, base = draw(**{field: value}), draw(skip_defaults=[field])
            check(draw(), asked.images[0], base.images[0])
            assert draw(steps=9).files == draw(steps=9, skip_defaults=[field]).files


def test_a_checkpoint_that_has_a_schedule_for_few_steps_keeps_it(kiln):
    shifts = {each.name: each.defaults.flow_shift for each in kiln.list_models()}
    assert [shifts[name] for name in ("qwen-image distilled", "fixed", "listed")] == [3, 0, 0]


@pytest.mark.parametrize(("model", "shift"), [("z-image", 3.0), ("krea2", math.exp(1.15))])
def test_a_turbo_with_its_base_models_config_has_its_own_shift(kiln, transformer_zoo, model, shift):
    request = request_for(model, guidance_scale=0.0)
    fixed = with_scheduler(shift=shift, use_dynamic_shifting=False)
    result = kiln.generate(**request | {"model": f"{model} distilled"})
    check(result, transformer_zoo.draw(**request, **fixed), transformer_zoo.draw(**request))


@pytest.mark.parametrize("model", ["klein", "krea2-turbo"])
def test_a_base_model_with_a_distilled_ones_config_runs_as_a_base_model(
    kiln, transformer_zoo, monkeypatch, model
):
    request, pipeline = request_for(model, guidance_scale=4.0), transformer_zoo.pipeline(model)
    as_distilled = transformer_zoo.draw(**request)
    config = type(pipeline.config)({**pipeline.config, "is_distilled": False})
    monkeypatch.setitem(vars(pipeline), "_internal_dict", config)
    result = kiln.generate(**request | {"model": f"{model} undistilled"})
    check(result, transformer_zoo.draw(**request), as_distilled)


@pytest.mark.parametrize("task", [{}, IMAGE], ids=["text", "image"])
def test_z_image_has_no_guidance_at_1(kiln, transformer_zoo, task):
    off, at_1 = (request_for("z-image", guidance_scale=scale, **task) for scale in (0.0, 1.0))
    check(kiln.generate(**at_1), transformer_zoo.draw(**off), transformer_zoo.draw(**at_1))


def test_sd3_has_its_makers_guidance(kiln):
    (found,) = (each.defaults for each in kiln.list_models() if each.name == "sd3")
    assert found.guidance_scale == 5


@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((model, {}) for model in EDITORS),
        ("klein", MASKED),
        ("kontext", MASKED),
        ("klein", MASKED | {"hires": {"width": 144, "height": 96, "strength": 0.7}}),
        ("klein", {"reference_images": [photo((144, 96)), photo((64, 80), 90)]}),
    ],
    ids=lambda each: each if isinstance(each, str) else ",".join(each),
)
def test_a_reference_with_the_outputs_proportions_is_read_at_its_size(
    kiln, transformer_zoo, model, options
):
    request = request_for(model, **IN_PLACE | options)
    off_the_grid = transformer_zoo.draw(**request, read_at=(192, 128))
    check(kiln.generate(**request), transformer_zoo.draw(**request), off_the_grid)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen-edit-plus", "qwen-2.1"])
def test_a_second_reference_keeps_its_megapixel(kiln, transformer_zoo, model):
    """It then has most of the tokens, so the first one's size shows only faintly."""
    references = {"reference_images": [photo((144, 96)), photo((64, 80), 90)]}
    request = request_for(model, **IN_PLACE | references, steps=2, guidance_scale=1.0)
    expected, other = (transformer_zoo.draw(**request, read_at=e) for e in (None, (192, 128)))
    assert psnr(kiln.generate(**request).images[0], expected) >= psnr(other, expected) + 10


@pytest.mark.slow
@pytest.mark.parametrize("size", [(1152, 1024), (1024, 1152)], ids=["in place", "alone"])
def test_flux2_reads_more_than_a_megapixel_for_a_larger_output(kiln, transformer_zoo, size):
    request = request_for("klein", width=1152, height=1024, steps=1, reference_images=[photo(size)])
    shrunk = transformer_zoo.draw(**request, read_at=(size[0] // 18 * 16, size[1] // 18 * 16))
    result, expected = kiln.generate(**request), transformer_zoo.draw(**request, read_at=size)
    assert psnr(result.images[0], expected) >= psnr(shrunk, expected) + 10


@pytest.mark.parametrize("model", ["klein", "qwen-2.1"])
def test_an_output_may_be_smaller_than_a_reference_may_be(kiln, model):
    request = request_for(model, width=32, height=32, reference_images=[photo((64, 64))])
    assert kiln.generate(**request).images[0].size == (32, 32)


def test_with_no_size_kontext_reads_and_draws_at_one(kiln, transformer_zoo):
    request = request_for("kontext", reference_images=[photo((1920, 1080))])
    sized, size = request | {"width": 160, "height": 96}, (160, 96)
    expected, other = (transformer_zoo.draw(**sized, read_at=each) for each in (size, (176, 96)))
    for each in (request | {"width": 0, "height": 0}, sized):  # a PNG's text has the size
        check(kiln.generate(**each | {"model": "small kontext"}), expected, other)


def test_qwens_language_model_sees_a_picture_in_rows_and_columns(
    kiln, transformer_zoo, monkeypatch
):
    request = request_for("qwen-edit-plus", **IN_PLACE)
    weights = transformer_zoo.pipeline("qwen-edit-plus").text_encoder.state_dict()
    draw = partial(transformer_zoo.draw_with, keener(weights), "text_encoder", **request)
    expected = draw()
    monkeypatch.setattr(zoo_module, "_with_positions_in_pictures", nullcontext)
    check(kiln.generate(**request | {"model": "keen"}), expected, draw())
