"""What a call needs beside its weights, and how a VAE can need less."""

import copy
import math
from typing import Any

from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.components.autoencoders import pixels_per_latent
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Shape

# How many tensors the size of the first layer's output are alive at the peak.
_VAE_TENSORS, _OTHER_TENSORS = 10, 32
_USUAL_VAE_CHANNELS = 128
_UPSCALER_VALUES = 3 * 64  # for each pixel of its result
_TILE_SIDES = 32, 512
_LATENTS_IN_A_TILE = 4  # so that a quarter of it, the overlap, is whole


def working_bytes(call: Call, bytes_a_value: int, tile: int = 0) -> int:
    """An estimate, on the high side."""
    config = call.part.value.config
    shape = call.shape
    images = shape.batch_size * (shape.frames or 1)
    pixels = tile * tile or images * shape.width * shape.height
    if call.model.traits.video:
        return video_step_bytes(call.model, shape, bytes_a_value)
    if not call.signature:
        return whole_pipeline_bytes(call.model, shape)
    if call.component.name.startswith("vae_"):
        channels: int = config.get("block_out_channels", [_USUAL_VAE_CHANNELS])[0]
        pixels = pixels or math.prod(call.signature["sample"][-2:])  # a reference image's
        return pixels * channels * _VAE_TENSORS * bytes_a_value
    size = next(iter(call.signature.values()))
    if call.component.name == "upscaler":
        larger: int = math.prod(size[-2:]) * config.scale**2
        return larger * _UPSCALER_VALUES * bytes_a_value
    places = math.prod(size[:2])
    if len(size) >= 4:
        patch = getattr(config, "patch_size", 0) or getattr(config, "all_patch_size", [1])[0]
        places = size[0] * size[-2] * size[-1] // patch**2
    return places * _width(config) * _OTHER_TENSORS * bytes_a_value


def whole_pipeline_bytes(model: Model, shape: Shape) -> int:
    """Its VAE needs the most."""
    if model.traits.video:
        return video_vae_bytes(model, shape)
    width = max(DTYPES[each.precision].itemsize for each in model.placed_modules.own.values())
    return shape.width * shape.height * _USUAL_VAE_CHANNELS * _VAE_TENSORS * width


def video_step_bytes(model: Model, shape: Shape, bytes_a_value: int) -> int:
    """The videos of a batch are made in turn."""
    video = model.traits.video
    assert video
    length = math.ceil(shape.frames / video.lengths.step)
    tokens = length * shape.width * shape.height // video.token_side**2
    return tokens * video.values_a_token * bytes_a_value


def video_vae_bytes(model: Model, shape: Shape) -> int:
    video = model.traits.video
    assert video
    values = video.values_a_frame_pixel + shape.frames * video.values_a_video_pixel
    precision = model.placed_modules.own[model.held["vae"]].precision
    return shape.width * shape.height * values * DTYPES[precision].itemsize


def tile_for(call: Call) -> int:
    """A tile's side in pixels, or 0 for a module that cannot work in tiles."""
    vae = call.part.value
    if not hasattr(vae, "use_tiling") or call.model.family.runtime:
        return 0
    least, most = _TILE_SIDES
    step = _LATENTS_IN_A_TILE * pixels_per_latent(vae.config)
    side = min(most, max(least, call.shape.width // 2, call.shape.height // 2))
    return max(step, side - side % step)


def in_tiles(vae: Any, tile: int) -> Any:
    tiled = copy.copy(vae)
    tiled.use_tiling = tiled.use_slicing = True
    tiled.tile_sample_min_size = tile
    tiled.tile_latent_min_size = tile // pixels_per_latent(vae.config)
    # A VAE that was made for video has these in their place.
    tiled.tile_sample_min_height = tiled.tile_sample_min_width = tile
    tiled.tile_sample_stride_height = tiled.tile_sample_stride_width = tile * 3 // 4
    return tiled


def _width(config: Any) -> int:
    if channels := getattr(config, "block_out_channels", None):
        return int(channels[0])
    return int(
        getattr(config, "hidden_size", 0)
        or getattr(config, "dim", 0)
        or getattr(config, "token_width", 0)
        or config.num_attention_heads * config.attention_head_dim
    )
