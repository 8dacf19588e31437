"""The denoisers of SD3 and FLUX."""

from dataclasses import replace

from diffusers import FluxTransformer2DModel, SD3Transformer2DModel

from warmkiln_service.pipeline.components import (
    Component,
    blank_like,
    plain_forward,
    tensors_among,
)

SD3_DENOISER = Component(
    name="denoiser",
    part="transformer",
    kind=SD3Transformer2DModel,
    stage="denoise",
    gather=tensors_among,
    run=plain_forward,
    blank=blank_like("hidden_states"),
)
FLUX_DENOISER = replace(SD3_DENOISER, kind=FluxTransformer2DModel)
