"""Image to image on a flow pipeline that has no strength: it starts late, from a noisy picture."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from warmkiln_service.pipeline.images.pictures import as_signed_pixels


def start_from(pipeline: Any, pictures: Sequence[Image.Image], strength: float) -> None:
    """Changes one request's own pipeline."""
    pixels = as_signed_pixels(pictures, pipeline.vae.device)
    has_frames = "z_dim" in pipeline.vae.config
    encoded = pipeline._encode_vae_image(pixels.unsqueeze(2) if has_frames else pixels, None)
    late = _LateScheduler(pipeline.scheduler, encoded.flatten(2, -2), strength)
    prepare = pipeline.prepare_latents

    def prepare_latents(*arguments: object, **keywords: object) -> Any:
        prepared = prepare(*arguments, **keywords)
        late.noise = prepared[0]
        return prepared

    vars(pipeline).update(scheduler=late, prepare_latents=prepare_latents)


class _LateScheduler:
    """A pipeline draws its noise before it has its steps, so the picture is mixed in afterwards."""

    noise: Tensor  # as tokens

    def __init__(self, scheduler: Any, latents: Tensor, strength: float) -> None:
        self._scheduler = scheduler
        self._latents = latents
        self._strength = strength
        self._skipped = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)

    @property
    def timesteps(self) -> Any:
        return self._scheduler.timesteps[self._skipped :]

    def set_begin_index(self, index: int = 0) -> None:
        self._scheduler.set_begin_index(self._skipped + index)

    @property
    def set_timesteps(self) -> Any:
        """Pipelines read its signature."""
        scheduler = self._scheduler

        @functools.wraps(scheduler.set_timesteps)
        def set_timesteps(*arguments: object, **keywords: object) -> None:
            scheduler.set_timesteps(*arguments, **keywords)
            steps = math.ceil(len(scheduler.timesteps) / scheduler.order)
            self._skipped = int(steps - steps * self._strength) * scheduler.order
            self.set_begin_index()
            patch = math.isqrt(self.noise.shape[-1] // self._latents.shape[1])
            tokens = F.pixel_unshuffle(self._latents, patch).flatten(2).transpose(1, 2)
            self.noise.lerp_(tokens, 1 - scheduler.sigmas[self._skipped].to(tokens.device))

        return set_timesteps
