"""Every tensor of a checkpoint is used, or known to have no effect, or a reason to refuse it."""

import shutil

import pytest
import torch
from diffusers import AutoencoderKL, ControlNetModel
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.cases import IMAGE, request_for
from tests.support.checkpoints import WEIGHTS, edit_json, edit_weights, load
from tests.support.families import write_controlnet
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.single_files import configs_alone, original_checkpoint, original_vae
from tests.support.zoo import Zoo, photo, seeded
from warmkiln import Client, FailedPreconditionError
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.pipeline.loading.add_ons import AddOnLoader
from warmkiln_service.pipeline.loading.loader import Loader

DENOISER = "model.diffusion_model."
VERSIONS = {"sd1": ("sd", 1), "sd2": ("sd", 2), "sdxl": ("sdxl", "xl")}


def draw(home, model, request=None, **own):
    with inference_server(home, backend="eager", models={model: own}) as address:
        return Client(address).generate(**request_for(model, **request or {})).images[0]


def as_one_file(zoo, model, tensors, path):
    configs_alone(zoo.home / model, path.with_suffix(""))
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
    return str(path)


def with_stranger(zoo, kind, place, name_for):
    """Writes that kind of file with one more tensor. Gives its name, and what loads the file."""

    def added(tensors):
        names.append(name_for(sorted(tensors)))
        return {name: each.contiguous().clone() for name, each in tensors.items()} | {
            names[0]: torch.ones(2)
        }

    def add_on(source, module):
        with open_weight_store(place) as weight_store:
            AddOnLoader(Loader(weight_store, torch.device("cpu"))).part(str(source), module)

    names, (form, _, detail) = [], kind.partition(" ")
    if form in ("safetensors", "ckpt"):
        model, version = VERSIONS[detail]
        tensors = added(original_checkpoint(zoo.home / model, version))
        file = as_one_file(zoo, model, tensors, place / f"m.{form}")
        return names[0], lambda: load(file, place)
    if form == "vae-file":
        file = as_one_file(zoo, "sharp", added(original_vae(zoo.home / "sharp")), place / "v.ckpt")
        return names[0], lambda: add_on(file, AutoencoderKL)
    model, _, part = detail.partition("/")
    folder = shutil.copytree(zoo.home / model, place / "m")
    (file,) = (folder / part).glob("*.safetensors")
    tensors = added(load_file(file))
    file.unlink()
    if form == "old-names":
        tensors = {name.replace(".to_q.", ".query."): each for name, each in tensors.items()}
    if form == "pickle":
        torch.save(tensors, file.with_suffix(".bin"))
    else:
        save_file(tensors, file)
    return names[0], lambda: load(folder, place) if part else add_on(folder, ControlNetModel)


@pytest.mark.parametrize(
    "kind",
    [
        *(f"safetensors {each}" for each in VERSIONS),
        *("ckpt sd1", "vae-file", "pickle sd/unet", "old-names sd/vae", "folder edges"),
        *("folder sd/unet", "folder sdxl/text_encoder_2", "folder sd3/transformer"),
        *("folder flux/text_encoder_2", "folder flux/vae", "folder pixart/transformer"),
    ],
)
@settings(max_examples=3, suppress_health_check=list(HealthCheck))
@given(word=st.from_regex(r"x[a-z_]{2,8}", fullmatch=True), where=st.randoms(use_true_random=False))
def test_none_with_an_unknown_tensor_is_served(zoo, tmp_path_factory, kind, word, where):
    def name_for(known):
        """At the top, or at any depth beside one that is known."""
        pieces = where.choice(known).split(".")
        return ".".join([*pieces[: where.randrange(len(pieces))], word])

    name, read = with_stranger(zoo, kind, tmp_path_factory.mktemp("stranger"), name_for)
    with pytest.raises(FailedPreconditionError) as caught:
        read()
    assert name in str(caught.value)


def in_scaled_fp8(tensors, start, ending, by_row):
    """The tensors as they are stored, and as they are meant."""
    stored, meant = dict(tensors), dict(tensors)
    for name, each in tensors.items():
        if name.startswith(start) and each.ndim == 2:
            scale = (each.abs().amax(1, keepdim=True) if by_row else each.abs().max()) / 448
            stored[name] = (each / scale).to(torch.float8_e4m3fn)
            meant[name], layer = stored[name].float() * scale, name.removesuffix("weight")
            stored |= {layer + ending: scale, f"{layer}input_scale": torch.ones(())}
    return stored | {f"{start}scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}, meant


@pytest.mark.parametrize(
    ("form", "ending", "by_row"),
    [
        ("file", "scale_weight", False),
        ("file", "weight_scale", True),
        ("folder", "weight_scale", False),
    ],
)
def test_fp8_weights_are_multiplied_by_their_scales(zoo, tmp_path, form, ending, by_row):
    folder = shutil.copytree(zoo.home / "sd", tmp_path / "sd")
    own = load_file(file := folder / "unet" / WEIGHTS)
    stored, meant = in_scaled_fp8({n: t.clone() for n, t in own.items()}, "", ending, by_row)
    save_file(meant, file)
    expected = Zoo(tmp_path).draw(**request_for("sd"))
    save_file({name: stored[name].float() for name in meant}, file)
    assert psnr(Zoo(tmp_path).draw(**request_for("sd")), expected) < EQUAL_DB
    save_file(stored, file)
    if form == "file":
        tensors = in_scaled_fp8(original_checkpoint(zoo.home / "sd", 1), DENOISER, ending, by_row)
        folder = as_one_file(zoo, "sd", tensors[0], tmp_path / "m.safetensors")
    assert psnr(draw(tmp_path, "sd", source=str(folder)), expected) > 55


def without_the_wrapper(tensors):
    return {name.replace(".text_model.", "."): each for name, each in tensors.items()}


def with_these(*names):
    return lambda tensors: tensors | {name: torch.ones(2) for name in names}


@pytest.mark.parametrize(
    "change",
    [
        without_the_wrapper,
        with_these("lora_te_text_model_encoder_layers_0_mlp_fc1.lora_down.weight"),
        with_these(f"{DENOISER}middle_block.1.proj_in.lora_up.weight"),
        with_these(
            *("model_ema.decay", "betas", "alphas_cumprod", "sqrt_recipm1_alphas_cumprod"),
            *("posterior_mean_coef1", "first_stage_model.loss.logvar"),
            "cond_stage_model.transformer.text_model.embeddings.position_ids",
        ),
    ],
    ids=["NovelAI's names", "a merge's leftover", "half a pair", "a trainer's state"],
)
def test_a_file_as_people_have_it_loads(zoo, tmp_path, change):
    tensors = change(original_checkpoint(zoo.home / "sd", 1))
    file = as_one_file(zoo, "sd", tensors, tmp_path / "m.safetensors")
    assert psnr(draw(tmp_path, "sd", source=file), zoo.draw(**request_for("sd"))) > 55


def as_int8(tensors):
    return tensors | {(name := f"{DENOISER}out.2.weight"): tensors[name].to(torch.int8)}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (with_these("edm_mean", "edm_std"), "cannot use .*edm_mean"),
        (with_these("edm_vpred.sigma_max"), "cannot use .*edm_vpred.sigma_max"),
        (
            with_these(*(f"{DENOISER}out.2.lora_{side}.weight" for side in "AB")),
            "cannot use .*lora_A",
        ),
        (with_these(f"{DENOISER}out.2.weight_scale"), "weight_scale', which belongs to no"),
        (as_int8, "out.2.weight', which is int8"),
    ],
)
def test_what_would_change_the_picture_is_named(zoo, tmp_path, change, named):
    tensors = change(original_checkpoint(zoo.home / "sd", 1))
    with pytest.raises(FailedPreconditionError, match=named):
        load(as_one_file(zoo, "sd", tensors, tmp_path / "m.safetensors"), tmp_path)


SCALINGS = [
    {"scaling_factor": 0.13025},
    {"scaling_factor": 0.5, "latents_mean": [-1, 1, 0, 2], "latents_std": [8, 6, 7, 5]},
]


@pytest.mark.parametrize("scaling", SCALINGS)
def test_another_vae_takes_the_models_own_scale_of_latents(zoo, tmp_path, scaling):
    """The VAE's own config is SD 1.x's, as a bare file's is taken to be."""
    host = shutil.copytree(zoo.home / "sdxl", tmp_path / "sdxl")
    edit_json(host / "vae/config.json", **scaling)
    file = as_one_file(zoo, "sharp", original_vae(zoo.home / "sharp"), tmp_path / "bare.ckpt")
    right, request = (
        shutil.copytree(zoo.home / "sharp", tmp_path / "sharp"),
        request_for("sdxl", **IMAGE),
    )
    wrong = Zoo(tmp_path).draw(**request, vae="sharp")
    edit_json(right / "config.json", **scaling)
    expected = Zoo(tmp_path).draw(**request, vae="sharp")
    assert psnr(wrong, expected) < EQUAL_DB
    models = {"sdxl": str(host), "with": {"source": str(host), "vae": file}}
    with inference_server(tmp_path, backend="eager", models=models, vaes={"bare": file}) as address:
        for options in ({"vae": "bare"}, {"model": "with"}):
            result = Client(address).generate(**request | options, preview_every=1, on_event=repr)
            assert psnr(result.images[0], expected) > 50


@pytest.mark.parametrize("form", ["folder", "file"])
def test_a_stored_copy_that_was_damaged_is_made_again(zoo, tmp_path, form):
    source = str(zoo.home / "sd")
    if form == "file":
        tensors = original_checkpoint(zoo.home / "sd", 1)
        source = as_one_file(zoo, "sd", tensors, tmp_path / "m.safetensors")
    before, stored = draw(tmp_path, "sd", source=source), (tmp_path / "weights").rglob("*")
    largest = max(
        (each for each in stored if "index" not in each.parts), key=lambda f: f.stat().st_size
    )
    with largest.open("r+b") as file:
        file.seek(largest.stat().st_size // 2)
        file.write(bytes(largest.stat().st_size // 4))
    assert draw(tmp_path, "sd", source=source).tobytes() == before.tobytes()


def test_a_controlnet_reads_one_channel_or_three(zoo, tmp_path):
    with seeded():
        for channels in (1, 4):
            write_controlnet(
                tmp_path / str(channels), zoo.home / "sd", conditioning_channels=channels
            )
    # The same net for three channels, which reads only the first.
    wide = shutil.copytree(tmp_path / "1", tmp_path / "3")
    edit_json(wide / "config.json", conditioning_channels=3)
    name = "controlnet_cond_embedding.conv_in.weight"
    edit_weights(
        wide / WEIGHTS,
        lambda held: held.update({name: torch.nn.functional.pad(held[name], (0, 0, 0, 0, 0, 2))}),
    )
    (tmp_path / "sd").symlink_to(zoo.home / "sd")

    def request(net, picture):
        return request_for("sd", controls=[{"name": net, "image": picture}])

    pictures = photo().convert("L").convert("RGB"), Image.new("RGB", (64, 64))
    expected, other = (Zoo(tmp_path).draw(**request("3", each)) for each in pictures)
    assert psnr(expected, other) < EQUAL_DB
    nets, models = {each: str(tmp_path / each) for each in "14"}, {"sd": str(zoo.home / "sd")}
    with inference_server(tmp_path, backend="eager", models=models, controlnets=nets) as address:
        assert psnr(Client(address).generate(**request("1", photo())).images[0], expected) > 55
        with pytest.raises(FailedPreconditionError, match="reads 4 channels"):
            Client(address).generate(**request("4", photo()))
