"""A request as it really ran, for an image's text chunk."""

from collections.abc import Sequence
from typing import Any

from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.pipeline.job import Job
from warmkiln_service.rpc.requests.loras import LoraRequest


def parameters_of(
    request: pb.GenerateRequest, job: Job, loras: Sequence[LoraRequest]
) -> dict[str, Any]:
    """In GenerateRequest's own names, less the seed and the input images."""
    request_shape = job.request_shape
    first = job.passes[0]
    last = job.passes[-1]
    always = {
        "model": job.model.name,
        "model_hash": job.model.hash,
        "prompt": job.prompt,
        "width": request_shape.shape.width,
        "height": request_shape.shape.height,
        "steps": first.steps,
        "guidance_scale": job.guidance_scale,
        "scheduler": job.scheduler,
    }
    always |= {"keep_unmasked": bool(last.kept)} if first.mask else {}
    controls = zip(request.controls, job.controls, strict=True)
    size: dict[str, Any] = dict(zip(("width", "height"), request_shape.hires or (), strict=False))
    upscaler = {"upscaler": request.hires.upscaler} if request.hires.upscaler else {}
    scale = {"scale": request.upscale.scale} if request.upscale.HasField("scale") else {}
    if_used = {
        "negative_prompt": job.negative_prompt,
        "clip_skip": job.clip_skip,
        "prior_steps": job.prior_steps,
        "deep_cache_interval": job.deep_cache_interval > 1 and job.deep_cache_interval,
        "step_cache_threshold": job.step_cache_threshold,
        "vae": request.vae,
        "timestep_spacing": job.timestep_spacing,
        "flow_shift": job.flow_shift,
        "guidance_rescale": request_shape.shape.guided and job.guidance_rescale,
        "mask_blur": last.kept and job.mask_blur,
        "mask_reading": first.mask
        and request.mask_reading
        and pb.MaskReading.Name(request.mask_reading),
        "prompt_syntax": request.prompt_syntax and pb.PromptSyntax.Name(request.prompt_syntax),
        "image_prompts": [
            {"name": each.name, "scale": own.scale}
            for each, own in zip(request.image_prompts, job.image_prompts, strict=True)
        ],
        "skip_defaults": list(dict.fromkeys(request.skip_defaults)),
        "png_text": request.png_text,
        "strength": first.image and first.strength,
        "loras": [
            {"name": each.name, "scale": each.scale, "text_encoder_scale": each.text_encoder_scale}
            for each in loras
        ],
        "controls": [
            {"name": each.name, "scale": own.scale, **_set(each)} for each, own in controls
        ],
        "hires": size and {**size, "steps": last.steps, "strength": last.strength, **upscaler},
        "upscale": request_shape.upscaler and {"name": request.upscale.name, **scale},
        "refiner": request_shape.refiner
        and {"model": request_shape.refiner.name, "start": job.refiner_start},
    }
    return always | {name: value for name, value in if_used.items() if value}


def _set(control: pb.Control) -> dict[str, object]:
    return {f.name: each for f, each in control.ListFields() if f.name in ("start", "end", "mode")}
