"""What is made of a folder's files from their headers: flavors, pairs, refusals and `plan`."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import comfy_tree, sparse_files, transformer_models
from tests.support.checkpoints import load
from tests.support.comfy_tree import as_downloaded, narrow, save
from warmkiln import FailedPreconditionError, NotFoundError, WarmkilnError
from warmkiln_service.commands import plan
from warmkiln_service.config.models import ModelSettings
from warmkiln_service.models.mapped import MappedFile
from warmkiln_service.models.sources.hub import Hub
from warmkiln_service.models.sources.weight_store import WeightStore
from warmkiln_service.pipeline.loading.files.file_names import plain
from warmkiln_service.pipeline.loading.loader import Loader

Z_IMAGE = {"text_encoders/qwen_3_4b": "qwen3", "vae/ae": "flux-vae"}


def language(width, inner, layers, heads, groups, words=151_936):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": groups, "head_dim": 128}
    return sizes | {"vocab_size": words}


def qwen3_vl(text, depth, width, inner, deepstack):
    vision = {"depth": depth, "hidden_size": width, "intermediate_size": inner}
    vision |= {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": deepstack}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3VLForConditionalGeneration(config)


def qwen25_vl():
    text = language(3584, 18_944, 28, 28, 4, 152_064)
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


QWEN3_4B = language(2560, 9728, 36, 32, 8)
QWEN_PARTS = {
    "text_encoders/qwen_2.5_vl_7b_fp8_scaled": ("qwen2.5-vl", qwen25_vl),
    "vae/qwen_image_vae": ("qwen-vae", diffusers.AutoencoderKLQwenImage),
}
FLUX_VAE = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
FLUX_VAE |= {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
FLUX_VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4}
FLUX_VAE |= {"up_block_types": ["UpDecoderBlock2D"] * 4}
# ComfyUI's most used, by their families and flavors. diffusers' default sizes are the published.
SET_UPS = {
    ("qwen-image-2.1", "base"): {
        "diffusion_models/qwen_image_2.1_int8_convrot": (
            "qwen-2.1",
            diffusers.QwenImage21Transformer2DModel,
        ),
        "text_encoders/qwen3vl_8b_int8_convrot": (
            "qwen3-vl-8b",
            lambda: qwen3_vl(language(4096, 12_288, 36, 32, 8), 27, 1152, 4304, [8, 16, 24]),
        ),
        "vae/qwen_image_2.1_vae_bf16": ("qwen-2.1-vae", diffusers.AutoencoderKLQwenImage21),
    },
    ("z-image", "turbo"): {
        "diffusion_models/z_image_turbo_bf16": ("z-image", diffusers.ZImageTransformer2DModel),
        "text_encoders/qwen_3_4b": (
            "qwen3",
            lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN3_4B)),
        ),
        "vae/ae": ("flux-vae", lambda: diffusers.AutoencoderKL(**FLUX_VAE)),
    },
    ("krea2", "turbo"): {
        "diffusion_models/krea2_turbo_fp8_scaled": ("krea2", diffusers.Krea2Transformer2DModel),
        "text_encoders/qwen3vl_4b_fp8_scaled": (
            "qwen3-vl-4b",
            lambda: qwen3_vl(QWEN3_4B, 24, 1024, 4096, [5, 11, 17]).model,
        ),
        "vae/qwen_image_vae": QWEN_PARTS["vae/qwen_image_vae"],
    },
    ("qwen-image-edit-plus", "edit-2509"): {
        "diffusion_models/qwen_image_edit_2509_fp8_e4m3fn": (
            "qwen-image",
            diffusers.QwenImageTransformer2DModel,
        ),
        **QWEN_PARTS,
    },
    ("flux2", "dev"): {
        "diffusion_models/flux2_dev_fp8mixed": ("flux2", diffusers.Flux2Transformer2DModel),
        "text_encoders/mistral_3_small_flux2_bf16": (
            "mistral",
            lambda: transformers.MistralForCausalLM(
                transformers.MistralConfig(**language(5120, 32_768, 40, 32, 8, 131_072))
            ),
        ),
        "vae/full_encoder_small_decoder": (
            "flux2-vae",
            lambda: diffusers.AutoencoderKLFlux2(decoder_block_out_channels=(96, 192, 384, 384)),
        ),
    },
    ("qwen-image-edit-plus", "edit-2511"): {
        "diffusion_models/qwen_image_edit_2511_int8_convrot": (
            "qwen-2511",
            diffusers.QwenImageTransformer2DModel,
        ),
        **QWEN_PARTS,
    },
}


@pytest.fixture
def root(tmp_path):
    """It is removed at once: a backup or a copy of sparse files would fill a disk."""
    (made := tmp_path / "models" / "diffusion_models").mkdir(parents=True)
    yield made.parent
    shutil.rmtree(made.parent)


@pytest.fixture
def layout(root):
    def of(file, **stated):
        store, hub = WeightStore(root.parent / "weights", {}), Hub(None, True)
        loader = Loader(store, torch.device("cpu"), hub, model_dir=root)
        return loader.layout(ModelSettings(source=str(file), **stated))

    return of


def planned(root, capsys, *flags):
    plan.main(["--model-dir", str(root), "--data-dir", str(root.parent), "--offline", *flags])
    return capsys.readouterr().out


def test_the_most_used_set_ups_are_recognised_and_paired_at_full_size(root, capsys):
    every_file = {path: made for files in SET_UPS.values() for path, made in files.items()}
    for path, (name, make) in every_file.items():
        with torch.device("meta"):
            tensors = make().state_dict()
        stored = sparse_files.in_format(as_downloaded(name, tensors), path)
        sparse_files.write(stored, root / f"{path}.safetensors")
    assert sum(each.stat().st_size for each in root.rglob("*.safetensors")) > 150e9
    rows = {each["file"]: each for each in json.loads(planned(root, capsys, "--json"))["files"]}
    assert len(rows) == len(every_file)
    assert [each["problem"] for each in rows.values() if each["problem"]] == []
    for (family, flavor), files in SET_UPS.items():
        transformer, encoder, vae = (f"{path}.safetensors" for path in files)
        row = rows[transformer]
        assert (row["family"], row["flavor"]) == (family, flavor)
        assert row["paired"] == {"text_encoder": encoder, "vae": vae}
    assert not list(root.parent.glob("weights/converted/*/*"))


def test_plan_says_why_each_file_is_passed_over(root, capsys):
    files = {"unet/z_image_turbo": "z-image", "unet/mine": "z-image", "clip/clip_g": "clip_g"}
    comfy_tree.write_tree(root, Z_IMAGE | files | {"unet/astray": "t5"})
    (root / "vae/page.safetensors").write_text("<!DOCTYPE html>")
    text = planned(root, capsys)
    assert "Z-Image, of the flavor turbo by its name, distilled; its text_encoder is" in text
    assert "vae/ae.safetensors: the VAE of FLUX.1\n  for z_image_turbo\n" in text
    for reason in ("set the model's `flavor`", "but a T5", "no model takes it", "is a web page"):
        assert reason in text


@pytest.mark.parametrize(
    ("module", "name", "flavor"),
    [
        ("z-image", "Z-Image-Turbo-Q8_0", "turbo"),
        ("z-image", "zImageTurbo_v10 (1)", "turbo"),
        ("z-image", "z-image-Q4_K_M", "base"),
        ("z-image", "z_image_de_turbo_v1_bf16", None),
        ("z-image", "z-image-base-turbo-merge", None),
        ("z-image", "moody_zimage_v3", None),
        ("klein", "flux-2-klein-9b-fp8", "distilled"),
        ("klein", "flux-2-klein-base-9b-nvfp4", "base"),
        ("klein", "klein-undistilled", None),
        ("flux", "flux1-krea-dev_fp8_scaled", "dev"),
        ("flux", "FLUX.1 Kontext dev", "kontext"),
        ("flux", "devoted_v2", None),
        ("qwen-image", "qwen_image_edit_bf16", "edit"),
        ("qwen-image", "qwen_image_edit_2511_no_marker", "edit-2511"),
        ("qwen-image", "FireRed-Image-Edit-1.1", None),
    ],
)
def test_a_name_gives_the_flavor_only_if_it_is_plain(layout, root, module, name, flavor):
    file = save(narrow(module), root / "unet" / name)
    with pytest.raises(FailedPreconditionError) as caught:
        layout(file)
    assert ("`flavor`" in str(caught.value)) == (flavor is None)
    if flavor:
        own = {"z-image": ["qwen3", "flux-vae"], "klein": ["qwen3", "flux2-vae"]}
        own |= {"flux": ["clip_l", "t5", "flux-vae"], "qwen-image": ["qwen2.5-vl", "qwen-vae"]}
        comfy_tree.write_tree(root, {p: n for p, n in comfy_tree.FILES.items() if n in own[module]})
        assert layout(file).recognition.flavor == flavor


def test_a_setting_cannot_overrule_a_marker_or_configs(layout, root, transformer_zoo):
    with pytest.raises(FailedPreconditionError, match="set `flavor` to 'edit-2511' or 'edit'"):
        layout(save(narrow("qwen-2511"), root / "unet/any"), flavor="base")
    transformer_zoo.pipeline("z-image")
    with pytest.raises(FailedPreconditionError, match="its configs say which model it is"):
        layout(transformer_zoo.home / "z-image", flavor="turbo")


@settings(derandomize=True, max_examples=100)
@given(
    st.sampled_from(["qwen_3_4b", "t5xxl", "Qwen2.5-VL-7B-Instruct", "clip_l"]),
    st.lists(st.sampled_from(["fp8", "BF16", "scaled", "e4m3fn", "Q4_K_M", "IQ4_XS", "int8"])),
    st.sampled_from("_-. "),
)
def test_a_precision_does_not_change_what_a_name_says(model, precisions, between):
    assert plain(between.join([model, *precisions[:3]])) == plain(model)
    assert plain(between.join([model, "uncensored", *precisions[:3]])) != plain(model)


def test_the_largest_of_one_encoders_precisions_is_taken_and_another_is_asked_about(layout, root):
    comfy_tree.write_tree(root, Z_IMAGE)
    file = save(narrow("z-image"), root / "unet/z_image")
    half = {name: each.bfloat16() for name, each in narrow("qwen3").items()}
    save(half, root / "clip/Qwen3-4B-bf16")
    (root / "clip/link.safetensors").symlink_to(root / "text_encoders/qwen_3_4b.safetensors")
    assert layout(file).recognition.files["text_encoder"] == "text_encoders/qwen_3_4b.safetensors"
    other = save(half, root / "clip/qwen_3_4b_abliterated")
    with pytest.raises(FailedPreconditionError, match=r"abliterated.*the model's `text_encoder`"):
        layout(file)
    chosen = layout(file, text_encoder=str(other)).recognition.files["text_encoder"]
    assert chosen == "clip/qwen_3_4b_abliterated.safetensors"


@pytest.mark.parametrize(
    ("denoiser", "vae", "name", "metadata", "message"),
    [
        ("z_image", "flux-vae", "diffusion_pytorch_model", None, "nothing says whose is vae/diff"),
        ("z_image", "flux-vae", "sd3_vae", None, "no vae, which is that of FLUX.1, such as ae"),
        ("z_image", "flux-vae", "model", {"modelspec.architecture": "Flux.1-AE"}, None),
        ("qwen_image", "qwen-vae", "wan_2.1_vae", None, "such as qwen_image_vae: put that in vae/"),
        ("qwen_image", "qwen-vae", "vae", None, "nothing says whose"),
    ],
)
def test_equal_shapes_do_not_prove_that_the_only_vae_fits(
    layout, root, denoiser, vae, name, metadata, message
):
    encoder = "qwen3" if denoiser == "z_image" else "qwen2.5-vl"
    save(narrow(encoder), root / "clip/encoder")
    save(narrow(vae), root / "vae" / name, metadata)
    file = save(narrow(denoiser.replace("_", "-")), root / "unet" / denoiser)
    if message:
        with pytest.raises(FailedPreconditionError, match=message):
            layout(file)
    else:
        assert layout(file).recognition.files["vae"] == "vae/model.safetensors"


def test_all_that_is_missing_is_named_with_its_folder(layout, root):
    with pytest.raises(FailedPreconditionError) as caught:
        layout(save(narrow("flux"), root / "unet/flux1-dev"))
    for words in ("clip_l: put that in text_encoders/", "t5xxl_fp16: put", "ae: put that in vae/"):
        assert words in str(caught.value)


def test_a_missing_tokenizer_is_named_before_anything_is_converted(root):
    comfy_tree.write_tree(root, Z_IMAGE)
    source = str(save(narrow("z-image"), root / "unet/z_image"))
    loader = Loader(WeightStore(root / "weights", {}), torch.device("cpu"), Hub(None, True))
    with pytest.raises(NotFoundError, match="Qwen/Qwen3-4B: put that in the folder qwen3 of --tok"):
        loader.model("z", ModelSettings(source=source))
    assert not list(root.glob("weights/converted/*/*"))


def test_a_tokenizer_with_an_empty_list_of_merges_is_refused(root):
    comfy_tree.write_tree(root, Z_IMAGE)
    source = str(save(narrow("z-image"), root / "unet/z_image"))
    (place := root / "tokenizer").mkdir()
    (place / "vocab.json").write_text('{"a": 0}')
    (place / "merges.txt").touch()
    with pytest.raises(WarmkilnError, match=r"merges\.txt is empty"):
        load(source, root, tokenizer=str(place))


def test_qwen3s_tokenizer_is_not_replaced_by_that_of_qwen25(layout, root):
    """Its template has a token that the earlier one would spell out."""
    comfy_tree.write_tree(root, Z_IMAGE)
    file, tokenizer = save(narrow("z-image"), root / "unet/z_image"), transformer_models.tokenizer()
    tokenizer.save_pretrained(place := root / "tokenizer")
    find = layout(file, tokenizer=str(place)).parts["tokenizer"][1]
    assert "chat_template" not in find().options
    tokenizer.add_tokens("<|file_sep|>")
    tokenizer.save_pretrained(place)
    with pytest.raises(FailedPreconditionError, match="lacks <think>, so it is an earlier model's"):
        find()
    tokenizer.add_tokens("<think>")
    tokenizer.save_pretrained(place)
    assert "<think>" in find().options["chat_template"]


@pytest.mark.parametrize(
    ("module", "changes", "message"),
    [
        ("flux", {"img_in.weight": (128, 128)}, r"is FLUX\.1 Canny"),
        ("flux", {"distilled_guidance_layer.in_proj.bias": (4,)}, "is Chroma, .*`config`"),
        (
            "flux",
            {"controlnet_blocks.0.bias": (4,)},
            r"is no diffusion model, but a FLUX\.1 ControlNet",
        ),
        ("z-image", {"vace_blocks.0.modulation": (4,)}, "is Wan VACE"),
        ("z-image", {"layers.0.gate.weight": (4,)}, r"layers\.0\.gate\.weight"),
        ("z-image", {"layers.0.attention.out.weight": None}, r"tensors are missing, such as"),
        ("flux-vae", {}, "is no diffusion model, but a VAE.*put it in vae/"),
    ],
)
def test_what_is_not_served_is_named_from_its_header(
    layout, root, monkeypatch, module, changes, message
):
    comfy_tree.write_tree(root, Z_IMAGE)
    tensors = narrow(module) | {name: size and torch.ones(size) for name, size in changes.items()}
    file = save({n: t for n, t in tensors.items() if t is not None}, root / "unet/z_image")
    monkeypatch.setattr(MappedFile, "_read", lambda *_: pytest.fail("a tensor was read"))
    with pytest.raises(FailedPreconditionError, match=message) as caught:
        layout(file)
    assert "again" not in str(caught.value)
