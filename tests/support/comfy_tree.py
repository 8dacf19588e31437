"""A module's tensors as ComfyUI's downloads name them, and a `models` folder of narrow ones."""

import re

import torch
from safetensors.torch import save_file

from tests.support import families, published_models
from tests.support.makers_names import as_its_makers_save_it
from tests.support.published_models import module
from tests.support.single_files import (
    prefixed,
    renamed,
    vae_with_original_names,
    with_original_names,
)

_WAN_VAE = {
    r"^quant_conv": "conv1",
    r"^post_quant_conv": "conv2",
    r"(resnets\.\d+)\.norm1": r"\1.residual.0",
    r"(resnets\.\d+)\.conv1": r"\1.residual.2",
    r"(resnets\.\d+)\.norm2": r"\1.residual.3",
    r"(resnets\.\d+)\.conv2": r"\1.residual.6",
    "conv_shortcut": "shortcut",
    "conv_in": "conv1",
    "norm_out": "head.0",
    "conv_out": "head.2",
    r"mid_block\.resnets\.(\d)": lambda found: f"middle.{2 * int(found[1])}",
    r"mid_block\.attentions\.0": "middle.1",
}
# Wan 2.1 numbers the layers of all levels in one row, and Wan 2.2 those of each level.
_FLAT = {
    r"down_blocks\.(\d+)\.resnets\.0": r"downsamples.\1",
    "down_blocks": "downsamples",
    r"up_blocks\.(\d)\.resnets\.(\d)": lambda at: f"upsamples.{4 * int(at[1]) + int(at[2])}",
    r"up_blocks\.(\d)\.upsamplers\.0": lambda at: f"upsamples.{4 * int(at[1]) + 3}",
}
_NESTED = {
    r"(down|up)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
    r"down_blocks\.(\d)\.downsampler": r"downsamples.\1.downsamples.2",
    r"up_blocks\.(\d)\.upsampler": r"upsamples.\1.upsamples.3",
}
_MAKERS = {
    "schnell": "flux",
    "fill": "flux",
    "flux3-distilled": "flux3",
    "flux2": "klein",
    "z-image": "z-image-turbo",
    "qwen-2511": "qwen-image",
    "krea2": "krea2-turbo",
}
_LANGUAGE = {r"^(model\.)?language_model\.": "model.", r"^visual\.": "model.visual."}


def as_downloaded(name, tensors):
    """`name` is that of one of the published modules, and `tensors` have its library's names."""
    if name == "qwen-vae":
        tensors = renamed(tensors, {r"(down_blocks\.\d+)\.(norm|conv)": r"\1.resnets.0.\2"})
        return renamed(tensors, _WAN_VAE | _FLAT)
    if name == "qwen-2.1-vae":
        return renamed(tensors, _WAN_VAE | _NESTED)
    if name == "flux2-vae":
        nested = {r"^quant": "encoder.quant", r"^post_quant": "decoder.post_quant"}
        return renamed(vae_with_original_names(tensors), nested)
    if name.endswith("vae"):
        return vae_with_original_names(tensors)
    if name.startswith("clip"):
        return renamed(tensors, {r"^(?!text_)": "text_model."})
    if name == "t5":
        return tensors
    if name == "qwen3":
        return {key: each for key, each in tensors.items() if key != "lm_head.weight"}
    if name == "qwen2.5-vl":
        return renamed(tensors, _LANGUAGE | {r"^model\.visual\.": "visual."})
    if name.startswith("qwen3-vl"):
        return renamed(tensors, _LANGUAGE)
    if name == "mistral":  # the layers that FLUX.2 reads, and its tokenizer
        read = re.compile(r"model\.(embed_tokens|layers\.[12]?\d)\.")
        kept = {key: each for key, each in renamed(tensors, _LANGUAGE).items() if read.match(key)}
        return kept | {"tekken_model": published_models.tekken()}
    marker = {"__index_timestep_zero__": torch.zeros(0)} if name == "qwen-2511" else {}
    return as_its_makers_save_it(_MAKERS.get(name, name), tensors) | marker


def narrow(name):
    return as_downloaded(name, module(name).state_dict())


def save(tensors, path, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    copies = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(copies, file := path.with_name(f"{path.name}.safetensors"), metadata)
    return file


def all_in_one(denoiser, vae, **encoders):
    """As ComfyUI saves a checkpoint. `encoders` go by its names for them."""
    parts = {f"text_encoders.{theirs}.transformer": ours for theirs, ours in encoders.items()}
    parts |= {"model.diffusion_model": denoiser, "vae": vae}
    tensors = prefixed({prefix: narrow(name) for prefix, name in parts.items()})
    return tensors | {f"text_encoders.{each}.logit_scale": torch.ones(()) for each in encoders}


def checkpoint(version, **parts):
    own = {part: module(name).state_dict() for part, name in parts.items()}
    return with_original_names(own, version)


FILES = {
    "diffusion_models/flux1-dev": "flux",
    "diffusion_models/flux1-schnell": "schnell",
    "diffusion_models/flux1-dev-kontext_fp8_scaled": "flux",
    "diffusion_models/flux1-fill-dev": "fill",
    "diffusion_models/flux-3-klein": "flux3-distilled",
    "diffusion_models/flux2_dev_fp8mixed": "flux2",
    "diffusion_models/flux-2-klein-4b": "klein",
    "diffusion_models/flux-2-klein-base-4b": "klein",
    "diffusion_models/z_image_bf16": "z-image",
    "diffusion_models/z_image_turbo_bf16": "z-image",
    "diffusion_models/qwen_image_fp8_e4m3fn": "qwen-image",
    "diffusion_models/qwen_image_edit_2509_fp8_e4m3fn": "qwen-image",
    "diffusion_models/my edits": "qwen-2511",
    "diffusion_models/qwen_image_2.1_bf16": "qwen-2.1",
    "unet/krea2_raw_bf16": "krea2",
    "unet/krea2_turbo_fp8_scaled": "krea2",
    "unet/sd3.5_medium": "sd3",
    "text_encoders/clip_l": "clip_l",
    "text_encoders/clip_g": "clip_g",
    "clip/t5xxl_fp16": "t5",
    "text_encoders/qwen_3_4b": "qwen3",
    "text_encoders/qwen_2.5_vl_7b_fp8_scaled": "qwen2.5-vl",
    "text_encoders/qwen3vl_4b_bf16": "qwen3-vl-4b",
    "text_encoders/qwen3vl_8b_bf16": "qwen3-vl-8b",
    "text_encoders/mistral_3_small_flux2_bf16": "mistral",
    "vae/ae": "flux-vae",
    "vae/sd3_vae": "sd3-vae",
    "vae/full_encoder_small_decoder": "flux2-vae",
    "vae/qwen_image_vae": "qwen-vae",
    "vae/qwen_image_2.1_vae_bf16": "qwen-2.1-vae",
}


def write_tree(root, files=FILES):
    for path, name in files.items():
        save(narrow(name), root / path)
    return root


def write_tokenizers(folder):
    """Qwen's have another model's template, as one vocabulary is published with several."""
    published_models.clip_tokenizer().save_pretrained(folder / "clip")
    families.t5()["tokenizer"].save_pretrained(folder / "t5")
    for name, sees in {"qwen3": False, "qwen2.5-vl": True, "Qwen3-VL-4B-Instruct": True}.items():
        published_models.qwen_tokenizer(sees).save_pretrained(folder / name)
        (folder / name / "chat_template.jinja").write_text("another model's")
    return folder
