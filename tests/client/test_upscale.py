"""`warmkiln upscale`, and the flags for upscalers and controls."""

from pathlib import Path

import pytest
from PIL import Image

from tests.support import upscalers
from tests.support.servers import inference_server
from tests.support.zoo import photo
from warmkiln import Client
from warmkiln.cli import main

NAME = "RealESRGAN_x4plus"
SMALL = "a red circle", "--model=flux", "--size=64x64", "--steps=4", "--seed=1"
FIELDS = {"model": "flux", "width": 64, "height": 64, "steps": 4, "seed": 1}


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory):
    home = tmp_path_factory.mktemp("data")
    settings = transformer_zoo.settings("flux", nets=["flux-union"])
    settings["upscalers"] = upscalers.written(home / "files", NAME)
    with inference_server(home, backend="eager", **settings) as address, Client(address) as client:
        yield client


@pytest.fixture
def warmkiln(kiln, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("WARMKILN_SERVER", kiln.address)
    monkeypatch.chdir(tmp_path)
    photo().save("my, photo.png")
    return lambda *words: (main(words), *capsys.readouterr())


def test_it_uses_the_only_upscaler_and_overwrites_nothing_unasked(warmkiln, kiln):
    for _ in range(2):
        status, out, _ = warmkiln("upscale", "my, photo.png")
    assert (status, out.startswith("my, photo-upscaled.2.png (256x256")) == (0, True)
    assert [Path("my, photo-upscaled.png").read_bytes()] == kiln.upscale(photo(), NAME).files
    warmkiln("upscale", "my, photo.png", f"--upscaler={NAME}", "--scale=1.5", "--out=a.webp")
    assert (Image.open("a.webp").format, Image.open("a.webp").size) == ("WEBP", (96, 96))
    assert f"upscalers: {NAME}" in warmkiln("models")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["none.png"], "cannot read 'none.png'"),
        (["my, photo.png", "--upscaler=RealESRGAN_x4"], NAME),
        (["my, photo.png", "--out=a.gif"], "must end in .png"),
    ],
)
def test_a_mistake_is_named(warmkiln, words, message):
    status, _, err = warmkiln("upscale", *words)
    assert (status, message in err) == (1, True)


def test_a_pictures_own_parameters_draw_it_again(warmkiln, kiln):
    control = "--control=flux-union=my, photo.png:0.5,start=0.25,end=0.75,mode=pose"
    passes = "--hires=1.5", f"--hires-upscaler={NAME}", f"--upscale={NAME}:2"
    assert warmkiln("generate", *SMALL, control, *passes, "--png-text", "--out=a.png")[0] == 0
    span = {"scale": 0.5, "start": 0.25, "end": 0.75, "mode": "pose"}
    expected = kiln.generate(
        SMALL[0],
        **FIELDS,
        controls=[{"name": "flux-union", "image": photo(), **span}],
        hires={"scale": 1.5, "upscaler": NAME},
        upscale={"name": NAME, "scale": 2},
        png_text=True,
    )
    assert (expected.images[0].size, expected.files) == ((192, 192), [Path("a.png").read_bytes()])
    again = "generate", "--parameters=a.png", "--out=b.png"
    assert "add --control flux-union=FILE:0.5,start=0.25,end=0.75,mode=pose" in warmkiln(*again)[2]
    assert warmkiln(*again, control)[0] == 0
    assert [Path("b.png").read_bytes()] == expected.files


def test_automatic1111s_name_for_a_hires_upscaler_is_known(warmkiln, kiln):
    settings = "Steps: 4, Seed: 1, Size: 64x64, Model: flux, Denoising strength: 0.5"
    Path("given").write_text(f"a\n{settings}, Hires upscale: 2, Hires upscaler: R-ESRGAN 4x+")
    status, _, err = warmkiln("generate", "--parameters=given", "--out=a.png")
    expected = kiln.generate("a", **FIELDS, hires={"scale": 2, "steps": 8, "upscaler": NAME})
    assert (status, "not applied" in err, [Path("a.png").read_bytes()]) == (
        0,
        False,
        expected.files,
    )
