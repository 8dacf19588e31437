"""Which engines a request needs. The real pipelines are run on proxy modules that compute nothing.

Shapes have this one source, so Compile and Generate cannot disagree.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

from warmkiln.errors import InvalidArgumentError
from warmkiln_service.backends.base import Signature, Tensors
from warmkiln_service.models.parts import Part
from warmkiln_service.models.weights import CPU
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.call import Call, Compute
from warmkiln_service.pipeline.clock import TimedStage
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.controls.base import Control
from warmkiln_service.pipeline.families.base import given_frames
from warmkiln_service.pipeline.images.image_prompts import ImagePrompt
from warmkiln_service.pipeline.job import Job, Pass, RequestShape
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.stages.generic import denoiser_calls
from warmkiln_service.pipeline.stages.hooks import Hooks
from warmkiln_service.pipeline.stages.sequence import perform
from warmkiln_service.pipeline.stages.upscaling import tile_call
from warmkiln_service.pipeline.tracing.dry_modules import SkippingArithmetic, dry_module

_PRIOR_STEPS = 2  # the fewest that Kandinsky's can do
_CACHING_STEPS = 2  # a first step may fill a cache that the others read


class _SeenEnoughError(Exception):
    """A pipeline has shown all that a dry run is for."""


def trace_shapes(request_shape: RequestShape) -> list[Call]:
    """An upscaler has one call, whatever comes before it."""
    upscaling = [tile_call(each) for each in request_shape.upscalers]
    if request_shape.task == "upscale":
        return upscaling
    return [*_drawing_calls(replace(request_shape, upscaler=None, hires_upscaler=None)), *upscaling]


def _drawing_calls(request_shape: RequestShape) -> list[Call]:
    model = request_shape.model
    calls = dict[Call, Call]()
    if model.family.is_opaque:
        return denoiser_calls(request_shape)

    def record(call: Call, inputs: Tensors) -> Tensors:
        tensors = ((name, each) for name, each in inputs.items() if isinstance(each, Tensor))
        signature: Signature = {name: tuple(each.shape) for name, each in tensors}
        if call in calls and call.component.name == "vae_encoder":  # references share its engine
            signature = max(signature, calls[call].signature, key=lambda it: prod(it["sample"]))
        calls[call] = replace(call, signature=signature)
        outputs = _blank(call, inputs)
        if call.component.name == "vae_decoder":
            _check_size(call, outputs["output"])
        return outputs

    _perform(_shortest_job(request_shape), record)
    return list(calls.values())


def dry_run(request_shape: RequestShape, watched: Component, watch: Compute, prompt: str) -> None:
    """`watch` gets the calls of that component."""

    def compute(call: Call, inputs: Tensors) -> Tensors:
        if watched.stage == "text" and call.component.stage == "denoise":
            raise _SeenEnoughError
        return (watch if call.component.name == watched.name else _blank)(call, inputs)

    family = request_shape.model.family
    # MiniMax-H3 counts its last sigma as a step.
    steps = _CACHING_STEPS + bool(family.is_generic and family.filming)
    with suppress(_SeenEnoughError):
        _perform(replace(_shortest_job(request_shape, steps), prompt=prompt), compute)


def _blank(call: Call, inputs: Tensors) -> Tensors:
    if call.component.blank:
        return call.component.blank(call.part.value.config, inputs)
    with SkippingArithmetic():
        return call.component.run_eager(dry_module(call.part, "fp32"), "fp32", inputs)


def _perform(job: Job, compute: Compute) -> None:
    family = job.model.family
    dry = cache(partial(dry_module, precision="fp32"))
    device = job.model.device if family.readers else CPU  # where dry text encoders run

    def on_device(call: Call, inputs: Tensors) -> Tensors:
        outputs: Tensors = compute(call, inputs)
        return dict(tree_map_only(Tensor, lambda t: t.to(device) if t.is_cpu else t, outputs))

    def with_modules(
        parts: Sequence[Part], stage: TimedStage, work: Callable[..., Any], working: int = 0
    ) -> Any:
        if stage == "decode":
            raise _SeenEnoughError
        with SkippingArithmetic():
            return work(*map(dry, parts))

    perform(job, Hooks(on_device, device, with_modules, is_dry=True))


def _check_size(call: Call, pictures: Tensor) -> None:
    """Some pipelines take no notice of the size that they are asked for."""
    height, width = pictures.shape[-2:]
    if (width, height) != (call.shape.width, call.shape.height):
        raise InvalidArgumentError(
            f"{call.model.name} cannot do that task at {call.shape.width}x{call.shape.height}; "
            f"the nearest valid size is {width}x{height}",
            field="width",
        )


def _shortest_job(request_shape: RequestShape, steps: int = 1) -> Job:
    """It has every kind of step that the request shape calls for."""
    interval = 2 if request_shape.shape.deep_cache else 1
    model = request_shape.model
    has_first, has_last = given_frames(request_shape.task)
    has_an_image = has_first or request_shape.task in ("image", "inpaint")
    usual_size = model.traits.defaults.width, model.traits.defaults.height

    def shortest_pass(shape: Shape) -> Pass:
        blank = Image.new("RGB", (shape.width, shape.height))
        # The first reference may be read at the output's size, and there must be memory for that.
        largest = max(usual_size, blank.size, key=prod)
        sizes = (usual_size if at else largest for at in range(request_shape.references))
        return Pass(
            steps=steps * interval * (2 if request_shape.refiner else 1),
            image=blank if has_an_image else None,
            mask=blank if request_shape.task == "inpaint" else None,
            controls=(blank,) * len(request_shape.controlnets),
            references=tuple(Image.new("RGB", size) for size in sizes),
            last_image=blank if has_last else None,
        )

    return Job(
        request_shape,
        tuple(map(shortest_pass, request_shape.shapes)),
        guidance_scale=model.traits.guided_above + bool(request_shape.shape.guided),
        negative_prompt="a" if request_shape.has_negative else "",
        scheduler="euler" if "euler" in model.schedulers else schedulers.DEFAULT,
        deep_cache_interval=interval,
        prior_steps=_PRIOR_STEPS,
        controls=(Control(),) * len(request_shape.controlnets),
        refiner_start=0.6,
        fps=model.defaults.fps,
        image_prompts=tuple(
            ImagePrompt(each, each.pixels_of(Image.new("RGB", (8, 8))), 1)
            for each in request_shape.ip_adapters
        ),
    )
