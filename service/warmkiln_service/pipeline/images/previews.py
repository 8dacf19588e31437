"""Previews: by a tiny VAE, or by a linear map of each latent that is fitted once for each VAE."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, AutoencoderTiny
from PIL import Image
from torch import Tensor

from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.components.autoencoders import (
    LATENT_SCALING,
    latent_channels,
    pixels_per_latent,
)
from warmkiln_service.pipeline.images.pictures import Pixels
from warmkiln_service.pipeline.shape import Shape

_LONGEST_SIDE, _LONGEST_DECODED_SIDE = 128, 512
_MOST_DECODING_WEIGHTS = 3_000_000  # TAESD has 2.4 million
_CHART_SQUARES, _LATENTS_A_SQUARE = 6, 3
_WHITE_SHARE = 0.4
_RIDGE = 1e-3


class Previewer:
    def __init__(self) -> None:
        self._palettes: WeakKeyDictionary[Part, dict[str, Tensor]] = WeakKeyDictionary()

    def knows(self, vae: Part, config: Any) -> bool:
        """`config` is the VAE's, with the model's scale of latents."""
        return _scaling(config) in self._palettes.get(vae, ())

    def learn(self, vae: Part, config: Any, module: Any) -> None:
        """Encodes a small colour chart, so call it on the device thread."""
        side = _CHART_SQUARES
        seeded = torch.Generator().manual_seed(0)
        colours = torch.rand(1, 3, side, side, generator=seeded)
        # The eye sees a tint in white most readily, so that has many of the squares.
        is_white = torch.rand(1, 1, side, side, generator=seeded) < _WHITE_SHARE
        colours = colours.round().lerp(colours, 0.5).masked_fill(is_white, 1)
        colours = F.interpolate(colours, side * _LATENTS_A_SQUARE)
        chart = F.interpolate(colours, scale_factor=pixels_per_latent(vae.value.config))
        opaque = F.pad(chart, (0, 0, 0, 0, 0, config.get("in_channels", 3) - 3), value=1)
        latents = _latents_of(module, config, opaque.to(module.device, module.dtype))
        given = _rows(latents.float().cpu())[0].flatten(0, 1)
        wanted = colours[0].flatten(1).T * 255
        normal = given.T @ given + _RIDGE * torch.eye(given.shape[1])
        palette = torch.linalg.solve(normal, given.T @ wanted)
        self._palettes.setdefault(vae, {})[_scaling(config)] = palette

    def preview(self, vae: Part, config: Any, latents: Tensor, shape: Shape) -> list[Pixels]:
        latents = _as_pictures(config, latents, shape)
        palette = self._palettes[vae][_scaling(config)]
        return _shrunk(_rows(latents.cpu()) @ palette, shape, _LONGEST_SIDE)


def decodes_previews(vae: Part, config: Any) -> bool:
    """One that is this small costs little, and may keep colours in a way that no line can read."""
    is_plain = type(vae.value) in (AutoencoderKL, AutoencoderTiny) and not config.get("latents_std")
    return is_plain and vae.value.num_parameters() <= _MOST_DECODING_WEIGHTS


def decoded_previews(config: Any, latents: Tensor, shape: Shape, vae: Any) -> list[Pixels]:
    """Call it on the device thread."""
    latents = _as_pictures(config, latents, shape) / config.scaling_factor
    with torch.no_grad():
        decoded = vae.decode((latents + (config.shift_factor or 0)).to(vae.dtype)).sample
    colours = (decoded.float().cpu().permute(0, 2, 3, 1) + 1) * 127.5
    return _shrunk(colours.round(), shape, _LONGEST_DECODED_SIDE)


def _as_pictures(config: Any, latents: Tensor, shape: Shape) -> Tensor:
    if latents.ndim == 3:  # a token holds a square of latents
        side = math.isqrt(latents.shape[-1] // latent_channels(config))
        rows = shape.height // pixels_per_latent(config) // side
        latents = F.pixel_shuffle(latents.unflatten(1, (rows, -1)).permute(0, 3, 1, 2), side)
    return latents


def _shrunk(colours: Tensor, shape: Shape, longest: int) -> list[Pixels]:
    shrink = max(1, max(shape.width, shape.height) / longest)
    size = max(1, round(shape.width / shrink)), max(1, round(shape.height / shrink))
    pictures = (Image.fromarray(each.numpy()) for each in colours.clamp(0, 255).byte())
    return [np.asarray(each.resize(size, Image.Resampling.BICUBIC)) for each in pictures]


def _rows(latents: Tensor) -> Tensor:
    return F.pad(latents.permute(0, 2, 3, 1), (0, 1), value=1)


def _scaling(config: Any) -> str:
    return repr([config.get(key) for key in LATENT_SCALING])


def _latents_of(vae: Any, config: Any, pixels: Tensor) -> Tensor:
    """On the scale that the denoiser works in."""
    if "scale_factor" in config:  # Stable Cascade's
        return torch.as_tensor(vae.encode(pixels).latents / config.scale_factor)
    takes_frames = "z_dim" in config
    encoded = vae.encode((pixels.unsqueeze(2) if takes_frames else pixels) * 2 - 1)
    if "latents" in encoded:
        return torch.as_tensor(encoded.latents)
    centred = encoded.latent_dist.mode().flatten(2, -2) - (config.get("shift_factor") or 0)
    if "batch_norm_eps" in config:  # FLUX.2 has a mean for each latent of a token
        return F.pixel_shuffle(vae.bn(F.pixel_unshuffle(centred, 2)), 2)
    if config.latents_mean and config.latents_std:
        mean, deviation = (
            centred.new_tensor(config[key]).view(-1, 1, 1) for key in LATENT_SCALING[2:]
        )
        centred = (centred - mean) / deviation
    return torch.as_tensor(centred * config.get("scaling_factor", 1))
