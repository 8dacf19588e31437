"""Which engines a request needs. The real pipelines are run on stand-ins that compute nothing.

Shapes have this one source, so Compile and Generate cannot disagree.
"""

from dataclasses import replace

from PIL import Image

from warmkiln_service.backends.base import Tensors
from warmkiln_service.pipeline import passes, schedulers
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.job import Job, Outline, Pass
from warmkiln_service.pipeline.shape import Shape

_PRIOR_STEPS = 2  # the fewest that Kandinsky's can do


def rehearse(outline: Outline) -> list[Call]:
    model, calls = outline.model, dict[Call, Call]()
    if model.family.eager_reason:
        whole = model.family.denoiser
        shape = replace(outline.shape, prompt_tokens=0)
        return [Call(whole, model.held[whole.part], shape, model)]

    def record(call: Call, inputs: Tensors) -> Tensors:
        signature = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        calls[call] = replace(call, signature=signature)
        outputs = call.component.blank(call.part.value.config, inputs)
        return {k: v.to(model.device) if v.is_cpu else v for k, v in outputs.items()}

    passes.perform(_shortest_job(outline), passes.Crew(record))
    return list(calls.values())


def _shortest_job(outline: Outline) -> Job:
    """It has every kind of step that the outline calls for."""
    interval = 2 if outline.shape.deep_cache else 1

    def shortest_pass(shape: Shape) -> Pass:
        blank = Image.new("RGB", (shape.width, shape.height))
        return Pass(
            steps=interval * (2 if outline.refiner else 1),
            image=blank if outline.task != "text" else None,
            mask=blank if outline.task == "inpaint" else None,
            controls=(blank,) * len(outline.controlnets),
        )

    return Job(
        outline,
        tuple(map(shortest_pass, outline.shapes)),
        guidance_scale=2.0 if outline.shape.guided else 1.0,
        negative_prompt="a" if outline.has_negative else "",
        scheduler="euler" if "euler" in outline.model.schedulers else schedulers.DEFAULT,
        deep_cache_interval=interval,
        prior_steps=_PRIOR_STEPS,
        control_scales=(1.0,) * len(outline.controlnets),
        refiner_start=0.6,
    )
