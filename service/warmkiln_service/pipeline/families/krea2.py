"""Krea 2, and its Turbo."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import diffusers

from warmkiln_service.models.lora.aliases import Renamed
from warmkiln_service.pipeline.chat_prompts import ChatPrompt, tokens_in
from warmkiln_service.pipeline.components import autoencoders
from warmkiln_service.pipeline.components.transformers import block_denoiser
from warmkiln_service.pipeline.families.base import Defaults, Family, Traits, as_texts

_SIDE, _TOKENS = 1024, 512


def _traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    is_turbo = options.get("distilled", options.get("is_distilled"))
    return Traits(
        Defaults(_SIDE, _SIDE, 0.0, 8) if is_turbo else Defaults(_SIDE, _SIDE, 4.5, 28),
        options.get("patch_size", 2) * autoencoders.pixels_per_latent(parts["vae"].config),
        ("text",),
        "distilled" if is_turbo else "negative",
        guided_above=0,
    )


def _room(pipeline: Any) -> int:
    """It drops the template's start, and adds its end after it cuts."""
    start = tokens_in(pipeline.tokenizer, pipeline.prompt_template_encode_prefix)
    dropped: int = pipeline.prompt_template_encode_start_idx
    return _TOKENS + dropped - start - int(pipeline.prompt_template_encode_num_suffix_tokens)


_IN_BLOCKS = {
    **{f"attn.w{each}": f"attn.to_{each}" for each in "qkv"},
    **{f"mlp.{each}": f"ff.{each}" for each in ("gate", "up", "down")},
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    "attn.qknorm.qnorm": "attn.norm_q",
    "attn.qknorm.knorm": "attn.norm_k",
    "prenorm": "norm1",
    "postnorm": "norm2",
}
_OUTSIDE_BLOCKS = {
    "first": "img_in",
    "last.linear": "final_layer.linear",
    "last.norm": "final_layer.norm",
    "tmlp.0": "time_embed.linear_1",
    "tmlp.2": "time_embed.linear_2",
    "tproj.1": "time_mod_proj",
    "txtmlp.0": "txt_in.norm",
    "txtmlp.0.scale": "txt_in.norm",
    "txtmlp.1": "txt_in.linear_1",
    "txtmlp.3": "txt_in.linear_2",
    "txtfusion.projector": "text_fusion.projector",
}

KREA2 = Family(
    name="krea2",
    classes=("Krea2Pipeline",),
    pipelines={"text": diffusers.Krea2Pipeline},
    denoiser=block_denoiser(diffusers.Krea2Transformer2DModel),
    decoder=replace(autoencoders.VAE_DECODER, kind=diffusers.AutoencoderKLQwenImage),
    chat=ChatPrompt(_room, _TOKENS),
    traits=_traits,
    conditions=as_texts,
    checkpoint_options=("text_encoder_select_layers", "is_distilled", "patch_size"),
    lora_names=(
        Renamed("", "", _OUTSIDE_BLOCKS),
        Renamed("blocks.*", "transformer_blocks.*", _IN_BLOCKS),
        Renamed("txtfusion.layerwise_blocks.*", "text_fusion.layerwise_blocks.*", _IN_BLOCKS),
        Renamed("txtfusion.refiner_blocks.*", "text_fusion.refiner_blocks.*", _IN_BLOCKS),
    ),
    needs_range=True,
)
