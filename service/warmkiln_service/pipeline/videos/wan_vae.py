"""Wan's VAE, one latent frame at a time. It is causal, so the result is exact."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from torch import Tensor, nn

from warmkiln_service.pipeline.videos.base import ChunkedDecoder, OnDevice


def _unscaled(pipeline: Any, latents: Tensor) -> Tensor:
    config = pipeline.vae.config
    mean, deviation = (
        latents.new_tensor(config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std")
    )
    return latents * deviation + mean


def _chunks(vae: Any, latents: Tensor, on_device: OnDevice) -> Iterator[Tensor]:
    # Each convolution's last inputs. The request holds them, as others use the VAE meanwhile.
    recent = [None for each in vae.decoder.modules() if isinstance(each, nn.Conv3d)]
    for at, latent in enumerate(latents.split(1, 2)):
        frames, recent = on_device(partial(_decoded, latent, recent, at == 0))
        yield frames


def _decoded(
    latent: Tensor, before: list[Any], is_first: bool, vae: Any
) -> tuple[Tensor, list[Any]]:
    after = list(before)
    frames = vae.decoder(
        vae.post_quant_conv(latent), feat_cache=after, feat_idx=[0], first_chunk=is_first
    )
    return unpatchify(frames, vae.config.patch_size or 1), after


WAN_DECODER = ChunkedDecoder(
    finish=lambda pipeline, output: (_unscaled(pipeline, output.frames), None),
    of_step=lambda pipeline, latents, shape: _unscaled(pipeline, latents),
    chunks=_chunks,
)
