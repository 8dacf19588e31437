"""Previews: the real decoder on shrunken latents, so that any VAE has them at a bounded cost."""

from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

_LONGEST_SIDE = 16  # in latents: a sixteenth of the work of decoding 512×512


def preview(vae: Any, latents: Tensor) -> list[Image.Image]:
    """Runs the VAE, so call it on the executor."""
    shrink = max(1, max(latents.shape[2:]) / _LONGEST_SIDE)
    small = F.interpolate(latents, [max(1, round(side / shrink)) for side in latents.shape[2:]])
    # Some schedulers keep early latents many times larger than the VAE's.
    pictures = vae.decode(small / small.std().clamp(min=1) / vae.config.scaling_factor).sample
    pixels = ((pictures + 1) * 127.5).clamp(0, 255).byte().permute(0, 2, 3, 1).cpu()
    return [Image.fromarray(picture.numpy()) for picture in pixels]
