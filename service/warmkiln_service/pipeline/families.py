"""One declaration for each model family: its pipeline, its parts, and which can have engines."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from diffusers import (
    AutoencoderKL,
    StableDiffusionPipeline,
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from transformers import (
    CLIPImageProcessorPil,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
)

from warmkiln_service.pipeline import components
from warmkiln_service.pipeline.components import Component

_LATENT_COMPONENTS = (
    components.UNET_DENOISER,
    components.UNET_SHALLOW_STEP,
    components.VAE_DECODER,
    components.VAE_ENCODER,
)


@dataclass(frozen=True)
class Family:
    name: str
    pipeline: Any
    # The classes are ours to choose: a checkpoint never names code to import.
    parts: Mapping[str, Any]
    safety_parts: Mapping[str, Any]  # loaded if the checkpoint has the first
    text_encoders: Mapping[str, Component]  # by the part that tokenizes for it
    fixed_options: Mapping[str, bool]  # of the pipeline
    checkpoint_options: tuple[str, ...] = ()  # those that model_index.json may set
    guidance_scale: float = 7.5

    @property
    def components(self) -> tuple[Component, ...]:
        return *self.text_encoders.values(), *_LATENT_COMPONENTS

    def component(self, name: str, variant: str) -> Component:
        return next(
            each for each in self.components if (each.name, each.variant) == (name, variant)
        )


STABLE_DIFFUSION = Family(
    name="stable-diffusion",
    pipeline=StableDiffusionPipeline,
    parts={
        "tokenizer": CLIPTokenizer,
        "text_encoder": CLIPTextModel,
        "unet": UNet2DConditionModel,
        "vae": AutoencoderKL,
    },
    safety_parts={
        "safety_checker": StableDiffusionSafetyChecker,
        "feature_extractor": CLIPImageProcessorPil,
    },
    text_encoders={"tokenizer": components.CLIP_TEXT},
    fixed_options={"requires_safety_checker": False},
)

STABLE_DIFFUSION_XL = Family(
    name="stable-diffusion-xl",
    pipeline=StableDiffusionXLPipeline,
    parts={
        **STABLE_DIFFUSION.parts,
        "tokenizer_2": CLIPTokenizer,
        "text_encoder_2": CLIPTextModelWithProjection,
    },
    safety_parts={},
    text_encoders={"tokenizer": components.SDXL_TEXT, "tokenizer_2": components.SDXL_TEXT_2},
    fixed_options={"add_watermarker": False},
    checkpoint_options=("force_zeros_for_empty_prompt",),
    guidance_scale=5.0,
)

# By the class that a checkpoint's model_index.json names.
FAMILIES = MappingProxyType(
    {family.pipeline.__name__: family for family in (STABLE_DIFFUSION, STABLE_DIFFUSION_XL)}
)
COMPONENT_NAMES = tuple(
    dict.fromkeys(each.name for family in FAMILIES.values() for each in family.components)
)
