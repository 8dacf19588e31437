"""The modules that engines can stand in for, and how their calls become named fp32 tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from warmkiln_service.backends.base import MEMO, Tensors
from warmkiln_service.pipeline import deep_cache
from warmkiln_service.pipeline.clock import Stage

# Whole numbers, which bf16 and fp16 would round.
EXACT_INPUTS = ("timestep", "time_ids", "input_ids", "attention_mask")
# Under guidance, the second half of their rows repeats the first.
REPEATED_INPUTS = ("sample", "timestep")
LASTING_INPUTS = ("encoder_hidden_states",)  # the same at every step
_ADDED_CONDITIONS = ("text_embeds", "time_ids")


@dataclass(frozen=True, eq=False)
class Component:
    name: str  # in the API and in keys
    part: str  # in the checkpoint and the pipeline
    method: str  # what the pipeline calls
    stage: Stage
    gather: Callable[..., Tensors]  # takes that method's arguments
    run: Callable[[Any, Tensors], Tensors]  # calls the real module; the main result is "output"
    blank: Callable[[Any, Tensors], Tensors]  # from the config: outputs that cost nothing
    inert_config: tuple[str, ...] = ()  # settings with no effect on the engine
    variant: str = ""  # tells apart two ways to run one module

    def run_eager(self, module: Any, inputs: Tensors) -> Tensors:
        return self.run(module, {k: v for k, v in inputs.items() if not k.startswith(MEMO)})


def _denoiser_inputs(
    sample: Tensor,
    timestep: Tensor,
    *,
    return_dict: bool,
    added_cond_kwargs: Tensors | None = None,
    **conditions: Tensor | None,
) -> Tensors:
    # Schedulers pass a timestep as an integer or a float, and one engine must serve them all.
    timesteps = timestep.to(sample.device, torch.float32).expand(len(sample))
    given = {name: value for name, value in conditions.items() if value is not None}
    return {"sample": sample, "timestep": timesteps, **given, **(added_cond_kwargs or {})}


def _unet_arguments(inputs: Tensors) -> dict[str, Any]:
    arguments: dict[str, Any] = dict(inputs)
    added = {name: arguments.pop(name) for name in _ADDED_CONDITIONS if name in inputs}
    return arguments | {"added_cond_kwargs": added or None}


def _blank_noise(config: Any, inputs: Tensors) -> Tensors:
    sample = inputs["sample"]
    rows, _, height, width = sample.shape
    features = torch.empty(rows, height, width, config.block_out_channels[0], device="meta")
    noise = sample.new_zeros(rows, config.out_channels, height, width)
    return {"output": noise, deep_cache.FEATURES: features}


def _vae_inputs(sample: Tensor, *, return_dict: bool = False, generator: object = None) -> Tensors:
    return {"sample": sample}


def _blank_pictures(config: Any, inputs: Tensors) -> Tensors:
    rows, _, height, width = inputs["sample"].shape
    scale = pixels_per_latent(config)
    size = rows, config.out_channels, height * scale, width * scale
    return {"output": torch.empty(size, device="meta")}


def _blank_moments(config: Any, inputs: Tensors) -> Tensors:
    rows, _, height, width = inputs["sample"].shape
    scale = pixels_per_latent(config)
    return {
        "output": torch.zeros(rows, 2 * config.latent_channels, height // scale, width // scale)
    }


def pixels_per_latent(vae_config: Any) -> int:
    return 1 << (len(vae_config.block_out_channels) - 1)


def _encode_text(encoder: Any, inputs: Tensors, **options: bool) -> Any:
    return encoder(**{name: tensor.long() for name, tensor in inputs.items()}, **options)


def _penultimate_layer(encoder: Any, inputs: Tensors) -> Tensors:
    result = _encode_text(encoder, inputs, output_hidden_states=True)
    pooled = {"pooled": result.text_embeds} if "text_embeds" in result else {}
    return {"output": result.hidden_states[-2], **pooled}


def _blank_text(config: Any, inputs: Tensors) -> Tensors:
    ids = inputs["input_ids"]
    pooled = ids.new_zeros(len(ids), config.projection_dim)
    return {"output": ids.new_zeros(*ids.shape, config.hidden_size), "pooled": pooled}


UNET_DENOISER = Component(
    name="denoiser",
    part="unet",
    method="forward",
    stage="denoise",
    gather=_denoiser_inputs,
    run=lambda unet, inputs: deep_cache.full_step(unet, _unet_arguments(inputs)),
    blank=_blank_noise,
    inert_config=("sample_size",),
)
UNET_SHALLOW_STEP = replace(
    UNET_DENOISER,
    run=lambda unet, inputs: deep_cache.shallow_step(unet, _unet_arguments(inputs)),
    variant="shallow",
)

VAE_DECODER = Component(
    name="vae_decoder",
    part="vae",
    method="decode",
    stage="decode",
    gather=_vae_inputs,
    run=lambda vae, inputs: {"output": vae.decode(inputs["sample"]).sample},
    blank=_blank_pictures,
    inert_config=(
        "sample_size",
        "scaling_factor",
        "shift_factor",
        "latents_mean",
        "latents_std",
        "force_upcast",
    ),
)
VAE_ENCODER = replace(
    VAE_DECODER,
    name="vae_encoder",
    method="encode",
    run=lambda vae, inputs: {"output": vae.encode(inputs["sample"]).latent_dist.parameters},
    blank=_blank_moments,
)

CLIP_TEXT = Component(
    name="text_encoder",
    part="text_encoder",
    method="forward",
    stage="text",
    gather=dict,
    run=lambda encoder, inputs: {"output": _encode_text(encoder, inputs)[0]},
    blank=_blank_text,
    inert_config=("dtype", "architectures"),
)
SDXL_TEXT = replace(CLIP_TEXT, run=_penultimate_layer, variant="penultimate")
SDXL_TEXT_2 = replace(SDXL_TEXT, name="text_encoder_2", part="text_encoder_2")
