"""Any sampler on any schedule, through a server: flow models, and pairs that diffusers lacks."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest

from tests.support import cases, samplers
from tests.support.cases import IMAGE, MASK
from tests.support.checkpoints import edit_json, load
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.samplers import on_sigmas, simple_diffusion, simple_flow
from tests.support.servers import inference_server
from tests.support.transformer_zoo import MEGAPIXEL, MODELS, REFERENCE, request_for
from warmkiln import Client, FailedPreconditionError, InvalidArgumentError
from warmkiln_service.pipeline.schedulers.names import NAMES, SAMPLERS

FLOW = diffusers.FlowMatchEulerDiscreteScheduler
CONFIG = "scheduler/scheduler_config.json"
FLOW_MAP = "flux3-distilled"  # only Euler's steps suit it
QUICK_MODELS = "z-image-turbo", "flux", "sd3", "qwen-2.1", "chroma"
LISTED_SIGMAS = [1.0, 0.9, 0.5]
EXACT_DB = EQUAL_DB + 10


def slow_unless(quick, *values):
    return pytest.param(*values, marks=[pytest.mark.slow] * (not quick))


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory, request):
    """One server, with only the models that the selected tests name."""
    selected = (each for each in request.session.items if each.path == request.path)
    named = {each.callspec.params.get("model") for each in selected if hasattr(each, "callspec")}
    settings = transformer_zoo.settings(*sorted(named & {*MODELS} | {*QUICK_MODELS}))
    home, models = tmp_path_factory.mktemp("samplers"), settings["models"]
    edit_json(shutil.copytree(models["flux"], home / "stretched") / CONFIG, shift_terminal=0.2)
    listed = shutil.copytree(models["qwen-2.1"], home / "listed")
    edit_json(listed / "model_index.json", sample_sigmas=LISTED_SIGMAS)
    usual = {"scheduler": "Res Multistep", "timestep_spacing": "simple", "flow_shift": 5}
    models |= {"stretched": str(home / "stretched"), "listed": str(listed)}
    models |= {"usual": {"source": models["flux"], "defaults": usual}}
    with inference_server(home, backend="eager", **settings) as address, Client(address) as client:
        assert not client.catalogue().failures
        yield client


def euler_with(**settings):
    return lambda own, generator: FLOW.from_config(own.config, **settings)


def fixed(shift):
    return euler_with(shift=shift, use_dynamic_shifting=False, shift_terminal=None)


def check(kiln, request, options, expected):
    assert psnr(kiln.generate(**request).images[0], expected) < EQUAL_DB, "it changes nothing"
    result = kiln.generate(**request | options)
    assert psnr(result.images[0], expected) >= EXACT_DB
    assert not [each for each in result.warnings if "had no effect" in each]


@pytest.mark.parametrize(
    ("model", "sampler"),
    [
        slow_unless(model == "flux" or (model in QUICK_MODELS and name == "er_sde"), model, name)
        for model in MODELS
        for name in (("er_sde", "heun") if model in MEGAPIXEL else SAMPLERS)
        if model not in ("chroma", "ernie") or name not in ("heun", "dpmpp_sde")
        if model != FLOW_MAP or name == "euler"
    ],
)
def test_a_flow_model_takes_each_sampler(kiln, transformer_zoo, model, sampler):
    request = request_for(model, steps=4)
    oracle = on_sigmas(sampler, simple_flow(4, 0.5, sampler))
    expected = transformer_zoo.draw(**request, make_scheduler=oracle)
    options = {"scheduler": f"{sampler}_simple", "flow_shift": 0.5}
    check(kiln, request, options, expected)
    if sampler not in ("euler", "ddim") and model == "flux":
        plain = kiln.generate(**request, scheduler="euler_simple", flow_shift=0.5)
        assert psnr(plain.images[0], expected) < EXACT_DB


@pytest.mark.parametrize(
    ("model", "task", "sampler"),
    [
        slow_unless(model == "flux" or (model, name) == ("sd3", "heun"), model, task, name)
        for task, models in {
            "image": ("flux", "sd3", "z-image", "qwen-image"),
            "inpaint": ("flux", "sd3", "z-image", "qwen-image", "klein", "kontext"),
        }.items()
        for model in models
        for name in ("res_multistep", "er_sde", "heun", "dpmpp_sde")
    ],
)
def test_an_image_is_redrawn_from_the_step_that_strength_gives(
    kiln, transformer_zoo, model, task, sampler
):
    request = request_for(model, steps=6, **IMAGE | (MASK if task == "inpaint" else {}))
    oracle = on_sigmas(sampler, simple_flow(6, 9)[3:])
    expected = transformer_zoo.draw(**request | {"strength": 0.9999}, make_scheduler=oracle)
    options = {"scheduler": sampler, "timestep_spacing": "simple", "flow_shift": 9}
    check(kiln, request | {"strength": 0.5}, options, expected)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["flux2", "klein", "kontext", "qwen-2.1"])
def test_so_is_an_edit(kiln, transformer_zoo, model):
    request = request_for(model, **REFERENCE)
    oracle = on_sigmas("dpmpp_sde", simple_flow(3, 3, "dpmpp_sde"))
    expected = transformer_zoo.draw(**request, make_scheduler=oracle)
    check(kiln, request, {"scheduler": "dpmpp_sde_simple", "flow_shift": 3}, expected)


def test_both_passes_of_hires_have_the_sampler_and_report_each_call(kiln, transformer_zoo):
    request, sigmas = request_for("flux", steps=4), simple_flow(4, 3, "dpmpp_sde")
    small = transformer_zoo.draw(**request, make_scheduler=on_sigmas("dpmpp_sde", sigmas))
    larger = request | {"width": 96, "height": 96, "init_image": small, "strength": 1}
    expected = transformer_zoo.draw(**larger, make_scheduler=on_sigmas("dpmpp_sde", sigmas[2:]))
    events, options = [], {"scheduler": "DPM++ SDE Simple", "flow_shift": 3, "preview_every": 1}
    result = kiln.generate(**request, **cases.HIRES, **options, on_event=events.append)
    assert psnr(result.images[0], expected) >= EXACT_DB
    steps = [(each.step.step, each.step.total) for each in events if each.HasField("step")]
    assert steps == [(at + 1, calls) for calls in (7, 3) for at in range(calls)]
    assert sum(each.HasField("preview") for each in events) == 10


@pytest.mark.parametrize(
    ("model", "steps", "sampler", "shift"),
    [
        slow_unless(True, "qwen-2.1", 25, "euler", None),
        slow_unless(True, "z-image-turbo", 8, "res_multistep", 3),
        slow_unless(False, "krea2-turbo", 8, "euler", None),
        slow_unless(False, "qwen-edit-plus", 4, "euler", 3),
        slow_unless(False, "qwen-edit-plus", 40, "euler", 3.1),
    ],
)
def test_the_most_used_settings_are_sent_as_they_are(
    kiln, transformer_zoo, model, steps, sampler, shift
):
    request = request_for(model, steps=steps)
    request |= {"guidance_scale": min(request["guidance_scale"], 1)}
    oracle = {"sigmas": simple_flow(steps, 1), "make_scheduler": shift and fixed(shift)}
    if sampler != "euler":
        oracle = {"make_scheduler": on_sigmas(sampler, simple_flow(steps, shift))}
    result = kiln.generate(
        **request, scheduler=sampler, timestep_spacing="simple", flow_shift=shift
    )
    assert psnr(result.images[0], transformer_zoo.draw(**request, **oracle)) >= EXACT_DB
    assert result.warnings == []


@pytest.mark.parametrize("model", [slow_unless(each in QUICK_MODELS, each) for each in MODELS])
def test_flow_shift_equals_diffusers_and_euler_is_the_default(kiln, transformer_zoo, model):
    request = request_for(model)
    expected = transformer_zoo.draw(**request, make_scheduler=fixed(0.1))
    check(kiln, request, {"flow_shift": 0.1}, expected)
    assert kiln.generate(**request, scheduler="Euler").files == kiln.generate(**request).files


@pytest.mark.parametrize(
    "model", [slow_unless(each in QUICK_MODELS, each) for each in MODELS if each != FLOW_MAP]
)
def test_a_sampler_with_no_schedule_keeps_the_pipelines_sigmas(kiln, model):
    """DDIM's step is Euler's, but it runs in our scheduler."""
    own, same, other = (
        kiln.generate(**request_for(model, steps=4), scheduler=name).images[0]
        for name in ("default", "ddim", "er_sde")
    )
    assert psnr(own, same) > 60
    assert psnr(own, other) < EQUAL_DB


def test_only_flow_shift_replaces_the_terminal_stretch(kiln, transformer_zoo):
    request, own = request_for("flux", steps=4), request_for("stretched", steps=4)
    stretched = transformer_zoo.draw(**request, make_scheduler=euler_with(shift_terminal=0.2))
    shifted = transformer_zoo.draw(**request, make_scheduler=fixed(9))
    assert psnr(stretched, transformer_zoo.draw(**request)) < EXACT_DB
    for name in ("default", "ddim", "euler_simple"):
        assert psnr(kiln.generate(**own, scheduler=name).images[0], stretched) > 60
        assert psnr(kiln.generate(**own, scheduler=name, flow_shift=9).images[0], shifted) > 60
    for name in ("er_sde", "er_sde_simple"):  # one step cannot be stretched
        one = kiln.generate(**own | {"steps": 1}, scheduler=name).images[0]
        assert psnr(one, transformer_zoo.draw(**request | {"steps": 1})) > 60


def test_a_named_schedule_replaces_the_sigmas_that_a_checkpoint_lists(kiln, transformer_zoo):
    request, own = request_for("qwen-2.1", steps=5), request_for("listed", steps=5)
    kept = kiln.generate(**own, scheduler="res_multistep", flow_shift=2)
    oracle = on_sigmas("res_multistep", [samplers.shift(each, 2) for each in LISTED_SIGMAS])
    assert psnr(kept.images[0], transformer_zoo.draw(**request, make_scheduler=oracle)) >= EXACT_DB
    assert kept.warnings == [
        "steps had no effect, because the checkpoint of listed fixes them at 3"
    ]
    replaced = kiln.generate(**own, scheduler="euler simple")
    assert (psnr(replaced.images[0], transformer_zoo.draw(**request)) > 60, replaced.warnings) == (
        True,
        [],
    )


@pytest.mark.parametrize("schedule", ["normal", "sgm_uniform", "beta", "karras", "exponential"])
def test_each_schedule_of_a_flow_model(kiln, transformer_zoo, schedule):
    from scipy.stats import beta

    least, ramp = samplers.shift(0.001, 3), np.arange(4)
    sigmas = {
        "normal": samplers.shift(1 + (least - 1) * ramp / 3, 3),
        "sgm_uniform": samplers.shift(1 + (least - 1) * ramp / 4, 3),
        "beta": samplers.shift((np.rint(beta.ppf(1 - ramp / 4, 0.6, 0.6) * 999) + 1) / 1000, 3),
        "karras": (1 + ramp / 3 * (least ** (1 / 7) - 1)) ** 7,
        "exponential": least ** (ramp / 3),
    }[schedule]
    request = request_for("flux", steps=4)
    expected = transformer_zoo.draw(**request, sigmas=sigmas, make_scheduler=fixed(1))
    result = kiln.generate(**request, scheduler=f"euler {schedule}", flow_shift=3)
    assert psnr(result.images[0], expected) > 70
    assert result.files != kiln.generate(**request, flow_shift=3).files


@pytest.mark.parametrize("model", ["flux", "chroma"])
def test_an_image_has_its_own_seeds_noise_in_a_batch_and_beside_other_requests(kiln, model):
    def draw(seed, **more):
        return kiln.generate(**request_for(model, seed=seed), scheduler="er_sde", **more).images

    alone = [draw(seed)[0] for seed in (1, 2)]
    with ThreadPoolExecutor(2) as callers:
        together = [each for (each,) in callers.map(draw, (1, 2))]
    assert psnr(*alone) < EQUAL_DB
    for images in (draw(1, batch_size=2), together):
        assert min(map(psnr, images, alone)) >= EXACT_DB


def test_the_step_cache_skips_calls_of_a_sampler_that_makes_two(kiln):
    request = request_for("z-image-turbo", steps=4, scheduler="heun")
    cached = kiln.generate(**request, step_cache_threshold=1)
    assert 1 <= cached.skipped_steps < 7
    assert (
        kiln.generate(**request, step_cache_threshold=1e-9).files == kiln.generate(**request).files
    )


def test_a_models_defaults_are_listed_used_stored_and_skipped(kiln):
    listed = {each.name: each for each in kiln.list_models()}
    usual = listed["usual"].defaults
    assert (usual.scheduler, usual.timestep_spacing, usual.flow_shift) == (
        "res_multistep",
        "simple",
        5,
    )
    assert not listed["flux"].defaults.HasField("flow_shift")
    image = kiln.generate(**request_for("usual"), png_text=True).images[0]
    stored = json.loads(image.text["warmkiln"])["request"]
    assert psnr(kiln.generate(**stored | {"model": "flux"}).images[0], image) > 70
    skipped = kiln.generate(**request_for("usual"), skip_defaults=["flow_shift"])
    assert psnr(skipped.images[0], image) < EXACT_DB
    assert (
        skipped.files
        == kiln.generate(**request_for("flux"), scheduler="res_multistep_simple").files
    )


def test_what_a_generic_pipeline_cannot_take_is_refused_and_not_listed(kiln):
    listed = {each.name: set(each.schedulers) for each in kiln.list_models()}
    assert listed["flux"] == set(NAMES)
    missing = listed["flux"] - listed["chroma"]
    assert missing == {each for each in NAMES if each.startswith(("heun", "dpmpp_sde"))}
    with pytest.raises(InvalidArgumentError, match="scheduler heun does not work with chroma"):
        kiln.generate(**request_for("chroma"), scheduler="Heun")


@pytest.mark.parametrize("shift", [0, -1, math.nan, math.inf, 0.001, 101])
def test_a_flow_shift_out_of_range_is_refused(kiln, shift):
    with pytest.raises(InvalidArgumentError, match=r"must be from 0\.01 to 100") as caught:
        kiln.generate(**request_for("flux"), flow_shift=shift)
    assert caught.value.field == "flow_shift"


@pytest.mark.parametrize(
    ("model", "options", "warning"),
    [
        ("sdxl", {"flow_shift": 3}, "sdxl is not a flow model"),
        ("flux", {"flow_shift": 3, "steps": 1}, "one step has nothing to shift"),
        ("flux", {"timestep_spacing": "trailing", "scheduler": "er_sde"}, "spaces its steps"),
        ("sd", {"timestep_spacing": "simple", "scheduler": "euler_karras"}, "spaces its steps"),
    ],
)
def test_what_has_no_effect_is_named(keeper, model, options, warning):
    field, request = next(iter(options)), cases.request_for(model, **options)
    result = keeper.generate(**request)
    assert [each.startswith(field) and warning in each for each in result.warnings] == [True]
    assert result.files == keeper.generate(**request | {field: None}).files


def own_scheduler(zoo, model):
    return diffusers.EulerDiscreteScheduler.from_pretrained(zoo.home / model / "scheduler")


@pytest.mark.parametrize(
    ("model", "sampler"),
    [
        slow_unless(name in ("res_multistep", "er_sde", "unipc"), model, name)
        for model in ("sd", "sdxl")
        for name in SAMPLERS
    ],
)
def test_sd_and_sdxl_take_each_sampler_with_simple(keeper, zoo, model, sampler):
    request, sigmas = (
        cases.request_for(model, steps=3),
        simple_diffusion(3, own_scheduler(zoo, model)),
    )
    expected = zoo.draw(**request, make_scheduler=on_sigmas(sampler, sigmas))
    check(keeper, request, {"scheduler": f"{sampler} simple"}, expected)


def test_simple_is_diffusers_euler_on_those_timesteps(keeper, zoo):
    request = cases.request_for("sdxl", steps=3)
    expected = zoo.draw(**request, timesteps=[999, 666, 333])
    check(keeper, request, {"timestep_spacing": "simple"}, expected)


@pytest.mark.parametrize("name", ["Euler a Karras", "er_sde", "LCM SGM Uniform"])
def test_other_pairs_that_diffusers_lacks(keeper, zoo, name):
    own, request = own_scheduler(zoo, "sdxl"), cases.request_for("sdxl", steps=3)
    trained = samplers.trained_sigmas(own)
    own.set_timesteps(3)
    sampler, sigmas = {
        "Euler a Karras": ("euler_a", np.linspace(*np.power(trained, 1 / 7)[[-1, 0]], 3) ** 7),
        "er_sde": ("er_sde", own.sigmas[:-1]),
        "LCM SGM Uniform": ("lcm", np.take(trained, [999, 666, 333])),
    }[name]
    expected = zoo.draw(**request, make_scheduler=on_sigmas(sampler, sigmas.tolist()))
    check(keeper, request, {"scheduler": name}, expected)


@pytest.mark.parametrize("sampler", ["er_sde", "heun"])
def test_sd_redraws_an_image_from_the_step_that_strength_gives(keeper, zoo, sampler):
    request, sigmas = (
        cases.request_for("sd", **IMAGE),
        simple_diffusion(4, own_scheduler(zoo, "sd")),
    )
    expected = zoo.draw(**request | {"strength": 1}, make_scheduler=on_sigmas(sampler, sigmas[1:]))
    check(keeper, request, {"scheduler": f"{sampler}_simple"}, expected)


@pytest.mark.parametrize("start", [0.3, 0.45])
@pytest.mark.parametrize("name", ["euler_simple", "heun_simple"])
def test_a_model_that_refines_itself_draws_what_it_draws_alone(keeper, name, start):
    request = cases.request_for("sdxl", scheduler=name, steps=5)
    refined = keeper.generate(**request, refiner={"model": "sdxl", "start": start})
    assert psnr(refined.images[0], keeper.generate(**request).images[0]) > 60


def test_simple_is_refused_where_the_sampler_cannot_follow_it(keeper, zoo, tmp_path):
    with pytest.raises(InvalidArgumentError, match="cannot follow: leave it unset") as caught:
        keeper.generate(**cases.request_for("kandinsky", timestep_spacing="simple"))
    assert caught.value.field == "timestep_spacing"
    folder = shutil.copytree(zoo.home / "sd", tmp_path / "m")
    edit_json(folder / "model_index.json", scheduler=["diffusers", "PNDMScheduler"])
    for usual in ({"timestep_spacing": "simple"}, {"flow_shift": 3}):
        with pytest.raises(FailedPreconditionError, match=f"defaults.{next(iter(usual))}"):
            load(folder, tmp_path, defaults=usual)
