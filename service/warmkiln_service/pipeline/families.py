"""One declaration for each model family: its pipeline, its parts, and which get engines."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from transformers import CLIPImageProcessorPil, CLIPTextModel, CLIPTokenizer

from warmkiln_service.pipeline.components import UNET_DENOISER, VAE_DECODER, Component


@dataclass(frozen=True)
class Family:
    name: str
    pipeline: Any
    # The classes are ours to choose: a checkpoint never names code to import.
    parts: Mapping[str, Any]
    safety_parts: Mapping[str, Any]  # loaded if the checkpoint has the first
    components: tuple[Component, ...]

    def component(self, name: str) -> Component:
        return next(component for component in self.components if component.name == name)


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
    components=(UNET_DENOISER, VAE_DECODER),
)

# By the class that a checkpoint's model_index.json names.
FAMILIES = MappingProxyType({family.pipeline.__name__: family for family in (STABLE_DIFFUSION,)})
