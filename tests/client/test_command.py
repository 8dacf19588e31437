import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.cases import IMAGE, MASK, REFINER
from tests.support.servers import cache_server, free_address
from tests.support.zoo import LORAS, mask, photo
from warmkiln import CacheClient
from warmkiln.cli import arguments


def test_generate_writes_a_file_for_each_image(warmkiln, tmp_path):
    flags = "--size=96x64", "--batch=2", "--steps=1", "--seed=0", "--out=[b]x.JPG"
    status, out, _ = warmkiln("generate", "a red circle", *flags)
    assert status == 0
    assert "[b]x-1.JPG (seed 1," in out
    images = [Image.open(path) for path in sorted(tmp_path.iterdir())]
    assert [(image.format, image.size) for image in images] == [("JPEG", (96, 64))] * 2


def test_generate_overwrites_nothing_unasked(warmkiln, tmp_path):
    for _ in range(2):
        warmkiln("generate", "a red circle", "--steps=1", "--seed=3")
    assert {path.name for path in tmp_path.iterdir()} == {"warmkiln-3.png", "warmkiln-3.2.png"}


def test_listings_print_tables_and_json(warmkiln):
    assert [model["name"] for model in json.loads(warmkiln("models", "--json")[1])] == [
        "demo",
        "sd2",
        "sdxl",
    ]
    assert "128x128" in warmkiln("models")[1]
    assert json.loads(warmkiln("engines", "--json")[1]) == []
    assert json.loads(warmkiln("info", "--json")[1])["limits"]["max_steps"] == "150"
    assert "inductor" in warmkiln("info")[1]


def test_compile_takes_every_size_at_every_batch(warmkiln):
    flags = "--size", "64x64", "96x64", "--batch=1", "--batch=2", "--component=denoiser"
    shapes = [use["shape"] for use in json.loads(warmkiln("compile", *flags, "--json")[1])]
    assert [(each["width"], each["batch_size"]) for each in shapes] == [
        (64, 1),
        (64, 2),
        (96, 1),
        (96, 2),
    ]


def test_deep_cache_is_a_flag_of_compile_and_of_generate(warmkiln):
    assert len(json.loads(warmkiln("compile", "--deep-cache", "--json")[1])) == 3
    assert "shallow" in warmkiln("generate", "x", "--steps=2", "--deep-cache-interval=2")[1]


def test_cache_listings_keep_text_as_text(warmkiln, tmp_path):
    with cache_server(tmp_path) as address, CacheClient(address) as cache:
        for value in ("[red]x", "\x1b[2J"):
            cache.publish({"name": value}, [])
        listing = warmkiln("cache", "list", "--cache", address)[1]
        assert "[red]x" in listing
        assert "\x1b" not in listing
        assert warmkiln("cache", "stats", "--cache", address)[1].startswith("2 entries")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["genrate"], "did you mean 'generate'"),
        (["generate", "x", "--size=512"], "WIDTHxHEIGHT"),
        (["generate", "x", "--steps=0"], "1 or more"),
        (["generate", "x", "--size=100x100"], "the nearest is 104"),
        (["generate", "x", "--out=x.gif"], ".png, .jpg or .webp"),
        (["generate", "x", "--out=no/x.png"], "a folder that exists"),
        (["generate", "x", "--hires-steps=3"], "needs --hires"),
        (["generate", "x", "--init-image=none.png"], "cannot read 'none.png'"),
        (["generate", "x", "--control=edges"], "NAME=FILE"),
        (["generate", "x", "--model=nope"], "Known: demo, sd2"),
        (["models", f"--server={free_address()}"], "start the server"),
        (["cache", "serve", "--listen=50052"], "not HOST:PORT"),
        (["bench", "--chart=x.gif"], ".png or .svg"),
        (["bench", "--json=no/x.json"], "a folder that exists"),
    ],
)
def test_a_failure_is_one_clear_line(warmkiln, words, message):
    status, out, error = warmkiln(*words)
    assert (bool(status), out, error.count("\n")) == (True, "", 1)
    assert message in error


@given(st.integers(1, 10**6), st.sampled_from(["x", "X", "×", " x "]), st.integers(1, 10**6))
def test_sizes_parse_as_people_type_them(width, times, height):
    assert arguments.size(f"{width}{times}{height}") == (width, height)


@pytest.mark.parametrize(
    "words", [["--help"], ["serve", "--help"], ["cache", "--help"], ["doctor"]]
)
def test_without_torch_help_works_and_the_rest_names_the_extra(words):
    script = "import sys; sys.modules['torch'] = None; import warmkiln.__main__"
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    if "--help" in words:
        assert (done.returncode, done.stdout[:6]) == (0, "usage:")
    else:
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert "warmkiln[service]" in done.stderr


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (
            "--model=sd --lora=ink:0.5:0.8 --lora=oil --vae=sharp --clip-skip=1 "
            "--init-image=photo.png --mask-image=mask.png --strength=0.75 "
            "--control=edges=photo.png:0.5 --hires=96x80 --hires-steps=3 --hires-strength=0.7",
            {
                "model": "sd",
                "loras": [{"name": "ink", "text_encoder_scale": 0.5, "scale": 0.8}, "oil"],
                "controls": [{"name": "edges", "image": photo(), "scale": 0.5}],
                "hires": {"width": 96, "height": 80, "steps": 3, "strength": 0.7},
                **{"vae": "sharp", "clip_skip": 1, **IMAGE, **MASK},
            },
        ),
        ("--model=sdxl --refiner=refiner --refiner-start=0.5", {"model": "sdxl", **REFINER}),
        (
            "--model=flux --scheduler=er_sde --timestep-spacing=simple --flow-shift=9",
            {"model": "flux", "scheduler": "er_sde_simple", "flow_shift": 9},
        ),
        ("--model=kandinsky --prior-steps=2", {"model": "kandinsky", "prior_steps": 2}),
    ],
)
def test_flags_reach_every_feature(warmkiln, keeper, tmp_path, flags, options):
    photo().save("photo.png")
    mask().save("mask.png")
    shared = [f"--server={keeper.address}", "--size=64x64", *flags.split()]
    own = "--seed=1", "--steps=4", "--out=out.png", "--preview=so-far.jpg"
    assert warmkiln("generate", "a red circle", *shared, *own)[0] == 0
    expected = keeper.generate("a red circle", seed=1, steps=4, width=64, height=64, **options)
    assert (tmp_path / "out.png").read_bytes() == expected.files[0]
    assert Image.open("so-far.jpg").size == expected.images[0].size
    # Sampling changes no engine, so `compile` has no flags for it.
    shared = [each for each in shared if not each.startswith(("--sched", "--timestep", "--flow"))]
    warmed = json.loads(warmkiln("compile", *shared, "--json")[1])
    assert {use["key"] for use in warmed} == {use.key for use in expected.engines}


def test_listings_name_what_a_request_can_use(warmkiln, keeper):
    listed = json.loads(warmkiln("loras", f"--server={keeper.address}", "--json")[1])
    assert listed == sorted({*LORAS, *keeper.catalogue().loras})  # other tests add to its folder
    assert "xl-edges" in warmkiln("models", f"--server={keeper.address}")[1]
