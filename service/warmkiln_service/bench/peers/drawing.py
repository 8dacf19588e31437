"""Calls of diffusers' own pipeline."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from warmkiln_service.bench.trial import Trial
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.components.autoencoders import VAE_DECODER
from warmkiln_service.pipeline.components.unets import UNET_DENOISER
from warmkiln_service.pipeline.stand_ins import stand_in


def draw(pipeline: Any, trial: Trial, prompt: str, steps: int) -> Any:
    return pipeline(
        prompt,
        width=trial.width,
        height=trial.height,
        num_inference_steps=steps,
        guidance_scale=trial.guidance_scale,
        generator=torch.Generator("cpu").manual_seed(trial.seed),
    ).images[0]


class Flat(nn.Module):
    """A component from a list of tensors to one, as exporters want it."""

    def __init__(self, component: Component, module: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.component, self.module, self.names = component, module, names
        self.eval()

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(self.names, tensors, strict=True))
        return self.component.run(self.module, inputs)["output"]


Converter = Callable[[Flat, tuple[Tensor, ...]], Callable[[list[Any]], Any]]


def replace_modules(pipeline: Any, convert: Converter) -> None:
    """`convert` sees the UNet's and the decoder's first call, and returns a NumPy function."""

    def replacement(component: Component) -> nn.Module:
        module, converted = getattr(pipeline, component.part), None

        def call(*arguments: object, **keywords: object) -> tuple[Tensor]:
            nonlocal converted
            inputs = component.gather(*arguments, **keywords)
            tensors = tuple(tensor.contiguous() for tensor in inputs.values())
            converted = converted or convert(Flat(component, module, list(inputs)), tensors)
            return (torch.tensor(converted([tensor.numpy() for tensor in tensors])),)

        return stand_in(module, torch.device("cpu"), **{component.method: call})

    for component in (UNET_DENOISER, VAE_DECODER):
        setattr(pipeline, component.part, replacement(component))
