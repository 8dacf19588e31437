"""Kinds of request: what the fleet counts, and an example request that stands for one."""

from PIL import Image

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln.messages import message
from warmkiln.v1.engine_pb2 import RequestKind
from warmkiln.v1.inference_pb2 import GenerateRequest
from warmkiln_service.config.settings import Settings
from warmkiln_service.pipeline.components.image_attention import MAX_IMAGE_PROMPTS
from warmkiln_service.pipeline.families.base import given_frames
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.loading.add_on_kinds import CONTROLNET, example_control
from warmkiln_service.pipeline.model import Model
from warmkiln_service.rpc.requests.checks import check_count, check_range, inside
from warmkiln_service.rpc.requests.references import SHORTEST_SIDE
from warmkiln_service.rpc.requests.shapes import shape_message
from warmkiln_service.serving.catalog.repository import ModelRepository

_STEPS = 20  # enough for a refiner to get some


def kind_of(request: GenerateRequest, job: Job) -> RequestKind:
    shape = job.request_shape
    hires_width, hires_height = shape.hires or (0, 0)
    return RequestKind(
        model=job.model.name,
        shape=shape_message(shape.shape),
        task=shape.task,
        hires_width=hires_width,
        hires_height=hires_height,
        refiner=shape.refiner.name if shape.refiner else "",
        vae=request.vae,
        controlnets=[each.name for each in request.controls],
        ip_adapters=[each.name for each in request.image_prompts],
        reference_images=shape.references,
        has_loras=bool(job.patches),
        has_negative_prompt=shape.has_negative,
        upscaler=request.upscale.name,
        hires_upscaler=request.hires.upscaler,
    )


def example_of(
    kind: RequestKind, model: Model, repository: ModelRepository, limits: Settings
) -> GenerateRequest:
    """It has the kind's sizes, passes and add-ons, for the checks that any request gets."""
    if (task := kind.task or model.traits.tasks[0]) not in model.traits.tasks:
        advice = suggestion(task, model.traits.tasks)
        raise InvalidArgumentError(
            f"{model.name} has no task {quoted(task)}; {advice}", field="task"
        )
    check_count("controlnets", len(kind.controlnets), limits.max_controls)
    check_count("ip_adapters", len(kind.ip_adapters), MAX_IMAGE_PROMPTS)
    check_range("reference_images", kind.reference_images, 0, model.traits.references)
    picture = Image.new("RGB", (SHORTEST_SIDE, SHORTEST_SIDE), "white")
    hires: dict[str, object] = {
        "width": kind.hires_width,
        "height": kind.hires_height,
        "strength": 1,
    }
    hires |= {"upscaler": kind.hires_upscaler}
    controls = []
    for index, name in enumerate(kind.controlnets):
        with inside(f"controls[{index}]"):
            controls.append(
                example_control(name, repository.find(CONTROLNET, name, "name"), picture)
            )
    has_first, has_last = given_frames(task)
    fields = {
        "model": model.name,
        "width": kind.shape.width or model.defaults.width,
        "height": kind.shape.height or model.defaults.height,
        "steps": min(_STEPS, limits.max_steps),
        "strength": 1,
        "init_image": picture if has_first or task in ("image", "inpaint") else None,
        "last_image": picture if has_last else None,
        "frames": kind.shape.frames,
        "mask_image": picture if task == "inpaint" else None,
        "reference_images": [picture] * max(kind.reference_images, task == "edit"),
        "hires": hires if kind.hires_width or kind.hires_height else None,
        "upscale": {"name": kind.upscaler, "scale": 1} if kind.upscaler else None,
        "refiner": kind.refiner,
        "vae": kind.vae,
        "controls": controls,
        "image_prompts": [{"name": each, "image": picture} for each in kind.ip_adapters],
    }
    return message(GenerateRequest, fields)
