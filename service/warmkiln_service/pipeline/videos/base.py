"""What a family of video models declares, beyond what any family does."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image
from torch import Tensor

from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.videos.clips import Sound
from warmkiln_service.pipeline.videos.lengths import Lengths

# Calls a function on the device with the VAE that has weights. After a lack of memory it calls it
# again, so the function must change nothing that it did not make.
OnDevice = Callable[[Callable[[Any], Any]], Any]


@dataclass(frozen=True)
class VideoTraits:
    """What follows from one checkpoint's configs. Counts of values are at the peak, and high."""

    lengths: Lengths
    latent_side: int  # in pixels
    token_side: int  # in pixels. A token is as long as a step of `lengths`.
    values_a_token: int  # in a call of the denoiser
    values_a_frame_pixel: int  # in the VAE, for each pixel of one frame
    values_a_video_pixel: int = 0  # in the VAE, for each pixel of every frame
    has_sound: bool = False
    has_fixed_fps: bool = False  # its sound is made for its own rate


@dataclass(frozen=True)
class Shot:
    """What a request asks of one video."""

    parts: Mapping[str, Any]  # the model's, with no weights
    shape: Shape
    fps: float
    guidance_scale_2: float | None
    guidance_rescale: float
    first: Image | None
    last: Image | None
    has_fixed_steps: bool


@dataclass(frozen=True)
class ChunkedDecoder:
    """It takes over from a pipeline that is asked only for latents."""

    # From the pipeline and its output: the latents as the VAE takes them, and any sound.
    finish: Callable[[Any, Any], tuple[Tensor, Sound | None]]
    # From the pipeline and a step's latents: the same, for a preview.
    of_step: Callable[[Any, Tensor, Shape], Tensor]
    # From the VAE with no weights, and latents: a few frames at a time, from -1 to 1.
    chunks: Callable[[Any, Tensor, OnDevice], Iterator[Tensor]]


@dataclass(frozen=True)
class Filming:
    arguments: Callable[[Shot], Mapping[str, Any]]  # of its pipeline, beside those of an image's
    decoder: ChunkedDecoder | None = None  # with none, the pipeline decodes the whole video
