"""Which engines a shape needs. The real pipeline is run on stand-ins that compute nothing.

Shapes have this one source, so Compile and Generate cannot disagree.
"""

from dataclasses import dataclass, replace

from warmkiln_service.backends.base import Signature, Tensors
from warmkiln_service.pipeline import script
from warmkiln_service.pipeline.components import VAE_ENCODER, Component
from warmkiln_service.pipeline.job import Job, Shape
from warmkiln_service.pipeline.model import Model


@dataclass(frozen=True)
class Call:
    component: Component
    shape: Shape
    signature: Signature


def rehearse(model: Model, shape: Shape) -> list[Call]:
    calls: dict[Component, Call] = {}

    def record(component: Component, inputs: Tensors) -> Tensors:
        signature = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        calls[component] = Call(component, _own_shape(model, component, shape), signature)
        outputs = component.blank(model.parts[component.part].config, inputs)
        return {k: v.to(model.device) if v.is_cpu else v for k, v in outputs.items()}

    empty, steps = model.prompts.tokenize(""), 2 if shape.deep_cache else 1
    job = Job(model, shape, empty, empty, steps, 2.0 if shape.guided else 1.0, 0, "euler", steps)
    script.perform(
        script.prepare(job, record, {"safety_checker": None}), job, record, output_type="pt"
    )
    return list(calls.values())


def picture_encoding(model: Model, shape: Shape) -> Call:
    """The call that turns pictures of this shape into latents."""
    size = shape.batch_size, model.parts["vae"].config.in_channels, shape.height, shape.width
    return Call(VAE_ENCODER, _own_shape(model, VAE_ENCODER, shape), {"sample": size})


def _own_shape(model: Model, component: Component, shape: Shape) -> Shape:
    """Less what the component does not depend on, so that requests share its engine."""
    if component.stage == "text":
        return Shape(0, 0, 1, None, model.prompts.piece_length)
    if component.stage == "denoise":
        return replace(shape, deep_cache=component.variant == "shallow")
    return Shape(shape.width, shape.height, shape.batch_size, None, 0)
