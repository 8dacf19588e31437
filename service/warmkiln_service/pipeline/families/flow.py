"""SD3 and FLUX: transformers that are trained by flow matching."""

from collections.abc import Mapping
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import CLIPTokenizer, T5Tokenizer

from warmkiln_service.pipeline.components import autoencoders, encoders, transformers
from warmkiln_service.pipeline.families.base import (
    Defaults,
    Family,
    PassContext,
    Traits,
    with_negative,
)
from warmkiln_service.pipeline.prompts import Encoded, PromptEncoder

_SD3_T5_TOKENS, _FLUX_T5_TOKENS, _SCHNELL_T5_TOKENS = 256, 512, 256
_FLUX_LATENT_SIDE, _FLUX_PATCH = 128, 2


def _sd3_traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    config = parts["transformer"].config
    scale = autoencoders.pixels_per_latent(parts["vae"].config)
    side, patch = config.sample_size * scale, config.patch_size * scale
    is_turbo = options.get("distilled")
    return Traits(
        Defaults(side, side, 0.0, 4) if is_turbo else Defaults(side, side, 7.0, 28),
        patch,
        ("text", "image", "inpaint"),
        "distilled" if is_turbo else "batch",
        prompt_tokens=parts["tokenizer"].model_max_length + _SD3_T5_TOKENS,
        longest_side=(config.pos_embed_max_size or 0) * patch,
    )


def _sd3_conditions(context: PassContext) -> Mapping[str, Any]:
    width = context.config("transformer").joint_attention_dim

    def embed(encoded: Encoded) -> dict[str, Tensor]:
        clips = encoded["text_encoder"], encoded["text_encoder_2"]
        short = torch.cat([each["output"] for each in clips], -1)
        t5 = encoded.get("text_encoder_3") or {"output": short.new_zeros(1, _SD3_T5_TOKENS, width)}
        tokens = torch.cat([F.pad(short, (0, width - short.shape[-1])), t5["output"]], 1)
        pooled = torch.cat([each["pooled"] for each in clips], -1)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}

    return with_negative(context, embed)


def _flux_traits(parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    scale = autoencoders.pixels_per_latent(parts["vae"].config)
    side, is_dev = _FLUX_LATENT_SIDE * scale, parts["transformer"].config.guidance_embeds
    tokens = _FLUX_T5_TOKENS if is_dev else _SCHNELL_T5_TOKENS
    return Traits(
        Defaults(side, side, 3.5, 28) if is_dev else Defaults(side, side, 0.0, 4),
        _FLUX_PATCH * scale,
        ("text", "image", "inpaint"),
        "embedded" if is_dev else "unused",
        prompt_tokens=tokens,
        t5_tokens=tokens,
    )


def _flux_embed(encoded: Encoded) -> dict[str, Tensor]:
    return {
        "prompt_embeds": encoded["text_encoder_2"]["output"],
        "pooled_prompt_embeds": encoded["text_encoder"]["pooled"],
    }


def _misfit(channels_a_latent: int, parts: Mapping[str, Any]) -> str:
    taken, latents = parts["transformer"].config.in_channels, parts["vae"].config.latent_channels
    if taken != channels_a_latent * latents:
        return f"its transformer takes {taken} channels, and its VAE has {latents}"
    return ""


SD3 = Family(
    name="stable-diffusion-3",
    classes=("StableDiffusion3Pipeline",),
    pipelines={
        "text": diffusers.StableDiffusion3Pipeline,
        "image": diffusers.StableDiffusion3Img2ImgPipeline,
        "inpaint": diffusers.StableDiffusion3InpaintPipeline,
    },
    readers=(
        PromptEncoder("tokenizer", encoders.SD3_TEXT, layer=1),
        PromptEncoder("tokenizer_2", encoders.SDXL_TEXT_2, layer=1),
        PromptEncoder("tokenizer_3", encoders.SD3_T5, _SD3_T5_TOKENS),
    ),
    denoiser=transformers.SD3_DENOISER,
    decoder=autoencoders.VAE_DECODER,
    more=(autoencoders.VAE_ENCODER,),
    other_parts={
        "tokenizer": CLIPTokenizer,
        "tokenizer_2": CLIPTokenizer,
        "tokenizer_3": T5Tokenizer,
    },
    optional=(("text_encoder_3", "tokenizer_3"),),
    traits=_sd3_traits,
    misfit=lambda parts: _misfit(1, parts),
    conditions=_sd3_conditions,
    needs_range=True,
)
FLUX = Family(
    name="flux",
    classes=("FluxPipeline",),
    pipelines={
        "text": diffusers.FluxPipeline,
        "image": diffusers.FluxImg2ImgPipeline,
        "inpaint": diffusers.FluxInpaintPipeline,
    },
    readers=(
        PromptEncoder("tokenizer", encoders.FLUX_TEXT),
        PromptEncoder("tokenizer_2", encoders.FLUX_T5, _FLUX_T5_TOKENS),
    ),
    denoiser=transformers.FLUX_DENOISER,
    decoder=autoencoders.VAE_DECODER,
    more=(autoencoders.VAE_ENCODER,),
    other_parts={"tokenizer": CLIPTokenizer, "tokenizer_2": T5Tokenizer},
    traits=_flux_traits,
    misfit=lambda parts: _misfit(_FLUX_PATCH**2, parts),
    conditions=lambda context: with_negative(context, _flux_embed),
    needs_range=True,
)
