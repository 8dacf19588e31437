"""Calls of diffusers' own pipeline."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from warmkiln_service.bench.peers import Setup
from warmkiln_service.bench.trial import Trial
from warmkiln_service.engines.hardware import fast_precisions
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.components.autoencoders import VAE_DECODER
from warmkiln_service.pipeline.components.unets import UNET_DENOISER
from warmkiln_service.pipeline.families.base import TRUE_CFG
from warmkiln_service.pipeline.proxies.modules import floats_as, proxy_module


def place(pipeline: Any, setup: Setup) -> None:
    """On the device, at the precision."""
    device = torch.device(setup.trial.device)
    vae = pipeline.vae
    pipeline.to(device, DTYPES[setup.precision])
    if setup.trial.on_gpu:  # every drawing starts at the first step, and a search would wait
        pipeline.scheduler.index_for_timestep = lambda *_: 0
    # Left alone, SDXL's pipeline would recast its VAE to fp32 and back for each image.
    is_recast = hasattr(pipeline, "upcast_vae") and vae.config.force_upcast
    if is_recast and setup.precision == "fp16" and "bf16" in fast_precisions(device):
        vae.to(torch.bfloat16)
        vae.post_quant_conv.register_forward_pre_hook(lambda _, given: given[0].bfloat16())


def draw(pipeline: Any, trial: Trial, prompt: str, steps: int) -> Any:
    if trial.is_transformer:
        return _draw_with_a_transformer(copy.copy(pipeline), trial, prompt, steps)
    # At half precision a pipeline would draw other noise from the same seed.
    generator = torch.Generator("cpu").manual_seed(trial.seed)
    scale = pipeline.vae_scale_factor
    size = 1, pipeline.vae.config.latent_channels, trial.height // scale, trial.width // scale
    return pipeline(
        prompt,
        width=trial.width,
        height=trial.height,
        num_inference_steps=steps,
        guidance_scale=trial.guidance_scale,
        latents=torch.randn(size, generator=generator).to(pipeline.unet.dtype),
        generator=generator,
    ).images[0]


def _draw_with_a_transformer(pipeline: Any, trial: Trial, prompt: str, steps: int) -> Any:
    prepare = pipeline.prepare_latents

    def from_fp32_noise(*arguments: object, **keywords: object) -> Any:
        given = inspect.signature(prepare).bind(*arguments, **keywords).arguments
        return floats_as(given["dtype"], prepare(**given | {"dtype": torch.float32}))

    pipeline.prepare_latents = from_fp32_noise
    guidance: dict[str, object] = {"guidance_scale": trial.guidance_scale}
    if type(pipeline).__name__.startswith("Qwen"):
        guidance = {TRUE_CFG: trial.guidance_scale, "negative_prompt": " "}
    return pipeline(
        prompt=prompt,
        width=trial.width,
        height=trial.height,
        num_inference_steps=steps,
        generator=torch.Generator("cpu").manual_seed(trial.seed),
        **guidance,
    ).images[0]


class Flat(nn.Module):
    """A component from a list of tensors to one, as exporters want it."""

    def __init__(self, component: Component, module: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.component = component
        self.module = module
        self.names = names
        self.eval()

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(self.names, tensors, strict=True))
        return self.component.run(self.module, inputs)["output"]


Converter = Callable[[Flat, tuple[Tensor, ...]], Callable[[list[Any]], Any]]


def replace_modules(pipeline: Any, convert: Converter) -> None:
    """`convert` sees any UNet's and the decoder's first call, and returns a NumPy function."""

    def replacement(component: Component) -> nn.Module:
        module = getattr(pipeline, component.part)
        converted = None

        def call(*arguments: object, **keywords: object) -> tuple[Tensor]:
            nonlocal converted
            inputs = component.gather(*arguments, **keywords)
            tensors = tuple(tensor.contiguous() for tensor in inputs.values())
            converted = converted or convert(Flat(component, module, list(inputs)), tensors)
            return (torch.tensor(converted([tensor.numpy() for tensor in tensors])),)

        return proxy_module(module, torch.device("cpu"), **{component.method: call})

    for component in (UNET_DENOISER, VAE_DECODER):
        if component.part in pipeline.components:
            setattr(pipeline, component.part, replacement(component))
