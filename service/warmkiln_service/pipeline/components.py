"""The modules that engines can stand in for, and how their calls become named fp32 tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.clock import Stage


@dataclass(frozen=True)
class Component:
    name: str  # in the API and in keys
    part: str  # in the checkpoint and the pipeline
    method: str  # what the pipeline calls
    stage: Stage
    gather: Callable[..., Tensors]  # takes that method's arguments
    run: Callable[[Any, Tensors], Tensor]  # calls the real module
    blank: Callable[[Any, Tensors], Tensor]  # from the config: an output that costs nothing
    reads_prompt: bool
    inert_config: tuple[str, ...]  # settings with no effect on the engine


def _denoiser_inputs(
    sample: Tensor, timestep: Tensor, *, return_dict: bool, **conditions: Tensor | None
) -> Tensors:
    # Schedulers pass a timestep as an integer or a float, and one engine must serve them all.
    timesteps = timestep.to(sample.device, torch.float32).expand(len(sample))
    given = {name: value for name, value in conditions.items() if value is not None}
    return {"sample": sample, "timestep": timesteps, **given}


def _denoise(unet: Any, inputs: Tensors) -> Tensor:
    noise: Tensor = unet(**inputs, return_dict=False)[0]
    return noise


def _blank_noise(config: Any, inputs: Tensors) -> Tensor:
    rows, _, height, width = inputs["sample"].shape
    return inputs["sample"].new_zeros(rows, config.out_channels, height, width)


def _decoder_inputs(latents: Tensor, *, return_dict: bool, generator: object = None) -> Tensors:
    return {"sample": latents}


def _decode(vae: Any, inputs: Tensors) -> Tensor:
    pictures: Tensor = vae.decode(inputs["sample"], return_dict=False)[0]
    return pictures


def _blank_pictures(config: Any, inputs: Tensors) -> Tensor:
    rows, _, height, width = inputs["sample"].shape
    scale = pixels_per_latent(config)
    return torch.empty(rows, config.out_channels, height * scale, width * scale, device="meta")


def pixels_per_latent(vae_config: Any) -> int:
    return 1 << (len(vae_config.block_out_channels) - 1)


UNET_DENOISER = Component(
    name="denoiser",
    part="unet",
    method="forward",
    stage="denoise",
    gather=_denoiser_inputs,
    run=_denoise,
    blank=_blank_noise,
    reads_prompt=True,
    inert_config=("sample_size",),
)

VAE_DECODER = Component(
    name="vae_decoder",
    part="vae",
    method="decode",
    stage="decode",
    gather=_decoder_inputs,
    run=_decode,
    blank=_blank_pictures,
    reads_prompt=False,
    inert_config=(
        "sample_size",
        "scaling_factor",
        "shift_factor",
        "latents_mean",
        "latents_std",
        "force_upcast",
    ),
)
