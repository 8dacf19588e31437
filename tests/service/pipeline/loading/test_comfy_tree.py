"""A ComfyUI folder with no configs, against diffusers with the published ones."""

import functools
import shutil

import pytest
import torch

from tests.support import (
    comfy_files,
    comfy_tree,
    loras,
    published_models,
    quantised_files,
    transformer_models,
)
from tests.support.comfy_tree import all_in_one, checkpoint, narrow, save
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, outcomes, psnr
from tests.support.published_models import module
from tests.support.servers import inference_server
from tests.support.single_files import renamed
from tests.support.transformer_zoo import LONG_PROMPT, REFERENCE, TransformerZoo, request_for
from tests.support.zoo import seeded
from warmkiln import Client, FailedPreconditionError

# The oracle's name for each model of the folder, its flavor, and how that is known.
MODELS = {
    "v1-5-pruned": ("sd1", "base", "tensors"),
    "v2-1_768-ema-pruned": ("sd2", "768", "name"),
    "My XL mix": ("sdxl", "base", "usual"),
    "sd3.5_medium": ("sd3", "base", "usual"),
    "flux1-dev": ("flux", "dev", "name"),
    "flux1-schnell": ("schnell", "schnell", "tensors"),
    "flux1-dev-kontext_fp8_scaled": ("kontext", "kontext", "name"),
    "flux1-fill-dev": ("fill", "fill", "tensors"),
    "flux-3-klein": ("flux3-distilled", "distilled", "tensors"),
    "flux2_dev_fp8mixed": ("flux2", "dev", "tensors"),
    "flux-2-klein-4b": ("klein", "distilled", "name"),
    "flux-2-klein-base-4b": ("klein-base", "base", "name"),
    "z_image_bf16": ("z-image", "base", "name"),
    "z_image_turbo_bf16": ("z-image-turbo", "turbo", "name"),
    "qwen_image_fp8_e4m3fn": ("qwen-image", "base", "name"),
    "qwen_image_2.1_bf16": ("qwen-2.1", "base", "name"),
    "krea2_raw_bf16": ("krea2", "raw", "name"),
    "krea2_turbo_fp8_scaled": ("krea2-turbo", "turbo", "name"),
    "flux1-dev-whole": ("flux", "dev", "name"),
    "Qwen-Image-2512-whole": ("qwen-image", "base", "name"),
    "resaved": ("flux", "dev", "metadata"),
    "krea2_turbo_first_release": ("krea2-turbo", "turbo", "name"),
}
EDITS = {
    "my edits": ("qwen-edit-plus", "edit-2511", "tensors"),
    "qwen_image_edit_2509_fp8_e4m3fn": ("qwen-edit-2509", "edit-2509", "name"),
    "qwen_image_2.1_bf16": MODELS["qwen_image_2.1_bf16"],
}
KLEIN = {
    "diffusion_models/flux-2-klein-4b": "klein",
    "text_encoders/qwen_3_4b": "qwen3",
    "vae/flux2-vae": "flux2-vae",
}
GGUF_NAMES = {
    r"^model\.embed_tokens": "token_embd",
    r"^model\.norm": "output_norm",
    r"^model\.layers": "blk",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)_proj": r"attn_\1",
    r"self_attn\.(.)_norm": r"attn_\1_norm",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}


class Oracle(TransformerZoo):
    def __init__(self, home):
        self.home = home
        self.pipeline = functools.cache(lambda name: published_models.PIPELINES[name]())


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = comfy_tree.write_tree(tmp_path_factory.mktemp("models"))
    whole = {
        "v1-5-pruned": checkpoint(1, unet="sd1", text_encoder="clip_l", vae="sd-vae"),
        "v2-1_768-ema-pruned": checkpoint(2, unet="sd2", text_encoder="clip_h", vae="sd-vae"),
        "My XL mix": checkpoint(
            "xl", unet="sdxl", text_encoder="clip_l", text_encoder_2="clip_g", vae="sdxl-vae"
        ),
        "flux1-dev-whole": all_in_one("flux", "flux-vae", clip_l="clip_l", t5xxl="t5"),
        "Qwen-Image-2512-whole": all_in_one("qwen-image", "qwen-vae", qwen25_7b="qwen2.5-vl"),
    }
    whole["v1-5-pruned"] |= {"control_model.zero_convs.0.0.bias": torch.ones(4)}
    whole["v1-5-pruned"] |= {"ddim_sigmas": torch.ones(20)}
    for name, tensors in whole.items():
        save(tensors, root / "checkpoints" / name)
    resaved = renamed(narrow("flux"), {r"norm\.scale$": "norm.weight"})
    save(resaved, root / "unet/resaved", {"modelspec.architecture": "Flux.1-dev"})
    spare = {f"last.{each}.weight": torch.ones(4, 4) for each in ("up", "down")}
    save(narrow("krea2") | spare, root / "unet/krea2_turbo_first_release")
    return root


@pytest.fixture(scope="module")
def tokenizer_dir(tmp_path_factory):
    return comfy_tree.write_tokenizers(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture(scope="module")
def oracle(tree):
    return Oracle(tree)


@pytest.fixture(scope="module")
def serve(tokenizer_dir):
    return functools.partial(inference_server, tokenizer_dir=tokenizer_dir, offline=True)


@pytest.fixture(scope="module")
def kiln(serve, tree, tmp_path_factory):
    settings = {"backend": "eager", "model_dir": tree, "max_open_checkpoints": 4}
    with serve(tmp_path_factory.mktemp("data"), **settings) as address, Client(address) as client:
        yield client


def asked(model, **options):
    unguided = {"guidance_scale": 0.0} if model == "schnell" else {}
    return request_for(model, **unguided | options)


def listed(kiln, name):
    return next(each for each in kiln.catalogue().models if each.name == name)


def assert_is(kiln, oracle, name, model, flavor, flavor_from, **options):
    request = asked(model, **options)
    image = kiln.generate(**request | {"model": name}).images[0]
    as_its_card_says = {"max_sequence_length": 256} if model == "schnell" else {}
    assert psnr(image, oracle.draw(**request, **as_its_card_says)) > 55
    assert (listed(kiln, name).flavor, listed(kiln, name).flavor_from) == (flavor, flavor_from)
    return image


@pytest.mark.parametrize(
    "name",
    slow_but(
        MODELS,
        "My XL mix",
        "flux1-dev-kontext_fp8_scaled",
        "flux-2-klein-4b",
        "z_image_turbo_bf16",
        "qwen_image_fp8_e4m3fn",
    ),
)
def test_each_model_is_drawn_from_its_files_alone(kiln, oracle, name):
    image = assert_is(kiln, oracle, name, *MODELS[name])
    other = asked(MODELS[name][0], prompt=LONG_PROMPT) | {"model": name}
    assert psnr(image, kiln.generate(**other).images[0]) < EQUAL_DB


@pytest.mark.slow
@pytest.mark.parametrize("name", EDITS)
def test_an_encoder_that_sees_reads_a_reference(kiln, oracle, name):
    assert_is(kiln, oracle, name, *EDITS[name], **REFERENCE, steps=2)


def test_a_wrong_flavor_would_be_seen(oracle):
    turbo = oracle.draw(**request_for("z-image-turbo"))
    assert psnr(turbo, oracle.draw(**request_for("z-image", guidance_scale=0.0))) < EQUAL_DB


def test_models_hold_the_encoder_and_the_vae_that_they_share_once(serve, tmp_path):
    files = {f"unet/{name}": "z-image" for name in ("z_image", "z_image_turbo")}
    root = comfy_tree.write_tree(tmp_path / "models", files | {"vae/ae": "flux-vae"})
    (encoder := root / "clip/qwen_3_4b.safetensors").parent.mkdir()
    comfy_files.write(narrow("qwen3"), "comfy-fp8", encoder)
    used = []
    with serve(tmp_path, model_dir=root, backend="eager") as address, Client(address) as client:
        for name in ("z_image", "z_image_turbo"):
            client.generate("a", model=name, steps=1, width=64, height=64)
            used.append(client.server_info().memory[0].used_bytes)
        paired = dict(listed(client, "z_image").files)
    assert paired == {"text_encoder": "clip/qwen_3_4b.safetensors", "vae": "vae/ae.safetensors"}
    assert used[1] - used[0] == sum(each.nbytes for each in module("z-image").parameters())


def test_the_first_whole_checkpoint_is_the_default(kiln):
    result = kiln.generate("a", steps=1, width=64, height=64)
    assert result.model_hash == listed(kiln, "flux1-dev-whole").model_hash


@pytest.mark.slow
def test_three_quantised_files_and_the_folders_lora_run_on_engines(
    serve, oracle, graph_compiler, tmp_path
):
    root = comfy_tree.write_tree(tmp_path / "models", KLEIN)
    transformer, encoder, _ = (root / f"{path}.safetensors" for path in KLEIN)
    meant = comfy_files.write(narrow("klein"), "int8-convrot", transformer)
    language = comfy_files.write(narrow("qwen3"), "comfy-fp8", encoder, only="layers")
    with seeded():
        trained = loras.trained(published_models.copy_of("klein"), ["to_q", "to_v"])
    (root / "loras").mkdir()
    loras.save(loras.in_peft_style({"transformer": trained}), root / "loras/ink.safetensors")
    own = Oracle(root)
    own.pipeline("klein").text_encoder = published_models.copy_of("qwen3", language)
    weights = quantised_files.convert_flux2_transformer_checkpoint_to_diffusers(meant)
    own.pipeline("klein").transformer = published_models.copy_of("klein", weights)
    request = request_for("klein", loras=[{"name": "ink", "scale": 1.5}])
    with serve(tmp_path, model_dir=root, components=["denoiser"]) as address:
        result = Client(address).generate(**request | {"model": ""}, miss_policy="wait")
    assert outcomes(result.engines)[0] != "EAGER"
    assert psnr(own.draw(**request), own.draw(**request_for("klein"))) < EQUAL_DB
    assert psnr(result.images[0], own.draw(**request)) > EQUAL_DB


@pytest.mark.parametrize(
    ("model", "encoder", "architecture", "others"),
    slow_but(
        [
            ("klein", "qwen3", "qwen3", {"unet/klein-4b": "klein", "vae/any": "flux2-vae"}),
            (
                "qwen-image",
                "qwen2.5-vl",
                "qwen2vl",
                {"unet/qwen-image": "qwen-image", "vae/qwen_image_vae": "qwen-vae"},
            ),
        ],
        "klein",
    ),
)
def test_a_language_model_as_llama_cpp_saves_it(
    serve, tmp_path, model, encoder, architecture, others
):
    root = comfy_tree.write_tree(tmp_path / "models", others)
    tensors = {name: each for name, each in narrow(encoder).items() if name.startswith("model.")}
    names = dict(zip(tensors, renamed(tensors, GGUF_NAMES), strict=True))
    (file := root / "clip/encoder-Q8_0.gguf").parent.mkdir()
    meant = quantised_files.write(tensors, "Q8_0", file, architecture, names.get)
    inside = {r"^model\.": "model.language_model."} if "vl" in encoder else {}
    own = Oracle(root)
    own.pipeline(model).text_encoder = published_models.copy_of(encoder, renamed(meant, inside))
    with serve(tmp_path, model_dir=root, backend="eager") as address:
        image = Client(address).generate(**request_for(model) | {"model": ""}).images[0]
    assert psnr(image, own.draw(**request_for(model))) > EQUAL_DB


def test_a_setting_gives_the_flavor_the_vae_and_the_tokenizer(
    oracle, tree, tokenizer_dir, tmp_path
):
    file, vae = save(narrow("z-image"), tmp_path / "mine"), tmp_path / "unnamed.safetensors"
    shutil.copy(tree / "vae/ae.safetensors", vae)
    given = {
        "source": str(file),
        "text_encoder": str(tree / "text_encoders/qwen_3_4b.safetensors"),
        "vae": str(vae),
        "tokenizer": str(tokenizer_dir / "qwen3"),
    }
    models = {"mine": given | {"flavor": "Base"}, "unsure": given}
    models["wrong"] = given | {"flavor": "base", "tokenizer": str(tokenizer_dir / "clip")}
    with inference_server(tmp_path, backend="eager", offline=True, models=models) as address:
        assert_is(client := Client(address), oracle, "mine", "z-image", "base", "setting")
        with pytest.raises(FailedPreconditionError, match="set the model's `flavor` to 'turbo' or"):
            client.generate("a", model="unsure")
        with pytest.raises(FailedPreconditionError, match="'CLIPTokenizer', which is another"):
            client.generate("a", model="wrong")


def test_a_unet_and_clip_are_converted_at_their_own_precision(serve, tmp_path):
    tensors = checkpoint(1, unet="sd1", text_encoder="clip_l", vae="sd-vae")
    file = save({name: each.half() for name, each in tensors.items()}, tmp_path / "half")
    with serve(tmp_path / "data", backend="eager", models={"half": str(file)}) as address:
        assert not Client(address).catalogue().failures
    converted = (tmp_path / "data/weights/converted").rglob("*.safetensors")
    assert sum(each.stat().st_size for each in converted) == pytest.approx(
        file.stat().st_size, rel=0.01
    )


@pytest.mark.parametrize(
    ("model", "vae"), slow_but([("klein", "flux2-vae"), ("qwen-image", "qwen-vae")], "klein")
)
def test_a_newer_familys_vae_as_a_file_or_a_folder(serve, tmp_path, model, vae):
    own, request = Oracle(tmp_path), request_for(model)
    transformer_models.save(own.pipeline(model), tmp_path / model)
    usual, other = own.draw(**request), published_models.copy_of(vae)
    other.decoder.conv_out.weight.neg_()
    other.save_pretrained(tmp_path / "folder")
    file = save(comfy_tree.as_downloaded(vae, other.state_dict()), tmp_path / "file")
    own.pipeline(model).vae = other
    expected = own.draw(**request)
    assert psnr(expected, usual) < EQUAL_DB
    models = {model: {"source": str(tmp_path / model), "vae": str(tmp_path / "folder")}}
    models["plain"] = str(tmp_path / model)
    with serve(tmp_path, backend="eager", models=models, vaes={"file": str(file)}) as address:
        for changes in ({}, {"model": "plain", "vae": "file"}):
            assert psnr(Client(address).generate(**request | changes).images[0], expected) > 55


def test_one_step_has_no_last_sigma_to_stretch(kiln, oracle):
    request = request_for("qwen-image", steps=1)
    image = kiln.generate(**request | {"model": "qwen_image_fp8_e4m3fn"}).images[0]

    def unstretched(own, _):
        return type(own).from_config(own.config, shift_terminal=None)

    assert psnr(image, oracle.draw(**request, make_scheduler=unstretched)) > 55
