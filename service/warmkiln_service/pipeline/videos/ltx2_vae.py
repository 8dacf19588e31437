"""LTX-2's VAE, a few frames at a time.

It is not causal: a frame depends on about 22 latent frames either side, which is more than most
videos have. So chunks overlap at each layer, by what that layer reads, and the result is exact.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_ltx2 import (
    LTX2VideoResnetBlock3d,
    LTX2VideoUpsampler3d,
)
from torch import Tensor

from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.videos.base import ChunkedDecoder, OnDevice
from warmkiln_service.pipeline.videos.clips import Sound

CHUNK_FRAMES = 8  # at every layer, beside the overlap


class _Window:
    """Slides one layer along the frames, and keeps only those that it will read again."""

    def __init__(
        self, layer: Callable[[Tensor], Tensor], convolutions: int, is_causal: bool, stride: int = 1
    ) -> None:
        """A layer with a stride gives that many frames for each but the first, and one for that."""
        self._layer = layer
        self._ahead = 0 if is_causal else convolutions
        self._behind = 2 * convolutions - self._ahead
        self._stride = stride
        self._held: list[Tensor] = []
        self._done = 0  # of the frames that are held

    def over(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        # With map and filter, no chunk stays alive here while later layers run.
        yield from filter(Tensor.numel, map(self._add, chunks))
        if self._ahead:
            yield self._result(self._held[0], self._held[0].shape[2])

    def _add(self, chunk: Tensor) -> Tensor:
        frames = torch.cat([*self._held, chunk], 2)
        ready = frames.shape[2] - self._ahead
        if ready <= self._done:
            self._held = [frames]
            return frames[:, :, :0]
        result = self._result(frames, ready)
        self._done = min(ready, self._behind)
        self._held = [frames[:, :, ready - self._done :].clone()]
        return result

    def _result(self, frames: Tensor, ready: int) -> Tensor:
        start, end = (max(0, (each - 1) * self._stride + 1) for each in (self._done, ready))
        return self._layer(frames)[:, :, start:end]


def _chunks(vae: Any, latents: Tensor, on_device: OnDevice) -> Iterator[Tensor]:
    is_causal = vae.decoder.is_causal

    def sent(work: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda frames: on_device(partial(work, frames))

    def at(path: str) -> Callable[[Tensor], Tensor]:
        return sent(lambda frames, real: real.decoder.get_submodule(path)(frames, causal=is_causal))

    chunks = _Window(at("conv_in"), 1, is_causal).over(latents.split(CHUNK_FRAMES, 2))
    for path, layer in vae.decoder.named_modules():  # in the order that they run
        if isinstance(layer, LTX2VideoResnetBlock3d):
            chunks = _Window(at(path), 2, is_causal).over(chunks)
        elif isinstance(layer, LTX2VideoUpsampler3d):
            longer = _Window(at(path), 1, is_causal, layer.stride[0]).over(chunks)
            chunks = (piece for each in longer for piece in each.split(CHUNK_FRAMES, 2))
    last = _Window(sent(_last_layers), 1, is_causal).over(chunks)
    return map(partial(_as_pixels, vae.decoder.patch_size), last)


def _last_layers(frames: Tensor, vae: Any) -> Tensor:
    decoder = vae.decoder
    active = decoder.conv_act(decoder.norm_out(frames))
    return torch.as_tensor(decoder.conv_out(active, causal=decoder.is_causal))


def _as_pixels(side: int, patches: Tensor) -> Tensor:
    """A patch's channels go through its columns, and within each through its rows."""
    apart = torch.einsum("bcxyfhw->bcfhywx", patches.unflatten(1, (-1, side, side)))
    return apart.flatten(5).flatten(3, 4)


def _finish(pipeline: Any, output: Any) -> tuple[Tensor, Sound]:
    (spectrogram,) = pipeline.audio_vae.decode(output.audio, return_dict=False)
    rate = pipeline.vocoder.config.output_sampling_rate
    return output.frames, Sound.of(pipeline.vocoder(spectrogram), rate)


def _of_step(pipeline: Any, tokens: Tensor, shape: Shape) -> Tensor:
    vae = pipeline.vae
    frames = (shape.frames - 1) // vae.temporal_compression_ratio + 1
    rows, columns = (each // vae.spatial_compression_ratio for each in (shape.height, shape.width))
    own = tokens[:, : frames * rows * columns]  # those of a last frame come after
    mean, deviation = (each.to(own.device) for each in (vae.latents_mean, vae.latents_std))
    unscaled: Tensor = own * deviation / vae.config.scaling_factor + mean
    return unscaled.transpose(1, 2).reshape(1, -1, frames, rows, columns)


LTX2_DECODER = ChunkedDecoder(_finish, _of_step, _chunks)
