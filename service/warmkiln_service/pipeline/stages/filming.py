"""The stage that makes one video, and hands its frames to the encoder as they are decoded."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers import SchedulerMixin
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.components.autoencoders import latent_channels
from warmkiln_service.pipeline.images.pictures import Pixels
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.proxies.transfers import upload, without_waiting
from warmkiln_service.pipeline.stages.base import Batch
from warmkiln_service.pipeline.stages.generic import call_pipeline, with_its_modules
from warmkiln_service.pipeline.stages.hooks import Hooks
from warmkiln_service.pipeline.videos.base import ChunkedDecoder, Shot
from warmkiln_service.pipeline.videos.clips import Clip, Frames, Sound, from_signed, one_by_one
from warmkiln_service.pipeline.working_memory import video_vae_bytes

_LONGEST_PREVIEW_SIDE = 512
# Where a pipeline that decodes its own sound has the rate of that: a part, and its setting.
_SAMPLING_RATES = (
    ("vocoder", "output_sampling_rate"),
    ("audio_vae", "sampling_rate"),
    ("audio_vae", "sample_rate"),
    ("sound_tokenizer", "sampling_rate"),
)


class _CaughtError(Exception):
    """The safety checker has caught a frame."""


@dataclass(frozen=True)
class Film:
    index: int

    def run(self, job: Job, hooks: Hooks, batch: Batch) -> Batch:
        filming = job.model.family.filming
        assert filming, "only such a family has this stage"
        arguments = filming.arguments(_shot_of(job))
        if filming.decoder:
            chunks, sound = self._in_chunks(job, hooks, arguments, filming.decoder)
        else:
            chunks, sound = self._whole(job, hooks, arguments)
        clip = Clip(chunks, job.fps, job.seeds[self.index], sound)
        if not hooks.safety_checker:
            hooks.on_clip(clip)
            return batch
        try:
            hooks.on_clip(replace(clip, chunks=_checked(job.model, hooks, chunks), caught=False))
        except _CaughtError:
            shape = job.request_shape.shape
            black = [np.zeros((1, shape.height, shape.width, 3), np.uint8)] * shape.frames
            hooks.on_clip(replace(clip, chunks=black, sound=None, caught=True))
        return batch

    def _in_chunks(
        self, job: Job, hooks: Hooks, arguments: Mapping[str, Any], decoder: ChunkedDecoder
    ) -> tuple[Iterable[Frames], Sound | None]:
        decoded = partial(_decoded, job, hooks, decoder)

        def glimpse(pipeline: Any, latents: Tensor) -> Pixels:
            every = decoder.of_step(pipeline, latents, job.request_shape.shape)
            (frames,) = decoded(every.narrow(2, every.shape[2] // 2, 1))
            picture = Image.fromarray(frames[0])
            picture.thumbnail((_LONGEST_PREVIEW_SIDE, _LONGEST_PREVIEW_SIDE))
            return np.asarray(picture)

        def denoise(modules: Mapping[str, Any]) -> tuple[Tensor, Sound | None]:
            if hooks.is_dry:  # even with no weights, the VAE would take seconds
                vars(modules["vae"])["encode"] = partial(_blank_latents, job.model)
            asked = {**arguments, "output_type": "latent"}
            return decoder.finish(*call_pipeline(job, hooks, modules, self.index, asked, glimpse))

        def compute(call: Call, inputs: Tensors) -> Tensors:
            """The timesteps have stayed on the host."""
            uploaded = tree_map_only(Tensor, partial(upload, device=hooks.device), inputs)
            return hooks.compute(call, uploaded)

        with without_waiting(hooks.device):
            latents, sound = with_its_modules(job, replace(hooks, compute=compute), denoise)
        return decoded(latents), sound

    def _whole(
        self, job: Job, hooks: Hooks, arguments: Mapping[str, Any]
    ) -> tuple[Iterable[Frames], Sound | None]:
        model = job.model

        def draw(modules: Mapping[str, Any]) -> Any:
            # A scheduler for the sound holds a request's state too.
            own = {
                name: copy.deepcopy(each)
                for name, each in model.parts.items()
                if isinstance(each, SchedulerMixin) and name != "scheduler"
            }
            return call_pipeline(job, hooks, {**modules, **own}, self.index, arguments)[1]

        output = with_its_modules(job, hooks, draw)
        videos = _first_among(output, "frames", "videos", "video")
        frames = output["images"] if videos is None else videos
        is_a_batch = isinstance(frames[0], list) or np.ndim(frames[0]) > 3
        chunks = one_by_one(frames[0] if is_a_batch else frames)
        return _compared(chunks, job, hooks), _sound_in(output, model, hooks)


def _shot_of(job: Job) -> Shot:
    model = job.model
    has_schedule = job.sampling.schedule(model.parts["scheduler"])
    return Shot(
        parts=model.parts,
        shape=job.request_shape.shape,
        fps=job.fps,
        guidance_scale_2=job.guidance_scale_2,
        guidance_rescale=job.guidance_rescale,
        first=job.passes[0].image,
        last=job.passes[0].last_image,
        has_fixed_steps=model.traits.fixed_steps and not has_schedule,
    )


def _decoded(job: Job, hooks: Hooks, decoder: ChunkedDecoder, latents: Tensor) -> Iterator[Frames]:
    vae = job.model.held["vae"]
    dtype = DTYPES[job.model.placed_modules.own[vae].precision]
    working = video_vae_bytes(job.model, replace(job.request_shape.shape, frames=1))

    def on_device(work: Any) -> Any:
        return hooks.with_modules([vae], "decode", work, working)

    return map(from_signed, decoder.chunks(vae.value, latents.to(dtype), on_device))


def _blank_latents(model: Model, pixels: Tensor) -> AutoencoderKLOutput:
    video = model.traits.video
    assert video
    rows, _, frames, *sides = pixels.shape
    channels = 2 * latent_channels(model.parts["vae"].config)
    length = (frames - 1) // video.lengths.step + 1
    blank = pixels.new_zeros(rows, channels, length, *(each // video.latent_side for each in sides))
    return AutoencoderKLOutput(DiagonalGaussianDistribution(blank))


def _compared(frames: Iterable[Frames], job: Job, hooks: Hooks) -> Iterator[Frames]:
    """An undeclared pipeline may round a size or a length in a way that its configs do not show."""
    count = height = width = 0
    for each in frames:
        length, height, width, _ = each.shape
        count += length
        yield each
    asked = job.request_shape.shape
    if (count, width, height) != (asked.frames, asked.width, asked.height):
        hooks.warn(
            f"{job.model.name} made {count} frames at {width}x{height}, and not {asked.frames} at "
            f"{asked.width}x{asked.height}"
        )


def _checked(model: Model, hooks: Hooks, chunks: Iterable[Frames]) -> Iterator[Frames]:
    for frames in chunks:
        pictures = [Image.fromarray(each) for each in frames]
        seen = model.parts["feature_extractor"](pictures, return_tensors="pt").pixel_values
        # The checker blackens the images that it is given, so it gets some that nothing reads.
        blanks = torch.zeros(len(frames), 1)
        if any(hooks.safety_checker(clip_input=seen.to(hooks.device), images=blanks)[1]):
            raise _CaughtError
        yield frames


def _sound_in(output: Mapping[str, Any], model: Model, hooks: Hooks) -> Sound | None:
    if (waves := _first_among(output, "audio", "sound")) is None:
        return None
    stated = (model.parts[n].config.get(key) for n, key in _SAMPLING_RATES if n in model.parts)
    if rate := output.get("sampling_rate") or next(filter(None, stated), None):
        return Sound.of(waves, int(rate))
    hooks.warn(f"the sound was left out, because no part of {model.name} gives its sampling rate")
    return None


def _first_among(output: Mapping[str, Any], *names: str) -> Any:
    return next((output[each] for each in names if output.get(each) is not None), None)
