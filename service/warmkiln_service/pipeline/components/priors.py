"""The priors of Kandinsky and Stable Cascade, and Stable Cascade's second stage."""

import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from diffusers import PriorTransformer
from diffusers.models import StableCascadeUNet
from torch import Tensor

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline.components import (
    Component,
    blank_like,
    for_each_row,
    plain_forward,
    tensors_among,
)


def _prior_inputs(hidden_states: Tensor, timestep: Tensor, **conditions: object) -> Tensors:
    timesteps = for_each_row(timestep, hidden_states)
    return tensors_among(hidden_states=hidden_states, timestep=timesteps, **conditions)


def _cascade_forward(unet: Any, inputs: Tensors) -> Tensors:
    """It embeds the time at the time's own precision, which is fp32 whatever its layers take."""
    narrowing = copy.copy(unet)
    embed = unet.get_timestep_ratio_embedding
    narrowing.get_timestep_ratio_embedding = lambda ratio: embed(ratio).to(inputs["sample"].dtype)
    return plain_forward(narrowing, inputs)


KANDINSKY_PRIOR = Component(
    name="prior",
    part="prior_prior",
    kind=PriorTransformer,
    stage="denoise",
    gather=_prior_inputs,
    run=plain_forward,
    blank=blank_like("hidden_states"),
    reply=lambda outputs: SimpleNamespace(predicted_image_embedding=outputs["output"]),
    # It makes an embedding, the same at any size, and its own guidance is always on.
    own_shape=lambda shape: replace(shape, width=0, height=0, guided=True),
)
CASCADE_PRIOR = Component(
    name="prior",
    part="prior_prior",
    kind=StableCascadeUNet,
    stage="denoise",
    gather=tensors_among,
    run=_cascade_forward,
    blank=blank_like("sample"),
)
CASCADE_DENOISER = replace(
    CASCADE_PRIOR,
    name="denoiser",
    part="decoder",
    own_shape=lambda shape: replace(shape, guided=False, prompt_tokens=0),
)
