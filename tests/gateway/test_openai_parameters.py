"""Requests as OpenAI's client, LiteLLM and users of diffusers write them."""

import base64
import io
import json
import re
import select
import shutil
import socket

import openai
import pytest
from openai import types

from tests.support import upscalers
from tests.support.servers import free_address, inference_server
from tests.support.zoo import mask, photo
from warmkiln import Client

QUICK = {"seed": 1, "steps": 2}
SMALL = {"width": 64, "height": 64, **QUICK}


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


PHOTO, MASK = png(photo()), png(mask())
LINK = {"image_url": data_url(PHOTO)}


@pytest.fixture(scope="module")
def kiln(zoo, transformer_zoo, tmp_path_factory):
    home, http = tmp_path_factory.mktemp("parameters"), free_address()
    models = {name: str(zoo.home / name) for name in ("sd", "sdxl")}
    models |= transformer_zoo.settings("klein", "qwen-edit", "flux")["models"]
    shutil.copytree(models["klein"], home / "models/closed/editor")
    shutil.copytree(models["sd"], home / "models/closed/painter")
    settings = {"models": models, "model_dir": home / "models", "lora_dir": zoo.home / "loras"}
    settings |= {"controlnets": {"edges": str(zoo.home / "edges")}, "http": http}
    settings["controlnets"] |= transformer_zoo.settings(nets=["flux-union"])["controlnets"]
    settings["upscalers"] = upscalers.written(home / "upscalers", "2x-grey")
    with inference_server(home, backend="eager", **settings) as address, Client(address) as client:
        client.openai = openai.OpenAI(base_url=f"http://{http}/v1", api_key="-", max_retries=0)
        yield client


def send(kiln, extra=None, **options):
    images = kiln.openai.images
    call = images.edit if options.keys() & {"image", "images"} else images.generate
    return call(**{"prompt": "a", "size": "64x64"} | options, extra_body=QUICK | (extra or {}))


def file_of(reply):
    return base64.b64decode(reply.data[0].b64_json)


@pytest.mark.parametrize(
    ("options", "extra", "parameter", "message"),
    [
        (
            {"model": "klein", "image": [PHOTO] * 3, "mask": MASK},
            {},
            "image",
            "image has 3 pictures, and this model takes at most 2 with a mask",
        ),
        ({"model": "sdxl", "image": [PHOTO] * 2}, {}, "image", "image has 2 pictures.* most 1:"),
        ({"model": "sdxl", "images": [LINK] * 2}, {"strength": 1}, "images", "images has 2.* 1:"),
        ({"model": "klein", "image": [PHOTO] * 11}, {}, "image", "has 11 pictures.* most 10:"),
        ({"model": "qwen-edit", "image": [PHOTO] * 2, "mask": MASK}, {}, "image", "1 with a mask"),
        ({"model": "klein", "image": [PHOTO, b"x"], "mask": MASK}, {}, "image[1]", r"^image\[1\] "),
        ({"model": "klein", "image": b"x"}, {}, "image", "^image is damaged"),
        ({"model": "klein", "image": PHOTO}, {"strength": 0.5}, "strength", "leave out strength"),
        ({"model": "qwen-edit"}, {}, "model", "/v1/images/edits"),
        ({"image": PHOTO, "mask": b"x"}, {}, "mask", "^mask is damaged"),
        ({"n": 9}, {}, "n", "^n is 9"),
        ({"size": "65x64"}, {}, "size", "^size's width is 65"),
        ({}, {"steps": None, "num_inference_steps": 999}, "num_inference_steps", "^num_inf"),
        ({}, {"num_inference_steps": 3}, "num_inference_steps", "send one"),
        ({}, {"scheduler": "init_image"}, "scheduler", "'init_image'"),
        ({}, {"loras": [{"name": "ink", "weight": 1}]}, "loras[0].weight", "unknown"),
        ({}, {"mask": LINK}, "mask", "/v1/images/edits"),
        ({"images": [{"file_id": "file-1"}]}, {}, "images[0]", "keeps no files"),
        ({"images": [{"image_url": "data:image/png;base64,?"}]}, {}, "images[0]", "base64"),
        ({"images": [LINK], "image": PHOTO}, {}, "images", "send one"),
        ({"images": [], "previous_request_id": "a"}, {}, "images", "keeps no"),
        ({"image": PHOTO, "markup": PHOTO}, {}, "markup", "mask"),
        (
            {"image": PHOTO},
            {"loras": [{"name": "ink"}, {"name": "oil", "scale": 2}]},
            "loras",
            "same keys",
        ),
    ],
    ids=range(23),
)
def test_an_error_has_the_callers_own_names_and_counts(kiln, options, extra, parameter, message):
    with pytest.raises(openai.BadRequestError) as caught:
        send(kiln, extra, **options)
    assert caught.value.param == parameter
    assert re.search(message, caught.value.body["message"])


def test_a_warning_has_the_callers_own_names(kiln):
    (warning,) = send(kiln, image=png(photo((128, 64)))).warmkiln["warnings"]
    assert warning.startswith("image is 128x64")


def test_an_edit_may_be_json_with_data_urls(kiln):
    plain, masked = (
        kiln.generate("a", init_image=PHOTO, mask_image=each, **SMALL).files[0]
        for each in (None, MASK)
    )
    assert file_of(send(kiln, images=[LINK])) == plain != masked
    assert file_of(send(kiln, {"mask": {"image_url": data_url(MASK)}}, images=[LINK])) == masked
    # With a file among its arguments, the client writes the URLs into a form.
    large = {"image_url": data_url(PHOTO + bytes(1 << 20))}
    assert file_of(send(kiln, images=[large], mask=MASK)) == masked


def test_it_fetches_no_url_and_reads_no_path(kiln, tmp_path):
    (file := tmp_path / "a.png").write_bytes(PHOTO)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for place in (f"http://127.0.0.1:{listener.getsockname()[1]}/a", file.as_uri(), str(file)):
            with pytest.raises(openai.BadRequestError, match="fetches no URL"):
                send(kiln, images=[{"image_url": place}])
            with pytest.raises(openai.BadRequestError, match="fetches no URL"):
                send(kiln, {"controls": [{"name": "edges", "image": place}]})
        assert select.select([listener], [], [], 0)[0] == []


@pytest.mark.parametrize("is_a_form", [False, True])
@pytest.mark.parametrize(
    ("extra", "fields"),
    [
        ({"steps": None, "num_inference_steps": 3}, {"steps": 3}),
        ({"loras": ["ink", "oil"]}, {"loras": ["ink", "oil"]}),
        ({"loras": [{"name": "ink", "scale": 0.5}, {"name": "oil", "scale": 2}]}, None),
        ({"loras": json.dumps([{"name": "ink"}])}, {"loras": ["ink"]}),
        (
            {"controls": [{"name": "edges", "image": data_url(MASK), "scale": 0.5}]},
            {"controls": [{"name": "edges", "image": MASK, "scale": 0.5}]},
        ),
    ],
    ids=range(5),
)
def test_further_fields_are_served(kiln, extra, fields, is_a_form):
    theirs, ours = ({"image": PHOTO}, {"init_image": PHOTO}) if is_a_form else ({}, {})
    plain, expected = (
        kiln.generate("a", **SMALL | ours | each).files[0] for each in ({}, fields or extra)
    )
    assert file_of(send(kiln, extra, **theirs)) == expected != plain


def test_an_image_prompt_reaches_the_service(kiln):
    with pytest.raises(openai.NotFoundError) as caught:
        send(kiln, {"image_prompts": [{"name": "style", "image": LINK}]})
    assert caught.value.param == "image_prompts[0].name"


def test_a_seed_of_minus_one_is_a_random_one(kiln):
    assert len({send(kiln, {"seed": -1}).data[0].seed for _ in range(2)}) == 2


@pytest.mark.parametrize("options", [{"images": [LINK]}, {"image": PHOTO}])
def test_what_has_no_use_here_gets_a_warning(kiln, options):
    unused = {"store": True, "complexity": "low", "encrypted_edit_state": "a"}
    leaked = {"extra_headers": {"authorization": "Bearer secret"}, "extra_query": {"a": "b"}}
    warnings = send(kiln, leaked, **options, **unused).warmkiln["warnings"]
    assert sorted(warnings) == [f"{name} has no effect here" for name in sorted(unused | leaked)]
    assert "warnings" not in send(kiln, {"extra_headers": {}}, **options, store=False).warmkiln


def test_no_parameter_of_openais_client_is_unknown(kiln):
    kinds = types.image_edit_params.ImageEditParamsStreaming
    kinds = kinds, types.image_generate_params.ImageGenerateParamsStreaming
    names = {name for kind in kinds for name in kind.__annotations__} - {"prompt", "images"}
    assert send(kiln, dict.fromkeys(names), images=[LINK]).data


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({}, (types.ImageGenPartialImageEvent, types.ImageGenCompletedEvent)),
        ({"image": PHOTO}, (types.ImageEditPartialImageEvent, types.ImageEditCompletedEvent)),
    ],
)
def test_streamed_events_fit_openais_schema(kiln, options, kinds):
    events = send(kiln, {"steps": 4}, stream=True, partial_images=1, **options)
    for kind, event in zip(kinds, events, strict=True):
        kind.model_validate(event.to_dict(), strict=True)


@pytest.mark.parametrize(
    ("closed", "twin", "field"),
    [("editor", "klein", "reference_images"), ("painter", "sd", "init_image")],
)
def test_a_checkpoint_that_is_not_open_yet_gets_the_picture_as_it_takes_it(
    kiln, closed, twin, field
):
    expected = kiln.generate("a", model=twin, **SMALL, **{field: PHOTO}).files[0]
    assert [file_of(send(kiln, model=closed, image=PHOTO)) for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize("is_a_form", [False, True])
def test_controls_hires_and_an_upscaler_go_through_whole(kiln, is_a_form):
    control = {"name": "flux-union", "mode": "pose", "start": 0, "end": 0.5}
    passes = {"hires": {"scale": 1.5, "upscaler": "2x-grey"}, "upscale": "2x-grey"}
    extra = passes | {"controls": [control | {"image": data_url(MASK)}]}
    if is_a_form:
        as_text = {name: json.dumps(extra[name]) for name in ("controls", "hires")}
        reply = send(kiln, extra | as_text, model="flux", image=PHOTO)
    else:
        reply = send(kiln, extra, model="flux")
    own = {"controls": [control | {"image": MASK}], "init_image": PHOTO if is_a_form else None}
    expected = kiln.generate("a", model="flux", **SMALL, **passes, **own)
    assert (reply.size, [file_of(reply)]) == ("192x192", expected.files)


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"hires": "much"}, "hires"),
        ({"hires": {"upscale": "2x-grey"}}, "hires.upscale"),
        ({"upscale": {"name": "2x-grey", "scale": 9}}, "upscale.scale"),
        ({"upscale": 2}, "upscale"),
    ],
)
def test_a_bad_pass_is_named(kiln, extra, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        send(kiln, extra)
    assert refusal.value.param == param
