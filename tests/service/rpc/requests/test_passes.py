"""Tasks and passes: their engines, sizes, events, records and refusals."""

import io
import json
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.cases import CASES, HIRES, IMAGE, MASK, REFINER, control, lora, request_for
from tests.support.checkpoints import load
from tests.support.pictures import outcomes, psnr
from tests.support.servers import inference_server
from tests.support.zoo import photo
from warmkiln import Client, EngineMissError, WarmkilnError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.rpc.requests.shapes import hires_size


def draw(kiln, model="sd", **options):
    return kiln.generate(**request_for(model, **options))


@pytest.fixture
def kiln(zoo, compiler, tmp_path):
    settings = zoo.settings()
    settings["models"] = {name: settings["models"][name] for name in ("sd", "sdxl", "refiner")}
    with inference_server(tmp_path, **settings) as address, Client(address) as client:
        yield client


def test_compile_warms_every_pass_of_its_examples_and_all_stay_loaded(kiln, compiler):
    names = "sd-inpaint", "sd-hires", "sd-two-controls", "sd-control-hires", "sdxl-refiner"
    requests = [CASES[name].request for name in names]
    for request in requests:
        with pytest.raises(EngineMissError):
            kiln.generate(**request, miss_policy="fail")
        kiln.compile(requests=[request])
    built = len(compiler.builds)
    for request in requests:
        assert set(outcomes(kiln.generate(**request, miss_policy="fail").engines)) == {"LOADED"}
    assert len(compiler.builds) == built


def test_strengths_scales_and_other_controlnets_of_the_kind_never_compile(kiln, compiler):
    kiln.compile(requests=[request_for("sd", **IMAGE, **control("edges"))])
    built = len(compiler.builds)
    several = [{"name": name, "image": photo(), "scale": 0.3} for name in ("depth", "edges")]
    for options in ({"controls": several}, {"strength": 0.3}, {"clip_skip": 1}, MASK, lora("ink")):
        draw(kiln, **IMAGE | control("edges") | options, miss_policy="fail")
    assert len(compiler.builds) == built


def test_a_vae_that_is_swapped_and_swapped_back_is_the_one_asked_for(kiln, zoo, compiler):
    for vae in ("", "sharp", "", "sharp"):
        result = draw(kiln, vae=vae, miss_policy="wait")
        assert psnr(result.images[0], zoo.draw(**request_for("sd", vae=vae))) > 55
    assert compiler.builds == ["denoiser", "vae_decoder"]


def test_a_fractional_hires_size_is_one_size_everywhere_and_is_reported(kiln):
    request = request_for("sd", height=48, hires=1.3)
    kiln.compile(requests=[request])
    result = kiln.generate(**request, miss_policy="fail")
    assert result.images[0].size == (80, 64)
    assert {(use.shape.width, use.shape.height) for use in result.engines} == {(64, 48), (80, 64)}
    assert ["83.2x62.4, which was rounded to 80x64" in each for each in result.warnings] == [True]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return load("demo", tmp_path_factory.mktemp("data"))


@given(st.integers(1, 256), st.integers(100, 800))
def test_hires_rounds_to_the_nearest_multiple_with_halves_up(demo, eighths, percent):
    warnings = []
    size = hires_size(demo, (8 * eighths,) * 2, pb.Hires(scale=percent / 100), warnings)
    assert size == (8 * ((eighths * percent + 50) // 100),) * 2
    assert bool(warnings) == bool(eighths * percent % 100)


@pytest.mark.parametrize(
    "name",
    [
        "sd-control-inpaint",
        "sdxl-refiner-hires",
        "sd3-image",
        "flux-inpaint",
        "cascade-image",
        "kandinsky-negative",
        "kandinsky-image",
    ],
)
def test_an_image_of_a_batch_equals_that_seed_alone(keeper, name):
    request = CASES[name].request
    both, alone = keeper.generate(**request, batch_size=2), keeper.generate(**request | {"seed": 8})
    assert psnr(*both.images) < 35
    assert psnr(both.images[1], alone.images[0]) > 50


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("sd", {"width": 72, "height": 40, **IMAGE, **MASK, **control("edges")}),
        ("sd", control("shuffle")),
        ("sd", {"guidance_scale": 1.0, **control("edges")}),
        ("inpainting", {**IMAGE, **MASK, **control("edges")}),
        ("inpainting", {**IMAGE, **MASK, **HIRES, **lora("ink")}),
        ("lcm", {**control("edges"), **lora("ink")}),
        ("lcm", HIRES),
        ("turbo", {**IMAGE, **control("xl-edges"), **lora("xl-ink"), **HIRES}),
        ("refiner", {**IMAGE, **HIRES}),
        ("sdxl", {"width": 40, "height": 72, **IMAGE, **REFINER}),
        ("sd3", {"width": 80, "height": 48, **IMAGE}),
        ("flux", {"width": 48, "height": 80, **IMAGE, **MASK}),
        ("kandinsky", {"width": 128, "guidance_scale": 1.0, **IMAGE}),
        ("cascade", {"width": 256, "guidance_scale": 1.0}),
    ],
)
def test_other_sizes_and_mixtures_equal_diffusers(keeper, zoo, model, options):
    expected = zoo.draw(**request_for(model, **options))
    assert psnr(draw(keeper, model, **options).images[0], expected) > 50


@pytest.mark.parametrize(
    ("model", "options", "passes"),
    [
        ("sd", HIRES, {"base": 4, "hires": 2}),
        ("sdxl", REFINER, {"base": 2, "refiner": 2}),
        ("flux", {"width": 96, **IMAGE}, {"base": 3}),
        ("kandinsky", {}, {"prior": 3, "base": 4}),
        ("cascade", {}, {"prior": 3, "base": 4}),
    ],
)
def test_each_pass_reports_its_steps_and_previews(keeper, model, options, passes):
    events = []
    result = draw(keeper, model, **options, preview_every=1, on_event=events.append)
    steps = [(e.step.pass_name, e.step.step, e.step.total) for e in events if e.HasField("step")]
    assert steps == [(name, at + 1, all_) for name, all_ in passes.items() for at in range(all_)]
    previews = [event.preview for event in events if event.HasField("preview")]
    assert len(previews) == len(steps) - passes.get("prior", 0)
    assert Image.open(io.BytesIO(previews[-1].images[0].data)).size == result.images[0].size
    assert result.files == draw(keeper, model, **options).files


def test_a_png_holds_the_request_that_draws_it_again(keeper):
    prompt = "a red é 猫\nSteps: 99 <lora:ink:0.5>"
    options = {"negative_prompt": "blue", "hires": 1.5, "vae": "sharp", "clip_skip": 1}
    options |= {"png_text": True, "timestep_spacing": "trailing", "guidance_rescale": 0.7}
    image = draw(keeper, prompt=prompt, batch_size=2, **options).images[1]
    first, negative, settings = image.text["parameters"].splitlines()
    assert (first, negative) == ("a red é 猫 Steps: 99 <lora:ink:0.5>", "Negative prompt: blue")
    assert settings.startswith("Steps: 4, Sampler: default, CFG scale: 4, Seed: 8, Size: 64x64")
    record = json.loads(image.text["warmkiln"])
    assert record["version"] == 1
    assert psnr(keeper.generate(**record["request"]).images[0], image) > 55


@pytest.mark.parametrize(("settings", "usual"), [({}, False), ({"png_text": True}, True)])
def test_a_png_holds_the_prompts_only_when_asked(tmp_path, settings, usual):
    models = {"demo": {"source": "demo", "defaults": {"negative_prompt": "the operator's own"}}}
    with inference_server(tmp_path, backend="eager", models=models, **settings) as address:
        for asked, expected in {None: usual, True: True, False: False}.items():
            (file,) = Client(address).generate("a secret", steps=1, png_text=asked).files
            assert (b"a secret" in file, b"operator's own" in file) == (expected, expected)


@dataclass(frozen=True)
class Refusal:
    field: str
    message: str
    model: str
    options: dict


REFUSALS = [
    Refusal("mask_image", "needs an init_image", "sd", MASK),
    Refusal("init_image", "is an inpainting model", "inpainting", {}),
    Refusal("model", "is a refiner", "refiner", {}),
    Refusal("mask_image", "takes no mask_image", "cascade", IMAGE | MASK),
    Refusal("init_image", "takes no init_image", "pixart", IMAGE),
    Refusal("strength", "from 0.25 to 1", "sd", IMAGE | {"strength": 0.1}),
    Refusal("strength", "is nan", "sd", IMAGE | {"strength": float("nan")}),
    Refusal("controls[0].name", "did you mean 'edges'", "sd", control("edge")),
    Refusal("controls[0]", "another architecture", "sd", control("xl-edges")),
    Refusal("controls[0]", "for another family than flux", "flux", control("edges")),
    Refusal("controls[0]", "do not work with a stable-diffusion-3", "sd3", control("edges")),
    Refusal("controls[0].image", "is damaged", "sd", {"controls": [{"name": "edges"}]}),
    Refusal("controls[0]", "only in text to image", "lcm", control("edges") | IMAGE),
    Refusal("controls[0]", "only in text to image", "lcm", control("edges") | HIRES),
    Refusal("controls", "at most 4", "sd", {"controls": control("edges")["controls"] * 5}),
    Refusal("hires.scale", "from 1 to 8", "sd", {"hires": 0.5}),
    Refusal("hires.scale", "not both", "sd", {"hires": {"scale": 2, "width": 128}}),
    Refusal("hires.width", "the nearest is 104", "sd", {"hires": {"width": 100}}),
    Refusal("hires.width", "over the limit", "sd", {"hires": {"width": 4096}}),
    Refusal("hires", "cannot redraw", "cascade", HIRES),
    Refusal("refiner", "is not SDXL", "sd", REFINER),
    Refusal("refiner.model", "cannot finish", "sdxl", {"refiner": "sd"}),
    Refusal(
        "refiner.start", "none of the 4", "sdxl", {"refiner": {"model": "refiner", "start": 0.1}}
    ),
    Refusal("vae", "use one of its family", "flux", {"vae": "sharp"}),
    Refusal("vae", "unknown VAE", "sd", {"vae": "../sd/vae"}),
    Refusal("clip_skip", "from 0 to 2", "sd", {"clip_skip": 3}),
    Refusal("prior_steps", "from 0 to 0", "sd", {"prior_steps": 3}),
    Refusal("width", "multiple of 16", "flux", {"width": 72}),
    Refusal("width", "to 192", "sd3", {"width": 208}),
    Refusal("scheduler", "ddim does not work with", "kandinsky", {"scheduler": "ddim"}),
    Refusal("deep_cache_interval", "cannot be used", "sd3", {"deep_cache_interval": 2}),
]


@pytest.mark.parametrize("refusal", REFUSALS, ids=lambda each: each.message)
def test_a_request_that_cannot_run_names_its_field(keeper, refusal):
    with pytest.raises(WarmkilnError, match=refusal.message) as caught:
        draw(keeper, refusal.model, **refusal.options)
    assert caught.value.field == refusal.field
