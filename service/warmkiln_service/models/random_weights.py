"""Real architectures with seeded random weights, for benchmarks: speed depends on shapes alone."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from diffusers import (
    AutoencoderKL,
    EulerDiscreteScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

log = logging.getLogger(__name__)


def randomised(make: Callable[[], nn.Module], generator: torch.Generator) -> Any:
    """PyTorch's usual initialisation, drawn from `generator` and not the process's own."""
    with torch.device("meta"):
        module = make()
    module.to_empty(device="cpu").requires_grad_(False)
    for layer in module.modules():
        is_norm = isinstance(layer, nn.GroupNorm | nn.LayerNorm)
        for name, parameter in layer.named_parameters(recurse=False):
            bound = 0.1 if parameter.ndim == 1 else parameter[0].numel() ** -0.5
            centre = 1 if is_norm and name == "weight" else 0
            parameter.uniform_(centre - bound, centre + bound, generator=generator)
    return module


def _sd15(tokenizer: Any, generator: torch.Generator) -> Any:
    text = CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12, projection_dim=768
    )
    vae = {
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "block_out_channels": (128, 256, 512, 512),
        "layers_per_block": 2,
        "sample_size": 512,
    }
    return StableDiffusionPipeline(
        unet=randomised(
            lambda: UNet2DConditionModel(sample_size=64, cross_attention_dim=768), generator
        ),
        vae=randomised(lambda: AutoencoderKL(**vae), generator),
        text_encoder=randomised(lambda: CLIPTextModel(text), generator),
        tokenizer=tokenizer,
        scheduler=EulerDiscreteScheduler(
            beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012, steps_offset=1
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


ARCHITECTURES = MappingProxyType({"random:sd15": _sd15})


def random_folder(source: str, store: Path, tokenizer: Path) -> Path:
    """Written once as an ordinary diffusers folder, so that it loads as a real checkpoint does."""
    folder = store / source.replace(":", "-")
    if not folder.exists():
        log.info("writing %s to %s; this takes a minute, once", source, folder)
        partial = folder.with_suffix(".partial")
        if partial.exists():
            shutil.rmtree(partial)
        generator = torch.Generator().manual_seed(0)
        pipeline = ARCHITECTURES[source](CLIPTokenizer.from_pretrained(tokenizer), generator)
        pipeline.save_pretrained(partial)
        partial.rename(folder)
    return folder
