"""Which engines a request needs. The real pipelines are run on proxy modules that compute nothing.

Shapes have this one source, so Compile and Generate cannot disagree.
"""

from dataclasses import replace

from PIL import Image

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline import passes, schedulers
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.job import Job, Pass, RequestShape
from warmkiln_service.pipeline.shape import Shape

_PRIOR_STEPS = 2  # the fewest that Kandinsky's can do


def trace_shapes(request_shape: RequestShape) -> list[Call]:
    model, calls = request_shape.model, dict[Call, Call]()
    if model.family.eager_reason:
        whole = model.family.denoiser
        shape = replace(request_shape.shape, prompt_tokens=0)
        return [Call(whole, model.held[whole.part], shape, model)]

    def record(call: Call, inputs: Tensors) -> Tensors:
        signature = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        calls[call] = replace(call, signature=signature)
        outputs = call.component.blank(call.part.value.config, inputs)
        return {k: v.to(model.device) if v.is_cpu else v for k, v in outputs.items()}

    passes.perform(_shortest_job(request_shape), passes.Hooks(record))
    return list(calls.values())


def _shortest_job(request_shape: RequestShape) -> Job:
    """It has every kind of step that the request shape calls for."""
    interval = 2 if request_shape.shape.deep_cache else 1

    def shortest_pass(shape: Shape) -> Pass:
        blank = Image.new("RGB", (shape.width, shape.height))
        return Pass(
            steps=interval * (2 if request_shape.refiner else 1),
            image=blank if request_shape.task != "text" else None,
            mask=blank if request_shape.task == "inpaint" else None,
            controls=(blank,) * len(request_shape.controlnets),
        )

    return Job(
        request_shape,
        tuple(map(shortest_pass, request_shape.shapes)),
        guidance_scale=2.0 if request_shape.shape.guided else 1.0,
        negative_prompt="a" if request_shape.has_negative else "",
        scheduler="euler" if "euler" in request_shape.model.schedulers else schedulers.DEFAULT,
        deep_cache_interval=interval,
        prior_steps=_PRIOR_STEPS,
        control_scales=(1.0,) * len(request_shape.controlnets),
        refiner_start=0.6,
    )
