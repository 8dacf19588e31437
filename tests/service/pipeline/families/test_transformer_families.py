"""Today's families in eager, against diffusers. end_to_end has the same on real engines."""

import io

import pytest
from PIL import Image

from tests.support.cases import IMAGE, MASK
from tests.support.pictures import psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import CASES, MODELS, QUICK_CASES, REFERENCE, request_for
from warmkiln import Client, InvalidArgumentError


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory):
    settings = transformer_zoo.settings(*MODELS)
    server = inference_server(tmp_path_factory.mktemp("eager"), backend="eager", **settings)
    with server as address, Client(address) as client:
        assert not client.catalogue().failures
        yield client


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK_CASES)) for n in CASES]
)
def test_it_equals_diffusers(kiln, transformer_zoo, name):
    assert not CASES[name].check(kiln, transformer_zoo).warnings


def test_each_has_the_defaults_of_its_makers(kiln):
    found = {
        each.name: (each.family, each.defaults.steps, each.defaults.guidance_scale)
        for each in kiln.list_models()
    }
    assert found.items() >= {
        ("z-image", ("z-image", 50, 5)),
        ("z-image-turbo", ("z-image", 8, 0)),
        ("flux2", ("flux2", 50, 4)),
        ("klein", ("flux2-klein", 4, 1)),
        ("klein-base", ("flux2-klein", 50, 4)),
        ("qwen-image", ("qwen-image", 50, 4)),
        ("qwen-edit-plus", ("qwen-image-edit-plus", 40, 4)),
        ("krea2", ("krea2", 28, 4.5)),
        ("krea2-turbo", ("krea2", 8, 0)),
        ("fill", ("flux-fill", 50, 30)),
        ("flux3", ("flux3-klein", 50, 3.5)),
        ("flux3-distilled", ("flux3-klein", 16, 1)),
        ("kontext", ("flux-kontext", 28, 2.5)),
    }


@pytest.mark.parametrize("model", ["z-image", "flux2", "klein", "qwen-image", "krea2", "chroma"])
def test_a_warning_comes_just_when_the_end_of_a_prompt_is_not_read(kiln, model):
    def drawn(length, last):
        return kiln.generate(**request_for(model, prompt="a" * length + last, steps=1))

    (warning,) = drawn(900, "b").warnings
    assert warning.startswith(f"prompt is too long for {model}")
    if model != "chroma":  # the others have a token for each letter
        room = int(warning.partition("the first ")[2].split()[0])
        assert (drawn(room - 1, "b").warnings, len(drawn(room, "b").warnings)) == ([], 1)
        assert drawn(room - 1, "b").files != drawn(room - 1, "c").files


@pytest.mark.parametrize(
    ("model", "options", "field"),
    [
        ("klein", {"guidance_scale": 5}, "guidance_scale"),
        ("flux2", {"negative_prompt": "blue"}, "negative_prompt"),
        ("z-image-turbo", {"negative_prompt": "blue"}, "negative_prompt"),
    ],
)
def test_guidance_that_a_model_does_not_use_is_named(kiln, model, options, field):
    result = kiln.generate(**request_for(model, **options))
    assert result.files == kiln.generate(**request_for(model)).files
    assert [each.split()[0] for each in result.warnings] == [field]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("qwen-edit", {"reference_images": [], **IMAGE, **MASK}, "1024x1024"),
        ("qwen-2.1", {"prompt": "a" * 2100}, "2048"),
    ],
)
def test_what_a_pipeline_would_silently_change_is_refused(kiln, model, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        kiln.generate(**request_for(model, **options))


@pytest.mark.parametrize("model", ["z-image", "klein", "qwen-image", "qwen-2.1", "krea2"])
def test_previews_come_and_change_nothing(kiln, model):
    events = []
    request = request_for(model, width=96, **REFERENCE if model == "klein" else {})
    result = kiln.generate(**request, preview_every=1, on_event=events.append)
    shown = [Image.open(io.BytesIO(each.data)) for e in events for each in e.preview.images]
    assert {each.width / each.height for each in shown} == {1.5}
    assert psnr(shown[0], shown[-1]) < 60
    assert result.files == kiln.generate(**request).files
