"""Between pixels and latents: the VAE, Kandinsky's MoVQ and Stable Cascade's VQGAN."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import AutoencoderKL, VQModel
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.pipelines.stable_cascade.pipeline_stable_cascade import PaellaVQModel
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.shape import Shape

LATENT_SCALING = "scaling_factor", "shift_factor", "latents_mean", "latents_std"


def pixels_per_latent(config: Any) -> int:
    if "levels" in config:
        return int(config.up_down_scale_factor << (config.levels - 1))
    if "dim_mult" in config:
        return 1 << (len(config.dim_mult) - 1)
    return 1 << (len(config.block_out_channels) - 1)


def latent_channels(config: Any) -> int:
    return int(config.get("z_dim") or config.latent_channels)


def is_tiny(config: Any) -> bool:
    """Of an AutoencoderTiny, which works on the denoiser's own scale and draws no sample."""
    return "num_decoder_blocks" in config


def _encode(vae: Any, inputs: Tensors) -> Tensors:
    encoded = vae.encode(inputs["sample"])
    return {"output": encoded.latents if is_tiny(vae.config) else encoded.latent_dist.parameters}


def as_tiny_latents(outputs: Tensors) -> object:
    return SimpleNamespace(latents=outputs["output"])


def _sample(sample: Tensor, **options: object) -> Tensors:
    return {"sample": sample}


def _blank_pictures(config: Any, inputs: Tensors) -> Tensors:
    rows, _, *frames, height, width = inputs["sample"].shape
    scale = pixels_per_latent(config)
    size = rows, config.get("out_channels", 3), *frames, height * scale, width * scale
    return {"output": torch.empty(size, device="meta")}


def _blank_latents(config: Any, inputs: Tensors, copies: int = 1) -> Tensors:
    rows, _, *frames, height, width = inputs["sample"].shape
    scale = pixels_per_latent(config)
    channels = copies * latent_channels(config)
    return {"output": torch.zeros(rows, channels, *frames, height // scale, width // scale)}


VAE_DECODER = Component(
    name="vae_decoder",
    part="vae",
    kind=AutoencoderKL,
    method="decode",
    stage="decode",
    gather=_sample,
    run=lambda vae, inputs: {"output": vae.decode(inputs["sample"]).sample},
    blank=_blank_pictures,
    reply=lambda outputs: DecoderOutput(sample=outputs["output"]),
    own_shape=lambda shape: Shape(shape.width, shape.height, shape.batch_size, None, 0),
    inert_config=("sample_size", "force_upcast", *LATENT_SCALING),
)
VAE_ENCODER = replace(
    VAE_DECODER,
    name="vae_encoder",
    method="encode",
    run=_encode,
    blank=lambda config, inputs: _blank_latents(config, inputs, 1 if is_tiny(config) else 2),
    reply=lambda outputs: SimpleNamespace(
        latent_dist=DiagonalGaussianDistribution(outputs["output"])
    ),
    # Each image of a batch has its own generator, so diffusers encodes them one at a time.
    own_shape=lambda shape: Shape(shape.width, shape.height, 1, None, 0),
)
MOVQ_DECODER = replace(
    VAE_DECODER,
    part="movq",
    kind=VQModel,
    run=lambda movq, inputs: {"output": movq.decode(inputs["sample"], True).sample},
)
MOVQ_ENCODER = replace(
    VAE_ENCODER,
    part="movq",
    kind=VQModel,
    run=lambda movq, inputs: {"output": movq.encode(inputs["sample"]).latents},
    blank=_blank_latents,
    reply=lambda outputs: {"latents": outputs["output"]},
)
VQGAN_DECODER = replace(VAE_DECODER, part="vqgan", kind=PaellaVQModel)
