"""Editing from pictures, through gRPC, the command line and OpenAI's client."""

import base64
import io

import openai
import pytest
from PIL import Image

from tests.support.cases import IMAGE, MASK
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import free_address, inference_server
from tests.support.transformer_zoo import REFERENCE, request_for
from tests.support.zoo import photo
from warmkiln import Client, InvalidArgumentError
from warmkiln.cli import main

PICTURES = photo((96, 64)), photo((64, 80), 90)


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory):
    settings = transformer_zoo.settings("klein", "z-image-turbo", "qwen-edit", "qwen-2.1")
    settings |= {"backend": "eager", "http": (http := free_address())}
    server = inference_server(tmp_path_factory.mktemp("references"), **settings)
    with server as address, Client(address) as client:
        client.openai = openai.OpenAI(base_url=f"http://{http}/v1", api_key="-", max_retries=0)
        yield client


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.mark.parametrize(
    ("model", "options", "field", "message"),
    [
        ("z-image-turbo", REFERENCE, "reference_images", "takes no .*send the picture as init_i"),
        ("klein", {"reference_images": [photo()] * 11}, "reference_images", "11.*10"),
        ("qwen-edit", {"reference_images": PICTURES}, "reference_images", "2.*1"),
        ("qwen-edit", {"reference_images": []}, "reference_images", "reference_images"),
        ("qwen-edit", IMAGE | MASK, "reference_images", "together with init_image"),
        ("klein", {"reference_images": PICTURES, **IMAGE, **MASK}, "reference_images", "2.*1"),
        ("klein", {"reference_images": [photo(), b"GIF"]}, "reference_images[1]", "image"),
        ("klein", {"reference_images": [photo((32, 64))]}, "reference_images[0]", "32x64"),
        ("klein", {"reference_images": [photo((640, 64))]}, "reference_images[0]", "8 times"),
        ("klein", IMAGE, "reference_images", "and not as init_image"),
        ("qwen-edit", {"prompt": "a <|image_pad|>"}, "prompt", "keeps for pictures"),
    ],
    ids=range(11),
)
def test_bad_input_is_refused_by_name(kiln, model, options, field, message):
    with pytest.raises(InvalidArgumentError, match=message) as caught:
        kiln.generate(**request_for(model, **options))
    assert caught.value.field == field


def test_each_model_says_how_many_it_takes(kiln):
    most = {each.name: each.max_reference_images for each in kiln.list_models()}
    assert most == {"klein": 10, "z-image-turbo": 0, "qwen-edit": 1, "qwen-2.1": 10}


def test_with_no_size_the_image_follows_the_first_picture(kiln):
    result = kiln.generate("a", model="klein", steps=1, reference_images=PICTURES)
    assert result.images[0].size == PICTURES[0].size


def test_a_photo_that_a_phone_turned_is_read_upright(kiln):
    (turn := Image.Exif())[0x0112] = 6
    PICTURES[0].transpose(Image.Transpose.ROTATE_90).save(file := io.BytesIO(), "png", exif=turn)
    turned, upright = (
        kiln.generate(**request_for("klein"), reference_images=[each]).files
        for each in (file.getvalue(), PICTURES[0])
    )
    assert turned == upright


@pytest.mark.parametrize("count", [1, 2])
def test_openais_edit_sends_its_pictures_as_references(kiln, transformer_zoo, count):
    reply = kiln.openai.images.edit(
        image=list(map(png, PICTURES[:count])),
        **{"model": "klein", "prompt": "a red circle", "size": "64x64"},
        extra_body={"seed": 7, "steps": 3},
    )
    image = Image.open(io.BytesIO(base64.b64decode(reply.data[0].b64_json)))
    expected = transformer_zoo.draw(**request_for("klein", reference_images=PICTURES[:count]))
    assert psnr(image, expected) >= EQUAL_DB + 10
    with pytest.raises(openai.BadRequestError, match="image has 2 pictures") as caught:
        kiln.openai.images.edit(image=list(map(png, PICTURES)), model="z-image-turbo", prompt="a")
    assert caught.value.param == "image"


def test_the_command_takes_several(kiln, transformer_zoo, tmp_path):
    words = [
        "generate",
        "a red circle",
        "--server",
        kiln.address,
        "--out",
        str(tmp_path / "out.png"),
    ]
    words += ["--model=klein", "--size=64x64", "--seed=7", "--steps=3"]
    for at, each in enumerate(PICTURES):
        each.save(file := tmp_path / f"my picture {at}.png")
        words += ["--reference-image", str(file)]
    assert not main(words)
    expected = transformer_zoo.draw(**request_for("klein", reference_images=PICTURES))
    assert psnr(Image.open(tmp_path / "out.png"), expected) >= EQUAL_DB + 10


def test_a_model_that_draws_transparency_keeps_it_where_the_format_can(kiln, transformer_zoo):
    expected = transformer_zoo.draw(**(request := request_for("qwen-2.1")))
    assert expected.getchannel("A").getextrema()[0] < 128
    images = {
        name: kiln.generate(**request, image_format=name).images[0]
        for name in ("png", "webp", "jpeg")
    }
    assert psnr(images["png"], expected) >= EQUAL_DB + 10
    assert psnr(images["webp"].getchannel("A"), expected.getchannel("A")) >= EQUAL_DB
    on_white = Image.alpha_composite(Image.new("RGBA", expected.size, "white"), expected)
    assert psnr(images["jpeg"], on_white.convert("RGB")) > psnr(
        images["jpeg"], expected.convert("RGB")
    )
    reply = kiln.openai.images.generate(
        prompt="a", model="qwen-2.1", size="64x64", background="opaque", extra_body={"steps": 1}
    )
    assert reply.background == "transparent"
    assert reply.warmkiln["warnings"][0].startswith("background has no effect")
