"""Each field that a caller sets takes effect, or the response says why it had none.

A new field must be listed here, or else every request that sets it fails.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import get_args

from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.models import Spacing
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.schedulers import SIMPLE
from warmkiln_service.pipeline.stages.pipelines import arguments_of

Reason = Callable[[pb.GenerateRequest, Job], str]  # empty if the field took effect


def takes(model: Model, argument: str) -> bool:
    """Whether a generic pipeline has it. A declared family's are all known."""
    return not model.family.is_generic or argument in arguments_of(model.family.pipeline)


def warnings_for(request: pb.GenerateRequest, job: Job) -> Iterator[str]:
    for field, _ in request.ListFields():
        if reason := REASONS[field.name](request, job):
            yield f"{field.name} had no effect, because {reason}"


def _used_or_refused(request: pb.GenerateRequest, job: Job) -> str:
    return ""


def _as_argument(name: str) -> Reason:
    return lambda request, job: "" if takes(job.model, name) else _lacks(job)


def _lacks(job: Job) -> str:
    return f"{job.model.name} does not take one"


def _steps(request: pb.GenerateRequest, job: Job) -> str:
    if job.model.traits.fixed_steps and request.steps != job.passes[0].steps:
        return f"the checkpoint of {job.model.name} fixes them at {job.passes[0].steps}"
    return _as_argument("num_inference_steps")(request, job)


def _guidance(request: pb.GenerateRequest, job: Job) -> str:
    is_unused = job.model.traits.guidance == "unused" and request.guidance_scale > 1
    return f"{job.model.name} does not use guidance" if is_unused else ""


def _under_guidance(job: Job, is_taken: bool) -> str:
    if not (is_taken and job.model.traits.runs_negative):
        return _lacks(job)
    return "" if job.request_shape.shape.guided else "guidance is off"


def _strength(request: pb.GenerateRequest, job: Job) -> str:
    kind = job.model.pipeline_class(job.request_shape.task)
    is_used = job.request_shape.task != "text" and "strength" in arguments_of(kind)
    return "" if is_used else "no image is being changed"


def _with_a_mask(request: pb.GenerateRequest, job: Job) -> str:
    return "" if job.request_shape.task == "inpaint" else "there is no mask"


def _mask_blur(request: pb.GenerateRequest, job: Job) -> str:
    return _with_a_mask(request, job) or ("" if job.passes[-1].kept else "keep_unmasked is false")


def _spacing(request: pb.GenerateRequest, job: Job) -> str:
    model = job.model
    steps = job.passes[0].steps
    if job.timestep_spacing == SIMPLE:
        is_used = job.sampling.schedule(model.parts["scheduler"]) == SIMPLE
    else:
        others = (replace(job.sampling, spacing=s) for s in get_args(Spacing) if s != SIMPLE)
        is_used = len({model.timesteps(each, steps) for each in others}) > 1
    return "" if is_used else f"the scheduler {job.scheduler} spaces its steps itself"


def _flow_shift(request: pb.GenerateRequest, job: Job) -> str:
    if job.flow_shift is None:
        is_flow = job.model.parts["scheduler"].config.get("use_flow_sigmas")
        return f"{job.model.name} {'takes no fixed shift' if is_flow else 'is not a flow model'}"
    return "" if any(each.steps > 1 for each in job.passes) else "one step has nothing to shift"


def _step_cache(request: pb.GenerateRequest, job: Job) -> str:
    if job.step_cache_threshold == request.step_cache_threshold:
        return ""
    if job.controls and job.model.family.steering:
        return "a ControlNet adds to the blocks that it would skip"
    return f"{job.model.name} has no transformer with repeated blocks"


def _second_guidance(request: pb.GenerateRequest, job: Job) -> str:
    has_experts = bool(job.model.family.denoisers[1:])
    return _under_guidance(job, has_experts and takes(job.model, "guidance_scale_2"))


def _image_format(request: pb.GenerateRequest, job: Job) -> str:
    return f"{job.model.name} makes videos" if job.model.traits.video else ""


def _video_format(request: pb.GenerateRequest, job: Job) -> str:
    return "" if job.model.traits.video else f"{job.model.name} makes images"


def _mask_reading(request: pb.GenerateRequest, job: Job) -> str:
    return _image_format(request, job) or ("" if request.init_image else "there is no image")


def _png_text(request: pb.GenerateRequest, job: Job) -> str:
    if request.png_text and job.model.traits.video:
        return _image_format(request, job)
    is_png = request.image_format in (pb.IMAGE_FORMAT_UNSPECIFIED, pb.IMAGE_FORMAT_PNG)
    return "the image is not a PNG" if request.png_text and not is_png else ""


REASONS: Mapping[str, Reason] = MappingProxyType(
    {
        **dict.fromkeys(
            (
                *("model", "model_hash", "prompt", "width", "batch_size", "seed", "scheduler"),
                *("miss_policy", "deep_cache_interval", "loras", "init_image"),
                *("mask_image", "controls", "hires", "refiner", "vae", "clip_skip", "prior_steps"),
                *("skip_defaults", "reference_images", "image_prompts", "prompt_syntax"),
                *("upscale", "frames", "fps", "last_image"),
            ),
            _used_or_refused,
        ),
        "height": _as_argument("height"),
        "steps": _steps,
        "guidance_scale": _guidance,
        "negative_prompt": lambda _, job: _under_guidance(job, takes(job.model, "negative_prompt")),
        "guidance_rescale": lambda _, job: _under_guidance(job, job.model.family.rescales_guidance),
        "strength": _strength,
        "keep_unmasked": _with_a_mask,
        "mask_blur": _mask_blur,
        "mask_reading": _mask_reading,
        "timestep_spacing": _spacing,
        "flow_shift": _flow_shift,
        "png_text": _png_text,
        "image_format": _image_format,
        "video_format": _video_format,
        "guidance_scale_2": _second_guidance,
        "step_cache_threshold": _step_cache,
    }
)
