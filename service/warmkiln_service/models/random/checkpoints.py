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
    StableDiffusionXLPipeline,
    UNet2DConditionModel,
)
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from warmkiln_service.models.random.transformers import TRANSFORMERS, on_meta_device, write_pipeline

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


def _shared_parts(tokenizer: Any, generator: torch.Generator, **vae_settings: Any) -> Any:
    text = CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12, projection_dim=768
    )
    vae = {
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "block_out_channels": (128, 256, 512, 512),
        "layers_per_block": 2,
    }
    return {
        "vae": randomised(lambda: AutoencoderKL(**vae, **vae_settings), generator),
        "text_encoder": randomised(lambda: CLIPTextModel(text), generator),
        "tokenizer": tokenizer,
        "scheduler": EulerDiscreteScheduler(
            beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012, steps_offset=1
        ),
    }


def _sd15(tokenizer: Any, generator: torch.Generator) -> Any:
    return StableDiffusionPipeline(
        unet=randomised(
            lambda: UNet2DConditionModel(sample_size=64, cross_attention_dim=768), generator
        ),
        **_shared_parts(tokenizer, generator, sample_size=512),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _sdxl(tokenizer: Any, generator: torch.Generator) -> Any:
    unet = {
        "sample_size": 128,
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    }
    text = CLIPTextConfig(
        hidden_size=1280,
        intermediate_size=5120,
        num_hidden_layers=32,
        num_attention_heads=20,
        projection_dim=1280,
        hidden_act="gelu",
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return StableDiffusionXLPipeline(
        unet=randomised(lambda: UNet2DConditionModel(**unet), generator),
        text_encoder_2=randomised(lambda: CLIPTextModelWithProjection(text), generator),
        tokenizer_2=tokenizer,
        **_shared_parts(tokenizer, generator, sample_size=1024, scaling_factor=0.13025),
        add_watermarker=False,
    )


_UNETS = MappingProxyType({"random:sd15": _sd15, "random:sdxl": _sdxl})
ARCHITECTURES = (*_UNETS, *TRANSFORMERS)


def random_folder(source: str, store: Path, tokenizer: Path) -> Path:
    """Written once as an ordinary diffusers folder, so that it loads as a real checkpoint does."""
    folder = store / source.replace(":", "-")
    if not folder.exists():
        log.info("writing %s to %s; this takes minutes, once", source, folder)
        partial = folder.with_suffix(".partial")
        if partial.exists():
            shutil.rmtree(partial)
        generator = torch.Generator().manual_seed(0)
        clip = CLIPTokenizer.from_pretrained(tokenizer)
        if source in _UNETS:
            _UNETS[source](clip, generator).save_pretrained(partial, max_shard_size="4GB")
        else:
            write_pipeline(on_meta_device(source, clip), partial, generator)
        partial.rename(folder)
    return folder
