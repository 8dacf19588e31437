"""AUTOMATIC1111's block of parameters: as a prompt, and through `generate --parameters`."""

import io
import json
import shutil
from pathlib import Path

import pytest
from PIL import ExifTags, Image, PngImagePlugin

from tests.support.servers import inference_server
from tests.support.zoo import mask, photo
from warmkiln import Client, InvalidArgumentError, cli
from warmkiln_service.models.sources.source import DEMO_FOLDER

SIZE = 64, 48
SMALL = {"steps": 2, "seed": 5, "width": 64, "height": 48}
SETTINGS = "Steps: 2, Seed: 5, Size: 64x48"
BLOCK = """a (red) circle,
flat <lora:ink:0.8>
Negative prompt: blue
Steps: 2, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 4.5, Seed: 5, Size: 64x48, \
Model hash: 6ce0161689, Model: sd, VAE: sharp.safetensors, Clip skip: 2, \
Lora hashes: "ink: 0a1b2c3d4e5f, Seed: 9", Version: v1.10.1"""
FIELDS = SMALL | {
    "prompt": "a (red) circle,\nflat <lora:ink:0.8>",
    "negative_prompt": "blue",
    **{"scheduler": "dpmpp_2m_karras", "guidance_scale": 4.5, "model": "sd", "vae": "sharp"},
    **{"clip_skip": 1, "prompt_syntax": "a1111"},
}


@pytest.fixture
def run(keeper, tmp_path, capsys, monkeypatch):
    """Gives the picture's file, if one was drawn, and what was said."""
    monkeypatch.chdir(tmp_path)

    def with_file(content, *words, server=keeper):
        Path("given").write_bytes(content if isinstance(content, bytes) else content.encode())
        (out := Path("out.png")).unlink(missing_ok=True)
        places = "--parameters=given", "--out=out.png", f"--server={server.address}"
        status = cli.main(["generate", *places, *words])
        assert out.exists() == (status == 0)
        return None if status else out.read_bytes(), capsys.readouterr().err

    return with_file


def png_with(**chunks):
    text = PngImagePlugin.PngInfo()
    for name, each in chunks.items():
        text.add_text(name, each)
    photo().save(file := io.BytesIO(), "png", pnginfo=text)
    return file.getvalue()


def with_a_comment(kind, text):
    exif = Image.Exif()
    comment = b"UNICODE\0" + text.encode("utf-16-be")
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = comment
    photo().save(file := io.BytesIO(), kind, exif=exif.tobytes())
    return file.getvalue()


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("prompt", BLOCK.replace("<lora:ink", "<lora:elsewhere")),
        ("prompt", " ".join(BLOCK.split())),
        ("prompt", "a cat\r\nSteps: 28, Sampler: Euler a"),
        ("prompt", "a cat\nNegative prompt: a dog"),
        ("prompt", "a cat\ncfg scale: 7\nsteps: 30\nseed: 1"),
        ("prompt", "a cat\nSteps: 30, baseModel: SDXL, quantity: 2, Sampler: Euler"),
        ("negative_prompt", "a dog\nSteps: 28, Sampler: Euler a, CFG scale: 7"),
    ],
    ids=range(7),
)
def test_a_block_is_refused_as_a_prompt(keeper, field, text):
    with pytest.raises(InvalidArgumentError, match=r"--parameters.*literal") as caught:
        keeper.generate(**{"prompt": "a", "model": "sd", field: text}, **SMALL)
    assert caught.value.field == field


@pytest.mark.parametrize(
    "prompt",
    [
        "a poster of three steps: mix, knead, bake",
        "A recipe card.\nSteps: 3, Serves: 4, Time: 20 minutes",
        "A stepladder's label. Model: X100, Size: 40x120, Steps: 5",
        "embroidery sampler: cross stitch, steps: 4",
        'a sign that says "Negative prompt: none"',
    ],
)
def test_prose_is_drawn(keeper, prompt):
    assert keeper.generate(prompt, model="sd", **SMALL).files


def test_a_literal_block_is_drawn_whole(keeper):
    whole, start = (
        keeper.generate(each, model="sd", prompt_syntax="literal", **SMALL).files
        for each in ("a cat\nSteps: 28, Sampler: Euler a", "a cat")
    )
    assert whole != start


def test_each_setting_of_the_block_changes_the_picture(keeper):
    whole = keeper.generate(**FIELDS).files
    for name in FIELDS.keys() - {"prompt", "model", *SMALL}:
        assert keeper.generate(**FIELDS | {name: None}).files != whole, name


@pytest.mark.parametrize(
    "content",
    [
        BLOCK,
        f"```\nparameters\n{BLOCK}\n```\n".replace("\n", "\r\n").encode("utf-16"),
        " ".join(BLOCK.split()),
        BLOCK.replace(", Model", ",\nModel").replace("CFG scale: 4.5", "cfg\xa0Scale:\xa04,5"),
        png_with(parameters=BLOCK),
        with_a_comment("jpeg", BLOCK),
        with_a_comment("webp", BLOCK),
    ],
    ids=range(7),
)
def test_a_block_fills_the_fields(run, keeper, content):
    assert run(content) == (keeper.generate(**FIELDS).files[0], "")


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        (["--seed=0", "--size=48x64"], {"seed": 0, "width": 48, "height": 64}),
        (["a square", "--negative-prompt="], {"prompt": "a square", "negative_prompt": ""}),
        (["--lora=oil"], {"prompt": "a (red) circle, flat <lora:oil>"}),
        (["--clip-skip=0", "--scheduler=euler"], {"clip_skip": 0, "scheduler": "euler"}),
    ],
)
def test_flags_win(run, keeper, words, changes):
    assert run(BLOCK, *words)[0] == keeper.generate(**FIELDS | changes).files[0]


@pytest.mark.parametrize(
    ("settings", "words", "fields"),
    [
        ("Model: sdxl, Clip skip: 2", [], {"model": "sdxl"}),
        ("Model: elsewhere, Clip skip: 2", ["--model=sdxl"], {"model": "sdxl"}),
        (
            "Model: sdxl, Refiner: refiner [7440042bbd], Refiner switch at: 0.1",
            ["--refiner-start=0.75"],
            {"model": "sdxl", "refiner": {"model": "refiner", "start": 0.75}},
        ),
        (
            "Model: flux, Sampler: Euler, Schedule type: Simple, CFG scale: 1, "
            "Distilled CFG Scale: 2.5, Shift: 5",
            [],
            {"model": "flux", "scheduler": "euler_simple", "guidance_scale": 2.5, "flow_shift": 5},
        ),
        (
            "Model: sd, Denoising strength: 0.5, Hires upscale: 1.5, Hires upscaler: Lanczos",
            [],
            {"model": "sd", "hires": {"scale": 1.5, "strength": 0.5, "steps": 4}},
        ),
        (
            "Model: sd, Denoising strength: 0.4, Hires resize: 128x0, Hires steps: 1",
            ["--hires-strength=0.25"],
            {"model": "sd", "hires": {"width": 128, "strength": 0.25, "steps": 4}},
        ),
        (
            "Model: sd, Denoising strength: 0.5",
            ["--init-image=photo.png"],
            {"model": "sd", "strength": 0.5, "init_image": photo(SIZE)},
        ),
    ],
    ids=range(7),
)
def test_settings_mean_what_they_did_there(run, keeper, settings, words, fields):
    photo(SIZE).save("photo.png")
    expected = keeper.generate("a", **SMALL, **fields).files[0]
    assert run(f"a\n{SETTINGS}, {settings}", *words) == (expected, "")


def test_a_prompt_that_ends_like_a_setting_keeps_its_end(run, keeper):
    file, _ = run(f"a car, model: red\n\n{SETTINGS}, Sampler: Euler,\n\nModel: sd")
    expected = keeper.generate("a car, model: red", model="sd", scheduler="euler", **SMALL)
    assert file == expected.files[0]


def test_it_names_what_it_cannot_do(run, keeper):
    more = 'ADetailer model: face.pt, VAE: other.pt, Civitai resources: [{"a": 1, "Seed": 2}]'
    file, told = run(f"a\n{SETTINGS}, Model hash: 6ce0161689, Denoising strength: 0.7, {more}")
    assert file == keeper.generate("a", **SMALL).files[0]
    for each in ("ADetailer model", "other.pt", "Civitai resources", "--init-image", "--model"):
        assert each in told


def test_a_checkpoint_is_opened_to_learn_how_its_family_counts(run, transformer_zoo, tmp_path):
    transformer_zoo.pipeline("z-image")
    shutil.copytree(transformer_zoo.home / "z-image", tmp_path / "models/new/z")
    for name in "ab":
        shutil.copytree(DEMO_FOLDER, tmp_path / "models" / name)
    tokens = {"token_file": "caller-0123456789abcdef", "compile_token_file": "builder-0123456789ab"}
    for name, token in tokens.items():
        (tmp_path / name).write_text(token)
    settings = {name: tmp_path / name for name in tokens} | {"model_dir": tmp_path / "models"}
    server = inference_server(tmp_path / "data", backend="eager", **settings)
    with server as address, Client(address, token=tokens["token_file"]) as kiln:
        block = f"a\n{SETTINGS}, CFG scale: 4, Model: z"
        file, _ = run(block, "--token-file=compile_token_file", server=kiln)
        same, other = (kiln.generate("a", model="z", guidance_scale=x, **SMALL) for x in (3, 4))
        assert file == same.files[0] != other.files[0]
        file, told = run(block, "--token-file=token_file", "--model=b", server=kiln)
        assert (bool(file), told) == (True, "")  # with no right to Compile


def test_our_pngs_text_counts_guidance_as_other_tools_do(transformer_zoo, tmp_path):
    settings = transformer_zoo.settings("z-image")
    with inference_server(tmp_path, backend="eager", **settings) as address:
        for guidance, cfg in ((3, 4), (1, 1), (0, 1)):
            result = Client(address).generate("a", **SMALL, guidance_scale=guidance, png_text=True)
            assert f"CFG scale: {cfg}," in result.images[0].info["parameters"]


def test_our_own_png_is_drawn_again(run, keeper):
    photo(SIZE).save("photo.png")
    mask(SIZE).save("mask.png")
    request = FIELDS | {"png_text": True, "hires": {"scale": 1.5, "steps": 4}, "strength": 0.5}
    request |= {"init_image": photo(SIZE), "mask_image": mask(SIZE), "mask_blur": 2}
    request["controls"] = [{"name": "edges", "image": photo(SIZE), "scale": 0.5}]
    (first,) = keeper.generate(**request).files
    flags = "--init-image=photo.png", "--mask-image=mask.png", "--control=edges=photo.png:0.5"
    file, told = run(first)
    assert file is None
    assert "--init-image FILE --mask-image FILE --control edges=FILE:0.5" in told
    assert run(first, *flags) == (first, "")
    changed = keeper.generate(**request | {"hires": {"scale": 2, "steps": 4}}).files[0]
    assert run(first, *flags, "--hires=2")[0] == changed


def test_another_model_is_not_held_to_the_pngs_hash(run, keeper):
    (first,) = keeper.generate("a", model="sd", png_text=True, **SMALL).files
    assert run(first, "--model=sdxl")[0] not in (None, first)


def test_it_gives_its_settings_to_each_line_of_a_file(keeper, tmp_path):
    (tmp_path / "block.txt").write_text(BLOCK)
    (tmp_path / "lines.txt").write_text("a square")
    files = f"--parameters={tmp_path}/block.txt", f"--from={tmp_path}/lines.txt"
    assert not cli.main(["generate", *files, f"--out={tmp_path}", f"--server={keeper.address}"])
    (file,) = tmp_path.glob("*.png")
    assert file.read_bytes() == keeper.generate(**FIELDS | {"prompt": "a square"}).files[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("just a prompt", "has no parameters"),
        (png_with(), "has no parameters"),
        (png_with(prompt='{"3": {"class_type": "KSampler"}}'), "ComfyUI"),
        (png_with(parameters=BLOCK)[:-100], "damaged"),
        (png_with(warmkiln=json.dumps({"version": 2, "request": {}})), "newer"),
        (png_with(warmkiln='{"version": 1, "request": {"init_image": "given"}}'), "damaged"),
        (png_with(warmkiln='{"version": 1, "request": {"controls": 3}}'), "damaged"),
        (f"{BLOCK}\n\n{BLOCK}", "one picture's"),
        (f"café\n{SETTINGS}".encode("cp1252"), "not UTF-8"),
        (f"a\n{SETTINGS}, CFG scale: high", "CFG scale is 'high'"),
        (f"a\n{SETTINGS}, Model: elsewhere", "--model"),
        (f"a\n{SETTINGS}, Model: sd, Sampler: DPM adaptive", "unknown scheduler"),
    ],
    ids=range(12),
)
def test_a_file_that_it_cannot_follow_gets_one_message(run, content, cause):
    file, told = run(content)
    assert (file, told.count("\n")) == (None, 1)
    assert cause in told
