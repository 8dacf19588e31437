"""A field that is set changes the image, or a warning or an error names it."""

import grpc
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.cases import CASES, IMAGE, MASK, control, request_for
from tests.support.checkpoints import add_safety_checker
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.zoo import mask, photo
from warmkiln import Client, FailedPreconditionError, InvalidArgumentError, WarmkilnError
from warmkiln.errors import typed_errors
from warmkiln.transport import INFERENCE_SERVICE
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.rpc.requests.loras import take_tags

MODELS = "sd", "lcm", "sdxl", "sd3", "flux", "schnell", "kandinsky", "cascade", "pixart"
TRANSFORMERS = "z-image", "klein", "flux2", "qwen-image", "krea2", "chroma", "ernie"
LORAS = {"sd": "ink", "lcm": "ink", "sdxl": "xl-ink", "sd3": "sd3-ink"}
HOLED = Image.merge("RGBA", [*photo().split(), mask().convert("L")])
# Each differs from what the request has without it.
VALUES = {
    "prompt": st.sampled_from(["a blue square " * 4, "green triangle"]),
    "negative_prompt": st.sampled_from(["a blue square " * 4, "green triangle"]),
    "model_hash": st.just("0" * 64),
    "width": st.just(384),
    "height": st.just(384),
    "batch_size": st.just(2),
    "steps": st.sampled_from([3, 5]),
    "guidance_scale": st.floats(7, 12),
    "seed": st.integers(8, 2**63),
    "scheduler": st.sampled_from(["euler_a", "heun"]),
    "image_format": st.sampled_from(["jpeg", "webp"]),
    "deep_cache_interval": st.integers(2, 5),
    "loras": st.floats(0.5, 1),
    "init_image": st.just(photo(turn=90)),
    "mask_image": st.just(mask().rotate(180)),
    "strength": st.just(0.5),
    "controls": st.just(control("edges")["controls"]),
    "hires": st.just({"scale": 1, "strength": 1, "steps": 1}),
    "refiner": st.just({"model": "refiner", "start": 0.3}),
    "vae": st.just("sharp"),
    "clip_skip": st.just(1),
    "prior_steps": st.just(2),
    "keep_unmasked": st.just(False),
    "mask_blur": st.integers(1, 9),
    "mask_reading": st.just("transparent"),
    "png_text": st.just(True),
    "timestep_spacing": st.just("trailing"),
    "flow_shift": st.floats(10, 20),
    "guidance_rescale": st.floats(0.5, 1),
    "step_cache_threshold": st.just(1.0),
    "image_prompts": st.just([{"name": "unknown", "image": photo()}]),
    "upscale": st.just("unknown"),
    "reference_images": st.just([photo(turn=90)]),
    "frames": st.just(9),
    "fps": st.just(24),
    "last_image": st.just(photo(turn=90)),
    "video_format": st.just("lossless"),
    "guidance_scale_2": st.just(3),
}
# These choose the model, the engines, the defaults and the grammar, and have tests of their own.
ELSEWHERE = {"model", "miss_policy", "skip_defaults", "prompt_syntax"}
FOR_MASKS = "strength", "keep_unmasked", "mask_blur", "mask_reading", "mask_image", "init_image"


def test_every_field_is_tried():
    assert VALUES.keys() | ELSEWHERE == set(pb.GenerateRequest.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize("model", slow_but(MODELS, "sd", "sdxl", "flux"))
@settings(max_examples=1, suppress_health_check=list(HealthCheck))
@given(values=st.fixed_dictionaries(VALUES))
def test_each_field_changes_the_image_or_is_named(keeper, model, values):
    plain = request_for(model, steps=4 if model in ("sdxl", "kandinsky") else 2)  # for strength 0.3
    try_each(keeper, plain, values, LORAS.get(model, "flux-ink"))


@pytest.mark.parametrize(
    "model", [pytest.param(m, marks=[pytest.mark.slow] * (m != "klein")) for m in TRANSFORMERS]
)
@settings(max_examples=1, suppress_health_check=list(HealthCheck))
@given(values=st.fixed_dictionaries(VALUES))
def test_so_too_on_a_transformer(transformer_zoo, tmp_path, model, values):
    with inference_server(tmp_path, backend="eager", **transformer_zoo.settings(model)) as address:
        try_each(Client(address), request_for(model, steps=2), values, model)


def try_each(keeper, plain, values, lora):
    model, values["loras"] = plain["model"], [{"name": lora, "scale": values["loras"]}]
    starts = [(plain, values)]
    if "inpaint" in next(each.tasks for each in keeper.list_models() if each.name == model):
        holed = {"init_image": photo(), "mask_image": HOLED, "mask_reading": "white", "strength": 1}
        starts.append((plain | holed, {name: values[name] for name in FOR_MASKS}))
    for request, changes in starts:
        before = keeper.generate(**request)
        for field, value in changes.items():
            try:
                after = keeper.generate(**request | {field: value})
            except WarmkilnError as error:
                assert error.code != grpc.StatusCode.INTERNAL, field
                assert error.field.startswith(field) or field in str(error), field
            else:
                is_named = any(each.startswith(f"{field} had no") for each in after.warnings)
                assert is_named == (after.files == before.files), field


@pytest.mark.parametrize("field", ["prompt", "negative_prompt"])
def test_a_generic_pipeline_reports_a_prompt_that_it_cuts(keeper, field):
    _, *cuts = keeper.generate(**request_for("pixart", steps=2, **{field: "blue " * 400})).warnings
    assert [each.startswith(f"{field} is too long for pixart") for each in cuts] == [True]


@pytest.mark.parametrize("name", ["sd-text", "sdxl-image"])
def test_guidance_rescale_equals_diffusers(keeper, zoo, name):
    request = CASES[name].request | {"guidance_scale": 30}
    expected = zoo.draw(**request, guidance_rescale=0.7)
    assert psnr(zoo.draw(**request), expected) < EQUAL_DB
    assert psnr(keeper.generate(**request, guidance_rescale=0.7).images[0], expected) > 55


def test_a_request_can_do_without_the_models_defaults(keeper, zoo, tmp_path):
    defaults = {"negative_prompt": "a blue square", "clip_skip": 1, "timestep_spacing": "trailing"}
    models = {"sd": {"source": str(zoo.home / "sd"), "defaults": defaults}}
    with inference_server(tmp_path, backend="eager", models=models) as address:
        for skipped in defaults:
            result = Client(address).generate(**request_for("sd"), skip_defaults=skipped)
            others = {name: each for name, each in defaults.items() if name != skipped}
            assert result.files == keeper.generate(**request_for("sd", **others)).files
            assert result.files != keeper.generate(**request_for("sd", **defaults)).files
        with pytest.raises(InvalidArgumentError, match="did you mean 'negative_prompt'"):
            Client(address).generate("a", skip_defaults=["negative"])


@pytest.mark.parametrize(("hires", "width"), [(False, 64), (0, 64), (True, 128)])
def test_hires_can_be_switched(keeper, hires, width):
    assert keeper.generate(**request_for("sd", hires=hires)).images[0].width == width


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    "options",
    [
        {"prompt": f"<lora:a:{'1' * 32_000}x>"},
        {"negative_prompt": "a <lyco:ink:1>"},
        {"prompt": "a <hypernet:ink:1>"},
        {"negative_prompt": "<lora:ink>"},
    ],
    ids=["digits", "lyco", "hypernet", "negative"],
)
def test_a_tag_that_is_not_applied_is_refused(keeper, options):
    with pytest.raises(InvalidArgumentError, match="has the tag") as caught:
        keeper.generate(**request_for("sd", **options))
    assert [caught.value.field] == list(options)


@pytest.mark.parametrize("tag", ["<lora:a:{}x>", "<lora:a:1:{}x>", "<lora:{}", "<lora:a:1.{}ex>"])
def test_reading_a_tag_takes_linear_time(tag):
    """A pattern that backtracks would take hours on this, and meet the test's timeout."""
    with pytest.raises(InvalidArgumentError, match="has the tag"):
        take_tags(tag.format("1" * 2_000_000))


def test_the_first_digits_of_a_hash_are_enough(keeper):
    digest = keeper.generate(**request_for("sd", steps=1)).model_hash
    assert keeper.generate(**request_for("sd", steps=1, model_hash=digest[:12].upper())).images
    with pytest.raises(FailedPreconditionError, match="at least the first 10 digits"):
        keeper.generate(**request_for("sd", model_hash=digest[:4]))


@pytest.mark.parametrize(
    ("data", "field", "message"),
    [
        (b"\x12\x02\xc3\x28", "prompt", "not valid UTF-8"),
        (b"\x7a\x03\x0a\x01\xff", "loras.name", "not valid UTF-8"),
        (b"\xf8\x06\x01", "", "a field 111 in GenerateRequest"),
        (b"\xa2\x01\x02\x48\x01", "hires", "a field 9 in Hires"),
        (b"\x3a\x01\x32", "", "a field 7 in GenerateRequest"),  # batch_size, as text
        (b"\x7a\x00" * 1_000_000, "loras", "over 50000 fields"),
        (b"\x12\x09short", "", "not a protobuf message"),
    ],
    ids=range(7),
)
def test_bytes_that_are_no_request_of_ours_are_refused(keeper, data, field, message):
    with (
        grpc.insecure_channel(keeper.address) as channel,
        pytest.raises(InvalidArgumentError, match=message) as caught,
        typed_errors(keeper.address),
    ):
        channel.unary_unary(f"/{INFERENCE_SERVICE}/Generate")(data)
    assert caught.value.field == field


def test_a_model_with_a_safety_checker_gives_no_previews(demo_copy, tmp_path):
    add_safety_checker(demo_copy, -2.0)
    events, options = [], {"steps": 4, "preview_every": 1, **IMAGE, **MASK}
    with inference_server(tmp_path, backend="eager", models={"m": str(demo_copy)}) as address:
        result = Client(address).generate("a red circle", on_event=events.append, **options)
    assert [each for each in events if each.HasField("preview")] == []
    assert "preview_every had no effect, because the safety checker" in result.warnings[0]
    assert result.images[0].getbbox() is None
