"""Previews that cost nothing: a linear map from latents to colours, fitted once to each VAE."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from warmkiln_service.pipeline.components import pixels_per_latent


class Previewer:
    """Runs the VAE the first time, so call it on the executor."""

    def __init__(self, vae: Any) -> None:
        self._vae = vae

    def pictures(self, latents: Tensor) -> list[Image.Image]:
        # Some schedulers keep early latents many times larger than the VAE's.
        latents = latents.cpu() / latents.std().clamp(min=1).item()
        colours = _with_constant(latents) @ self._to_colours
        pixels = ((colours + 1) * 127.5).clamp(0, 255).byte()
        return [Image.fromarray(picture.numpy()) for picture in pixels]

    @cached_property
    def _to_colours(self) -> Tensor:
        patches = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(0)) * 2 - 1
        colours = F.interpolate(patches, scale_factor=4)
        picture = F.interpolate(colours, scale_factor=pixels_per_latent(self._vae.config))
        latents = self._vae.encode(picture.to(self._vae.device)).latent_dist.mean.cpu()
        known = _with_constant(latents * self._vae.config.scaling_factor).flatten(0, 2)
        solution: Tensor = torch.linalg.lstsq(known, colours[0].flatten(1).T).solution
        return solution


def _with_constant(latents: Tensor) -> Tensor:
    return F.pad(latents.permute(0, 2, 3, 1), (0, 1), value=1)
