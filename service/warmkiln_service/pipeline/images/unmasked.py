"""Inpainting changes only what is masked. A VAE alone would change every pixel a little."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from PIL import Image, ImageFilter

WHITE_FROM = 128  # as diffusers reads a mask


def repainted_share(mask: Image.Image, blur: int) -> Image.Image:
    """Of each pixel, from 0 to 255."""
    sharp = mask.convert("L").point(lambda level: 255 if level >= WHITE_FROM else 0)
    return sharp.filter(ImageFilter.GaussianBlur(blur)) if blur else sharp


def keeping(
    decode: Callable[..., Any], image: Image.Image, mask: Image.Image, blur: int
) -> Callable[..., DecoderOutput]:
    """A VAE's `decode` that puts `image` back, so that a safety checker sees the final picture."""

    def blended(*arguments: object, **keywords: object) -> DecoderOutput:
        drawn = decode(*arguments, **keywords).sample.clamp(-1, 1)
        own, share = (
            torch.from_numpy(np.array(each)).to(drawn.device)
            for each in (image, repainted_share(mask, blur))
        )
        kept = (own.permute(2, 0, 1) / 127.5 - 1).reshape(drawn.shape[1:])  # it may have frames
        return DecoderOutput(sample=torch.lerp(kept, drawn, share / 255))

    return blended
