"""Stable Diffusion 1.x, 2.x and XL, with their inpainting, refiner, turbo and LCM models."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import torch
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from torch import Tensor
from transformers import CLIPImageProcessorPil, CLIPTokenizer

from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.components import adapters, autoencoders, encoders, unets
from warmkiln_service.pipeline.families.base import Defaults, Family, Task, Traits, with_negative
from warmkiln_service.pipeline.prompts import Encoded, PromptEncoder

_PIPELINE_SIZE_MULTIPLE = 8  # diffusers insists on it, whatever the VAE
_FEW_STEPS, _LCM_GUIDANCE = 4, 8.5


def as_distilled(traits: Traits) -> Traits:
    defaults = replace(traits.defaults, steps=_FEW_STEPS, guidance_scale=0.0)
    return replace(traits, defaults=defaults, guidance="distilled")


def _traits(guidance: float, parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    unet, vae = parts["unet"].config, parts["vae"].config
    scale, sides = autoencoders.pixels_per_latent(vae), unet.sample_size or 64
    height, width = (sides, sides) if isinstance(sides, int) else sides
    tasks: tuple[Task, ...] = ("text", "image", "inpaint")
    if unet.in_channels != vae.latent_channels:
        tasks = ("inpaint",)
    elif options.get("requires_aesthetics_score"):
        tasks = ("image", "inpaint")
    defaults = Defaults(width * scale, height * scale, guidance)
    traits = Traits(defaults, math.lcm(_PIPELINE_SIZE_MULTIPLE, scale), tasks)
    if unet.time_cond_proj_dim is not None:
        defaults = replace(defaults, steps=_FEW_STEPS, guidance_scale=_LCM_GUIDANCE)
        return replace(traits, defaults=defaults, guidance="embedded")
    return as_distilled(traits) if options.get("distilled", _looks_distilled(parts)) else traits


def _looks_distilled(parts: Mapping[str, Any]) -> bool:
    """Only the scheduler tells: turbo models must start from the last timestep."""
    kind, config = type(parts["scheduler"]).__name__, parts["scheduler"].config
    spacing = config.get("timestep_spacing"), config.get("prediction_type")
    is_turbo = kind.startswith("Euler") and spacing == ("trailing", "epsilon")
    return is_turbo or kind in ("LCMScheduler", "TCDScheduler")


def _misfit(parts: Mapping[str, Any]) -> str:
    unet, latents = parts["unet"].config, parts["vae"].config.latent_channels
    if unet.in_channels not in (latents, 2 * latents + 1):
        return f"its UNet takes {unet.in_channels} channels, and its VAE has {latents}"
    width = unet.encoder_hid_dim or unet.cross_attention_dim
    texts = (parts[name].config for name in ("text_encoder", "text_encoder_2") if name in parts)
    if isinstance(width, int) and width != sum(text.hidden_size for text in texts):
        return f"its text_encoder is not {width} wide, as the UNet needs"
    return ""


def _embed(encoded: Encoded) -> dict[str, Tensor]:
    return {"prompt_embeds": torch.cat([each["output"] for each in encoded.values()], -1)}


def _embed_xl(encoded: Encoded) -> dict[str, Tensor]:
    return _embed(encoded) | {"pooled_prompt_embeds": encoded["text_encoder_2"]["pooled"]}


SAFETY_PARTS = ("safety_checker", "feature_extractor")
STABLE_DIFFUSION = Family(
    name="stable-diffusion",
    classes=(
        "StableDiffusionPipeline",
        "StableDiffusionImg2ImgPipeline",
        "StableDiffusionInpaintPipeline",
        "LatentConsistencyModelPipeline",
    ),
    pipelines={
        "text": diffusers.StableDiffusionPipeline,
        "image": diffusers.StableDiffusionImg2ImgPipeline,
        "inpaint": diffusers.StableDiffusionInpaintPipeline,
    },
    controlled={
        "text": diffusers.StableDiffusionControlNetPipeline,
        "image": diffusers.StableDiffusionControlNetImg2ImgPipeline,
        "inpaint": diffusers.StableDiffusionControlNetInpaintPipeline,
    },
    readers=(PromptEncoder("tokenizer", encoders.CLIP_TEXT, layer=0, takes_vectors=True),),
    denoiser=unets.UNET_DENOISER,
    decoder=autoencoders.VAE_DECODER,
    more=(
        *unets.UNET_STEPS.values(),
        unets.CONTROLNET,
        *adapters.COMPONENTS,
        autoencoders.VAE_ENCODER,
    ),
    other_parts={
        "tokenizer": CLIPTokenizer,
        "safety_checker": StableDiffusionSafetyChecker,
        "feature_extractor": CLIPImageProcessorPil,
    },
    optional=(SAFETY_PARTS,),
    traits=partial(_traits, 7.5),
    misfit=_misfit,
    conditions=lambda context: with_negative(context, _embed),
    schedulers=schedulers.NAMES,
    takes_image_prompts=True,
    rescales_guidance=True,
    fixed_options={"requires_safety_checker": False},
)
STABLE_DIFFUSION_XL = replace(
    STABLE_DIFFUSION,
    name="stable-diffusion-xl",
    classes=(
        "StableDiffusionXLPipeline",
        "StableDiffusionXLImg2ImgPipeline",
        "StableDiffusionXLInpaintPipeline",
    ),
    pipelines={
        "text": diffusers.StableDiffusionXLPipeline,
        "image": diffusers.StableDiffusionXLImg2ImgPipeline,
        "inpaint": diffusers.StableDiffusionXLInpaintPipeline,
    },
    controlled={
        "text": diffusers.StableDiffusionXLControlNetPipeline,
        "image": diffusers.StableDiffusionXLControlNetImg2ImgPipeline,
        "inpaint": diffusers.StableDiffusionXLControlNetInpaintPipeline,
    },
    readers=(
        PromptEncoder("tokenizer", encoders.SDXL_TEXT, layer=1, takes_vectors=True),
        PromptEncoder("tokenizer_2", encoders.SDXL_TEXT_2, layer=1, takes_vectors=True),
    ),
    other_parts={"tokenizer": CLIPTokenizer, "tokenizer_2": CLIPTokenizer},
    optional=(("text_encoder", "tokenizer"),),  # the refiner has only the second
    traits=partial(_traits, 5.0),
    conditions=lambda context: with_negative(context, _embed_xl),
    fixed_options={"add_watermarker": False},
    checkpoint_options=("force_zeros_for_empty_prompt", "requires_aesthetics_score"),
)
