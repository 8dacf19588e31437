"""Tiny video models on disk, requests for them, and what diffusers makes of those."""

import inspect
import io
import math

import av
import diffusers
import numpy as np
import torch
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT
from PIL import Image

from tests.support.transformer_models import heedful, save
from tests.support.video_models import PIPELINES
from warmkiln.messages import message
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.pipeline.families.modular import quieten

_FRAME_FIELDS = {
    "video": (),
    "video_from_first": ("init_image",),
    "video_from_last": ("last_image",),
    "video_from_both": ("init_image", "last_image"),
}
TASKS = dict.fromkeys(PIPELINES, ("video",)) | {
    "wan-first": ("video_from_first",),
    "wan-both": ("video_from_both",),
    "wan-experts-first": ("video_from_first", "video_from_both"),
    "wan-5b": ("video", "video_from_first"),
    "ltx2": tuple(_FRAME_FIELDS),
    "ltx2-perturbed": tuple(_FRAME_FIELDS),
}
LENGTHS = dict.fromkeys(PIPELINES, (9, 17)) | {"minimax": (124, 141), "latte": (16, 16)}


def picture(seed, size=(64, 64)):
    colours = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def request_for(model, task=None, **changes):
    fields = {"model": model, "prompt": "a red ball", "width": 64, "height": 64, "steps": 3}
    fields |= {"frames": LENGTHS[model][0], "seed": 7, "video_format": "lossless"} | changes
    given = enumerate(_FRAME_FIELDS[task or TASKS[model][0]])
    return {name: picture(at, (fields["width"], fields["height"])) for at, name in given} | fields


def generate(kiln, **fields):
    return kiln._ask("Generate", message(pb.GenerateRequest, fields), None)


def streamed(kiln, preview_every, **fields):
    given = {"request": fields, "preview_every": preview_every}
    return list(kiln._stub.GenerateStream(message(pb.GenerateStreamRequest, given)))


def frames_in(video):
    with av.open(io.BytesIO(video.data)) as file:
        return np.stack([each.to_ndarray(format="rgb24") for each in file.decode(video=0)])


def sound_in(video):
    """A row for each channel, and the rate."""
    with av.open(io.BytesIO(video.data)) as file:
        stream = file.streams.audio[0]
        planar = av.AudioResampler("fltp")
        pieces = [p.to_ndarray() for each in file.decode(stream) for p in planar.resample(each)]
        return np.concatenate(pieces, 1), stream.rate


def worst_psnr(first, second):
    """Of any one frame."""
    assert first.shape == second.shape
    error = ((first.astype(float) - second) ** 2).mean((1, 2, 3)).max()
    return 10 * math.log10(255**2 / error) if error else math.inf


class VideoZoo:
    """It writes each model when that is first asked for."""

    def __init__(self, home):
        self.home = home
        self._pipelines = {}

    def pipeline(self, name):
        if name not in self._pipelines:
            with torch.random.fork_rng():
                torch.manual_seed(0)
                self._pipelines[name] = made = PIPELINES[name]()
                for part in ("transformer", "transformer_2"):
                    if module := getattr(made, part, None):
                        heedful(module)
            save(made, self.home / name)
        return self._pipelines[name]

    def settings(self, *names):
        for each in names:
            self.pipeline(each)
        return {"models": {each: str(self.home / each) for each in names}}

    def film(self, model, pipeline=None, arguments=None, **request):
        """diffusers' frames and sound for a request, with its own defaults and these arguments."""
        pipeline = _for_the_task(pipeline or self.pipeline(model), request)
        given = {
            "prompt": request["prompt"],
            **{name: request[name] for name in ("width", "height")},
            "video_length" if model == "latte" else "num_frames": request["frames"],
            "num_inference_steps": request["steps"],
            "generator": torch.Generator().manual_seed(request["seed"]),
            "output_type": "np",
            **_USUAL.get(model, {}),
            **_given_frames(pipeline, request),
            **(arguments or {}),
        }
        if isinstance(pipeline, diffusers.ModularPipeline):
            quieten(pipeline._blocks, {"disable": True})
            output = pipeline(**given, output=["videos", "audio"])
        else:
            pipeline.set_progress_bar_config(disable=True)
            output = pipeline(**given)
        frames = output["videos" if "videos" in output else "frames"][0]
        sound = output["audio"][0].clamp(-1, 1).numpy() if "audio" in output else None
        return (frames * 255).round().astype(np.uint8), sound


# Where a model's makers differ from the defaults of diffusers' call.
_USUAL = {
    "wan-experts": {"guidance_scale": 4.0, "guidance_scale_2": 3.0},
    "wan-experts-first": {"guidance_scale": 3.5},
    "ltx2": {"negative_prompt": DEFAULT_NEGATIVE_PROMPT},
    "ltx2-perturbed": {"negative_prompt": DEFAULT_NEGATIVE_PROMPT},
}


def _for_the_task(pipeline, request):
    kind = type(pipeline)
    if kind is diffusers.WanPipeline and "init_image" in request:
        kind = diffusers.WanImageToVideoPipeline
    elif kind is diffusers.LTX2Pipeline and "last_image" in request:
        kind = diffusers.LTX2ConditionPipeline
    elif kind is diffusers.LTX2Pipeline and "init_image" in request:
        kind = diffusers.LTX2ImageToVideoPipeline
    else:
        return pipeline
    taken = inspect.signature(kind).parameters
    held = {**pipeline.config, **pipeline.components}
    return kind(**{name: each for name, each in held.items() if name in taken})


def _given_frames(pipeline, request):
    first, last = request.get("init_image"), request.get("last_image")
    if isinstance(pipeline, diffusers.LTX2ConditionPipeline):
        ends = (0, first), (-1, last)
        return {"conditions": [LTX2VideoCondition(each, at) for at, each in ends if each]}
    return {name: each for name, each in {"image": first, "last_image": last}.items() if each}
