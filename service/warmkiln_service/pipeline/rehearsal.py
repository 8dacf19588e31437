"""Which engines a shape needs. The real pipeline is run on stand-ins that compute nothing.

Shapes have this one source, so Compile and Generate cannot disagree.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from warmkiln_service.backends.base import Signature
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.job import Shape
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.stand_ins import stand_in


@dataclass(frozen=True)
class Call:
    component: Component
    shape: Shape
    signature: Signature


def rehearse(model: Model, shape: Shape) -> list[Call]:
    calls: dict[str, Call] = {}

    def recorder(component: Component) -> Any:
        module = model.parts[component.part]
        own = shape if component.reads_prompt else replace(shape, guided=None, prompt_tokens=0)

        def record(*arguments: object, **keywords: object) -> tuple[Tensor]:
            inputs = component.gather(*arguments, **keywords)
            signature = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
            calls[component.name] = Call(component, own, signature)
            return (component.blank(module.config, inputs),)

        return stand_in(module, model.device, component.method, record)

    pipeline = model.assemble({each.part: recorder(each) for each in model.family.components})
    pipeline.scheduler = schedulers.new_scheduler("euler", model.parts["scheduler"])
    text = torch.zeros(1, shape.prompt_tokens, model.parts["text_encoder"].config.hidden_size)
    pipeline(
        prompt_embeds=text,
        negative_prompt_embeds=text,
        width=shape.width,
        height=shape.height,
        num_images_per_prompt=shape.batch_size,
        num_inference_steps=1,
        guidance_scale=2.0 if shape.guided else 1.0,
        generator=torch.Generator(),
        output_type="pt",
    )
    return list(calls.values())
