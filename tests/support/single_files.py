"""The tiny checkpoints as one file, with the layer names of Stable Diffusion's original code."""

import functools
import re
import shutil

import torch
from safetensors.torch import load_file

from tests.support.checkpoints import WEIGHTS

_IN_UNET_RESNETS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_UNET = {
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_in": "input_blocks.0.0",
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
}
_VAE = {
    r"up_blocks\.(\d)": lambda found: f"up.{3 - int(found[1])}",
    "down_blocks": "down",
    r"mid_block\.resnets\.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
    r"mid_block\.attentions\.0": "mid.attn_1",
    "resnets": "block",
    r"samplers\.0": "sample",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "group_norm": "norm",
    r"to_out\.0": "proj_out",
    "to_([qkv])": r"\1",
}
_OPEN_CLIP = {
    r"embeddings\.position_embedding\.weight": "positional_embedding",
    r"^embeddings\.": "",
    "final_layer_norm": "ln_final",
    r"encoder\.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def _in_level(level, has_attention):
    """For one layer in each level."""
    down, up, first = f"down_blocks.{level}", f"up_blocks.{level}", 2 * level
    return {
        f"{down}.resnets.0": f"input_blocks.{first + 1}.0",
        f"{down}.attentions.0": f"input_blocks.{first + 1}.1",
        f"{down}.downsamplers.0.conv": f"input_blocks.{first + 2}.0.op",
        **{f"{up}.resnets.{at}": f"output_blocks.{first + at}.0" for at in (0, 1)},
        **{f"{up}.attentions.{at}": f"output_blocks.{first + at}.1" for at in (0, 1)},
        f"{up}.upsamplers.0": f"output_blocks.{first + 1}.{1 + has_attention}",
    }


def original_unet_name(name, names=()):
    """`names` are the UNet's, which are needed if a level that enlarges has attention."""
    if "resnets" in name:
        name = ".".join(_IN_UNET_RESNETS.get(piece, piece) for piece in name.split("."))
    starts = dict(_UNET)
    for level in range(3):
        starts |= _in_level(level, f"up_blocks.{level}.attentions.0.norm.bias" in names)
    start = next(each for each in starts if name.startswith(f"{each}."))
    return starts[start] + name.removeprefix(start)


def renamed(tensors, changes):
    return {
        functools.reduce(lambda text, change: re.sub(*change, text), changes.items(), name): tensor
        for name, tensor in tensors.items()
    }


def prefixed(parts):
    return {f"{part}.{k}": v.contiguous() for part, held in parts.items() for k, v in held.items()}


def original_vae(folder):
    return vae_with_original_names(load_file(folder / WEIGHTS))


def vae_with_original_names(tensors):
    return {k: v[..., None, None] if v.ndim == 2 else v for k, v in renamed(tensors, _VAE).items()}


def _text(tensors):
    return renamed(tensors, {r"^text_model\.": ""})


def _open_clip(tensors):
    tensors = renamed(_text(tensors), _OPEN_CLIP)
    for name in [name for name in tensors if ".q_proj." in name]:
        three = [tensors.pop(name.replace(".q_", f".{letter}_")) for letter in "qkv"]
        tensors[name.replace("q_proj.", "in_proj_")] = torch.cat(three)
    width = len(tensors["ln_final.bias"])
    tensors["text_projection"] = tensors.pop("text_projection.weight", torch.eye(width)).T
    return tensors


def original_checkpoint(folder, version):
    files = {each.parent.name: each for each in folder.glob("*/*model.safetensors")}
    return with_original_names({part: load_file(file) for part, file in files.items()}, version)


def with_original_names(own, version):
    """`version` is 1, 2 or "xl": each keeps its text encoders in its own way."""
    first, unet = own["text_encoder"], own["unet"]
    parts = {
        "model.diffusion_model": {original_unet_name(k, unet): v for k, v in unet.items()},
        "first_stage_model": vae_with_original_names(own["vae"]),
    }
    if version == 1:
        parts["cond_stage_model.transformer.text_model"] = _text(first)
    elif version == 2:
        parts["cond_stage_model.model"] = _open_clip(first)
    else:
        parts["conditioner.embedders.0.transformer.text_model"] = _text(first)
        parts["conditioner.embedders.1.model"] = _open_clip(own["text_encoder_2"])
    return prefixed(parts)


def configs_alone(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))
