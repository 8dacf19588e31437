"""ControlNets and upscalers as single files in ComfyUI's folders, with no config."""

import functools
import os
import zlib

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from tests.support import comfy_tree, controlnets, published_models, upscalers
from tests.support.comfy_tree import narrow, save
from tests.support.families import alive
from tests.support.makers_names import as_its_makers_save_it
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import eventually, inference_server
from tests.support.single_files import renamed
from tests.support.transformer_zoo import TransformerZoo, request_for
from tests.support.upscalers import by_spandrel, textured
from tests.support.zoo import photo, seeded
from warmkiln import Client, FailedPreconditionError, NotFoundError

FLUX, QWEN, Z = "flux1-dev", "qwen_image_fp8_e4m3fn", "z_image_turbo_bf16"
ORACLES = {FLUX: "flux", QWEN: "qwen-image", Z: "z-image-turbo"}
PARTS = "clip_l", "t5", "qwen3", "qwen2.5-vl", "flux-vae", "qwen-vae"
_HEAD = {"attention_head_dim": 128, "num_attention_heads": 1, "joint_attention_dim": 128}
_FLUX = functools.partial(
    diffusers.FluxControlNetModel,
    num_layers=1,
    num_single_layers=0,
    pooled_projection_dim=64,
    guidance_embeds=True,
    **_HEAD,
)
_Z = functools.partial(
    diffusers.ZImageControlNetModel, [0], dim=384, n_heads=3, n_kv_heads=3, n_refiner_layers=1
)
FILES = {
    "controlnet/FLUX/Union-Pro": (FLUX, functools.partial(_FLUX, num_single_layers=2, num_mode=10)),
    "controlnet/Union-Pro-2.0-fp8": (FLUX, _FLUX),
    "controlnet/flux-canny-controlnet-v3": (
        FLUX,
        functools.partial(_FLUX, conditioning_embedding_channels=16, patch_size=2),
    ),
    "controlnet/Qwen-Image-InstantX-ControlNet-Union": (
        QWEN,
        functools.partial(diffusers.QwenImageControlNetModel, num_layers=1, **_HEAD),
    ),
    "model_patches/Z-Image-Turbo-Fun-Controlnet-Union": (Z, functools.partial(_Z, None, 16)),
    "model_patches/Z-Image-Turbo-Fun-Controlnet-Union-2.1": (
        Z,
        functools.partial(_Z, [0], 33, "control_noise_refiner"),
    ),
}
NAMES = {path.partition("/")[2]: path for path in FILES}
# XLabs has a Sequential, with an activation after each convolution but the last.
_XLABS = {
    r"^controlnet_img_in": "pos_embed_input",
    r"hint_block\.conv_in": "hint_block.0",
    r"hint_block\.blocks\.(\d)": lambda found: f"hint_block.{2 * int(found[1]) + 2}",
    r"hint_block\.conv_out": "hint_block.14",
}


@functools.cache
def net(name):
    with seeded(zlib.crc32(name.encode())):
        made = controlnets.lively(alive(FILES[NAMES[name]][1]))
    return made.to(torch.float8_e4m3fn).float() if "fp8" in name else made


def as_published(name):
    tensors = net(name).state_dict()
    if "canny" in name:
        return renamed(as_its_makers_save_it("flux", tensors), _XLABS)
    return {
        k: each.to(torch.float8_e4m3fn) if "fp8" in name else each for k, each in tensors.items()
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    wanted = {
        path: name
        for path, name in comfy_tree.FILES.items()
        if name in PARTS or path.endswith((FLUX, Z))
    }
    comfy_tree.write_tree(root, wanted)
    in_fp8 = {key: each.to(torch.float8_e4m3fn) for key, each in narrow("qwen-image").items()}
    save(in_fp8, root / "diffusion_models" / QWEN)
    for name, path in NAMES.items():
        save(as_published(name), root / path)
    controlnets.net("flux-edges").save_pretrained(root / "controlnet/too narrow")
    save({"controlnet_blocks.0.y_rms.weight": torch.ones(4)}, root / "model_patches/diffsynth")
    upscalers.write("4x-UltraSharp", root / "upscale_models")
    upscalers.write("realesr-general-x4v3", root / "ESRGAN")
    save({"encoder.weight": torch.ones(4, 4)}, root / "upscale_models/latent")
    return root


@pytest.fixture(scope="module")
def kiln(root, tmp_path_factory):
    home = tmp_path_factory.mktemp("data")
    settings = {"tokenizer_dir": comfy_tree.write_tokenizers(home / "tokenizers"), "offline": True}
    server = inference_server(home, backend="eager", model_dir=root, **settings)
    with server as address, Client(address) as client:
        yield client


@pytest.fixture(scope="module")
def oracle(root):
    made = TransformerZoo(root)
    made.pipeline = functools.cache(lambda name: published_models.PIPELINES[name]())
    rounded = load_file(root / f"diffusion_models/{QWEN}.safetensors")
    vars(made.pipeline("qwen-image"))["transformer"] = published_models.copy_of(
        "qwen-image", rounded
    )
    return made


@pytest.mark.parametrize("name", slow_but(NAMES, *list(NAMES)[2::3]))
def test_a_controlnet_is_told_from_its_file_alone(kiln, oracle, name):
    def request(turn, **more):
        mode = {"mode": "depth"} if name == "FLUX/Union-Pro" else {}
        control = {"name": name, "image": photo(turn=turn), **mode, **more}
        return request_for(ORACLES[model], controls=[control])

    model = FILES[NAMES[name]][0]
    expected, other = (oracle.draw(**request(turn, net=net(name))) for turn in (90, 0))
    assert psnr(expected, other) < EQUAL_DB
    result = kiln.generate(**request(90) | {"model": model})
    assert (psnr(result.images[0], expected) >= EQUAL_DB + 10, result.warnings) == (True, [])


def test_each_is_listed_for_its_model_before_it_is_loaded(kiln):
    kiln.compile_dry_run(model=FLUX)
    catalogue = kiln.catalogue()
    (flux,) = (each for each in catalogue.models if each.name == FLUX)
    assert {*flux.controlnets} == {n for n, path in NAMES.items() if FILES[path][0] == FLUX}
    assert list(flux.control_modes) == ["FLUX/Union-Pro"]
    assert list(catalogue.upscalers) == ["4x-UltraSharp", "latent", "realesr-general-x4v3"]
    assert sorted(catalogue.checkpoints) == [FLUX, QWEN, Z]


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("diffsynth", FailedPreconditionError, "diffsynth did not load.*DiffSynth's patch"),
        ("too narrow", FailedPreconditionError, "too narrow is a FluxControlNetModel"),
        ("Union-Pro-2.0-fp9", NotFoundError, "Union-Pro-2.0-fp8"),
        ("../diffusion_models/flux1-dev", NotFoundError, "unknown ControlNet"),
    ],
)
def test_one_that_cannot_serve_is_refused_by_name(kiln, root, name, error, message):
    with pytest.raises(error, match=message) as refusal:
        kiln.generate("a", model=Z, controls=[{"name": name, "image": photo()}])
    assert str(root) not in str(refusal.value)


@pytest.mark.parametrize("file", ["upscale_models/4x-UltraSharp", "ESRGAN/realesr-general-x4v3"])
def test_an_upscaler_goes_by_its_name_with_or_without_the_ending(kiln, root, file):
    name, picture = file.partition("/")[2], textured((32, 32))
    result = kiln.upscale(picture, name)
    assert psnr(result.images[0], by_spandrel(root / f"{file}.pth", picture)) >= 60
    assert kiln.upscale(picture, f"{name}.pth").files == result.files


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_file_that_is_no_upscaler_is_refused_by_name_and_runs_no_code(kiln, root):
    whole = (root / "upscale_models/4x-UltraSharp.pth").read_bytes()
    files = {each: root / f"upscale_models/{each}.pth" for each in ("code", "cut", "page")}
    torch.save({"params": Runs(root / "ran")}, files["code"])
    files["cut"].write_bytes(whole[: len(whole) // 2])
    files["page"].write_text("<!DOCTYPE html><title>Sign in</title>")
    try:
        for name in ("latent", *files):
            with pytest.raises(FailedPreconditionError, match=f"upscaler {name} did not load"):
                kiln.upscale(photo(), name)
    finally:
        for each in files.values():
            each.unlink()
    assert not (root / "ran").exists()


def test_a_reload_takes_an_upscalers_new_file_and_lets_the_old_go(compiler, tmp_path):
    def kept():
        return [each.model for each in kiln.server_info().residents if each.part == "upscaler"]

    file = upscalers.write("4x-UltraSharp", tmp_path / "files")
    picture, edits = textured((32, 32)), {}
    server = inference_server(tmp_path / "data", upscalers={"sharp": str(file)}, edits=edits)
    with server as address, Client(address) as kiln:
        old = kiln.upscale(picture, "sharp", miss_policy="wait")
        upscalers.write("RealESRGAN_x4plus", tmp_path / "files").replace(file)
        assert kiln.upscale(picture, "sharp").files == old.files
        kiln.reload()
        new = kiln.upscale(picture, "sharp", miss_policy="fail")
        assert (
            psnr(new.images[0], by_spandrel(file, picture)) >= 60 > psnr(*new.images, *old.images)
        )
        assert (compiler.builds, bool(kept())) == (["upscaler"], True)
        edits["upscalers"] = {}
        kiln.reload()
        eventually(lambda: not kept() and not kiln.list_engines())
