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
from warmkiln_service.pipeline.architectures import clips, tokenizers, vaes
from warmkiln_service.pipeline.architectures.base import Config
from warmkiln_service.pipeline.architectures.unets import UNET
from warmkiln_service.pipeline.components import adapters, autoencoders, encoders, unets
from warmkiln_service.pipeline.families.base import Defaults, Family, Task, Traits, with_negative
from warmkiln_service.pipeline.families.published import Flavor, NeededEncoder, PublishedModel
from warmkiln_service.pipeline.prompts.reader import Encoded, PromptEncoder

_PIPELINE_SIZE_MULTIPLE = 8  # diffusers insists on it, whatever the VAE
_FEW_STEPS, _LCM_GUIDANCE = 4, 8.5


def as_distilled(traits: Traits) -> Traits:
    defaults = replace(traits.defaults, steps=_FEW_STEPS, guidance_scale=0.0)
    return replace(traits, defaults=defaults, guidance="distilled")


def _traits(guidance: float, parts: Mapping[str, Any], options: Mapping[str, Any]) -> Traits:
    unet = parts["unet"].config
    vae = parts["vae"].config
    scale = autoencoders.pixels_per_latent(vae)
    sides = unet.sample_size or 64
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
    if "original_inference_steps" not in parts["scheduler"].config:  # LCM spaces its own steps
        traits = replace(traits, lightning={"timestep_spacing": "trailing"})
    return as_distilled(traits) if options.get("distilled", _looks_distilled(parts)) else traits


def _looks_distilled(parts: Mapping[str, Any]) -> bool:
    """Only the scheduler tells: turbo models must start from the last timestep."""
    kind = type(parts["scheduler"]).__name__
    config = parts["scheduler"].config
    spacing = config.get("timestep_spacing"), config.get("prediction_type")
    is_turbo = kind.startswith("Euler") and spacing == ("trailing", "epsilon")
    return is_turbo or kind in ("LCMScheduler", "TCDScheduler")


def _misfit(parts: Mapping[str, Any]) -> str:
    unet = parts["unet"].config
    latents = parts["vae"].config.latent_channels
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
    more=(*STABLE_DIFFUSION.more, unets.UNION_CONTROLNET),
    other_parts={"tokenizer": CLIPTokenizer, "tokenizer_2": CLIPTokenizer},
    optional=(("text_encoder", "tokenizer"),),  # the refiner has only the second
    traits=partial(_traits, 5.0),
    conditions=lambda context: with_negative(context, _embed_xl),
    fixed_options={"add_watermarker": False},
    checkpoint_options=("force_zeros_for_empty_prompt", "requires_aesthetics_score"),
)


def _scheduler(name: str, **settings: Any) -> Config:
    betas = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    return {"_class_name": name, "steps_offset": 1, **betas, **settings}


def _generation(config: Config) -> str:
    if config.get("addition_embed_type"):
        return "xl" if len(config["block_out_channels"]) == 3 else "refiner"
    return "2" if config.get("use_linear_projection") else "1"


def _text_width(config: Config) -> int:
    return int(config["cross_attention_dim"])


_UNCLIPPED = {"clip_sample": False, "set_alpha_to_one": False}
_PNDM = _scheduler("PNDMScheduler", skip_prk_steps=True, **_UNCLIPPED)
_EULER = _scheduler("EulerDiscreteScheduler", timestep_spacing="leading")
_TURBO = _scheduler("EulerAncestralDiscreteScheduler", timestep_spacing="trailing")
_AT_512, _AT_1024 = {"sample_size": 64}, {"sample_size": 128}
_XL_OPTIONS = {"force_zeros_for_empty_prompt": True}
_OPEN_CLIP_G = NeededEncoder((clips.CLIP_G,), tokenizers.OPEN_CLIP, "clip_g")
_PLAYGROUND_LATENTS = {
    "scaling_factor": 0.5,
    "latents_mean": [-1.6574, 1.886, -1.383, 2.5155],
    "latents_std": [8.4927, 5.9022, 6.5498, 5.2299],
}

SD1 = PublishedModel(
    "Stable Diffusion 1.x",
    UNET,
    (Flavor("base", STABLE_DIFFUSION, _PNDM, denoiser=_AT_512),),
    {"text_encoder": NeededEncoder((clips.CLIP_L,), tokenizers.SD1_CLIP, "clip_l", _text_width)},
    vaes.SD_LATENTS,
    applies=lambda config: _generation(config) == "1" and config["in_channels"] == 4,
)
SD1_INPAINTING = replace(
    SD1,
    flavors=(
        Flavor(
            "inpainting",
            STABLE_DIFFUSION,
            _scheduler("DDIMScheduler", **_UNCLIPPED),
            denoiser=_AT_512,
        ),
    ),
    applies=lambda config: _generation(config) == "1" and config["in_channels"] != 4,
)
SD2 = PublishedModel(
    "Stable Diffusion 2.x",
    UNET,
    (
        Flavor(
            "768",
            STABLE_DIFFUSION,
            _scheduler("DDIMScheduler", prediction_type="v_prediction", **_UNCLIPPED),
            "768",
            denoiser={"sample_size": 96, "upcast_attention": True},
        ),
        Flavor("base", STABLE_DIFFUSION, _PNDM, "512|base", denoiser=_AT_512),
        Flavor(
            "turbo",
            STABLE_DIFFUSION,
            _scheduler("EulerDiscreteScheduler", timestep_spacing="trailing"),
            "turbo",
            distilled=True,
            denoiser=_AT_512,
        ),
    ),
    {"text_encoder": NeededEncoder((clips.CLIP_H,), tokenizers.OPEN_CLIP, "clip_h", _text_width)},
    vaes.SD_LATENTS,
    applies=lambda config: _generation(config) == "2",
)
SDXL = PublishedModel(
    "SDXL",
    UNET,
    (
        Flavor("base", STABLE_DIFFUSION_XL, _EULER, options=_XL_OPTIONS, denoiser=_AT_1024),
        Flavor(
            "turbo",
            STABLE_DIFFUSION_XL,
            _TURBO,
            "^sd ?xl turbo( 1 0)?$",
            distilled=True,
            options=_XL_OPTIONS,
            denoiser=_AT_512,
        ),
        Flavor(
            "playground",
            STABLE_DIFFUSION_XL,
            {"_class_name": "EDMDPMSolverMultistepScheduler"},
            marker="edm_mean",
            options=_XL_OPTIONS,
            denoiser=_AT_1024,
            vae=_PLAYGROUND_LATENTS,
        ),
    ),
    {
        "text_encoder": NeededEncoder((clips.CLIP_L,), tokenizers.CLIP, "clip_l"),
        "text_encoder_2": _OPEN_CLIP_G,
    },
    vaes.SDXL_LATENTS,
    applies=lambda config: _generation(config) == "xl",
    usual_flavor="base",
    distilled_words="turbo|lightning",
)
SDXL_REFINER = PublishedModel(
    "SDXL's refiner",
    UNET,
    (
        Flavor(
            "refiner",
            STABLE_DIFFUSION_XL,
            _EULER,
            options={"force_zeros_for_empty_prompt": False, "requires_aesthetics_score": True},
            denoiser=_AT_1024,
        ),
    ),
    {"text_encoder_2": replace(_OPEN_CLIP_G, width=_text_width)},
    vaes.SDXL_LATENTS,
    applies=lambda config: _generation(config) == "refiner",
)
