"""Stable Diffusion's UNets, and their ControlNets, which are the first half of one."""

from dataclasses import replace
from functools import partial
from typing import Any

import diffusers

from warmkiln_service.models.formats.sections import Section
from warmkiln_service.pipeline.architectures.base import (
    Architecture,
    Config,
    ControlNetArchitecture,
    by_diffusers,
    marked_by,
)

_SIZE_EMBEDDER = {
    r"^label_emb\.0\.0\.": "add_embedding.linear_1.",
    r"^label_emb\.0\.2\.": "add_embedding.linear_2.",
}
_HEAD_WIDTH, _SD1_HEADS, _SDXL_TEXT_WIDTH = 64, 8, 2048
_MIDDLE = "mid_block.attentions.0"


def _renamed(kind: Any, prefix: str, section: Section) -> Section:
    """diffusers' converters look for the prefix that a whole checkpoint has."""
    if not section.has(r"input_blocks\."):
        return section
    blocks = range(section.count("input_blocks"))
    first_shrinking = min(at for at in blocks if section.has(rf"input_blocks\.{at}\.0\.op\."))
    prefixed = replace(section, tensors={prefix + n: each for n, each in section.tensors.items()})
    converted = by_diffusers(kind, prefixed, {"layers_per_block": first_shrinking - 1})
    return converted.respelled({f"^{prefix}": "", **_SIZE_EMBEDDER})


def _first_half(net: Section) -> dict[str, Any]:
    levels = range(net.count("down_blocks"))
    is_xl = net.has(r"add_embedding\.")
    widths = [net.rows(f"down_blocks.{at}.resnets.0.conv1") for at in levels]
    depths = [net.count(f"down_blocks.{at}.attentions.0.transformer_blocks") for at in levels]
    kinds = ["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in depths]
    depths[-1] = net.count(f"{_MIDDLE}.transformer_blocks")  # it has the last level's
    config: dict[str, Any] = {
        "in_channels": net.columns("conv_in"),
        "block_out_channels": widths,
        "down_block_types": kinds,
        "layers_per_block": net.count("down_blocks.0.resnets"),
        "transformer_layers_per_block": [depth or 1 for depth in depths] if is_xl else 1,
        "attention_head_dim": _SD1_HEADS,  # diffusers' name for the number of heads
    }
    if depths[-1]:
        config["cross_attention_dim"] = net.columns(f"{_MIDDLE}.transformer_blocks.0.attn2.to_k")
    else:  # SDXL's small ControlNets
        config |= {"cross_attention_dim": _SDXL_TEXT_WIDTH, "mid_block_type": "UNetMidBlock2D"}
    if is_xl or len(net.shape(f"{_MIDDLE}.proj_in.weight")) == 2:
        config["use_linear_projection"] = True
        config["attention_head_dim"] = [width // _HEAD_WIDTH for width in widths]
    if is_xl:
        config["addition_embed_type"] = "text_time"
        config["addition_time_embed_dim"] = 256
        config["projection_class_embeddings_input_dim"] = net.columns("add_embedding.linear_1")
    return config


def _unet_config(unet: Section) -> Config:
    config = _first_half(unet)
    rising = [each.replace("Down", "Up") for each in reversed(config["down_block_types"])]
    # As SDXL's published config has it, so that a file and a folder share their plans.
    unset = {"upcast_attention": None} if unet.has(r"add_embedding\.") else {}
    return config | {"up_block_types": rising} | unset


def _controlnet_config(net: Section) -> Config:
    channels = net.columns("controlnet_cond_embedding.conv_in")
    return _first_half(net) | {"conditioning_channels": channels}


def _union_config(net: Section) -> Config:
    modes, width = net.shape("task_embedding")
    return {
        **_controlnet_config(net),
        "conditioning_embedding_out_channels": [16, 32, 96, 256],
        "num_control_type": modes,
        "num_trans_channel": width,
        "num_proj_channel": width,
        "num_trans_layer": net.count("transformer_layes"),
    }


UNET = Architecture(
    "Stable Diffusion UNet",
    diffusers.UNet2DConditionModel,
    marked_by(r"(time_embed\.0|time_embedding\.linear_1)\.weight", r"(output|up)_blocks\.0\."),
    _unet_config,
    partial(_renamed, diffusers.UNet2DConditionModel, "model.diffusion_model."),
)
UNION_CONTROLNET = ControlNetArchitecture(
    "SDXL Union ControlNet",
    diffusers.ControlNetUnionModel,
    marked_by("task_embedding$", r"controlnet_cond_embedding\."),
    _union_config,
)
CONTROLNET = ControlNetArchitecture(
    "Stable Diffusion ControlNet",
    diffusers.ControlNetModel,
    marked_by(r"(input_hint_block|controlnet_cond_embedding)\.", r"(input|down)_blocks\.0\."),
    _controlnet_config,
    partial(_renamed, diffusers.ControlNetModel, "control_model."),
)
