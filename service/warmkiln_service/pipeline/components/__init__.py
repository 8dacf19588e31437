"""The modules that can run on engines, and how their calls become named fp32 tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warmkiln_service.backends.base import MEMO, Tensors
from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.clock import TimedStage
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.step_caches import step_cache

# Whole numbers and positions, which bf16 and fp16 would round.
EXACT_INPUTS = (
    "timestep",
    "timestep_ratio",
    "time_ids",
    "input_ids",
    "attention_mask",
    "layer",
    "img_ids",
    "txt_ids",
    "position_ids",
    "t",
    "target_timestep",
    "image_cond_ids",
    "control_type",
    "image_freqs",
    "text_freqs",
)
SECTION = "section"  # the input that asks for one section of a module's work, and no whole step


def full_steps(shape: Shape) -> Shape:
    return replace(shape, deep_cache=False)


@dataclass(frozen=True, eq=False)
class Component:
    name: str  # in the API and in keys
    part: str  # in the checkpoint and the pipeline
    # Its class is ours to choose: a checkpoint never names code to import. With None, it is the
    # one of transformers that the checkpoint's index names.
    kind: Any
    stage: TimedStage
    gather: Callable[..., Tensors]  # takes the arguments of `method`
    run: Callable[[Any, Tensors], Tensors]  # calls the real module; the main result is "output"
    # From the config: outputs that cost nothing. With None, a dry run calls a dry module.
    blank: Callable[[Any, Tensors], Tensors] | None
    method: str = "forward"  # what the pipeline calls
    reply: Callable[[Tensors], object] = lambda outputs: (outputs["output"],)  # and what it expects
    # Less what the component does not depend on, so that requests share its engine.
    own_shape: Callable[[Shape], Shape] = full_steps
    inert_config: tuple[str, ...] = ()  # settings with no effect on the engine
    variant: str = ""  # tells apart two ways to run one module
    repeated: tuple[str, ...] = ()  # under guidance, the second half of these inputs is the first
    invariant_inputs: tuple[str, ...] = ()  # inputs that are the same at every step
    blocks: tuple[str, ...] = ()  # the classes of its repeated blocks, which get block plans
    is_plain: bool = True  # its inputs are all tensors, whose sizes follow from the shape
    is_opaque: bool = False  # nothing is known of its inputs, so they cannot be taken row by row
    add_on: str = ""  # the kind of add-on that brings its part, if no checkpoint has that
    splits_guidance: bool = False  # each half of the rows is a call of its own

    def run_eager(self, module: Any, precision: Precision, inputs: Tensors) -> Tensors:
        """As an engine does, it takes and gives fp32, and computes at the module's precision."""
        if step_cache.THRESHOLD in inputs:
            run = partial(self._run_at, precision)
            return step_cache.cached_step(module, self.blocks, inputs, run)
        return self._run_at(precision, module, inputs)

    def _run_at(self, precision: Precision, module: Any, inputs: Tensors) -> Tensors:
        narrowed = {
            name: each.to(DTYPES[precision]) if _narrows(name, each) else each
            for name, each in inputs.items()
            if not name.startswith(MEMO)
        }
        return {name: each.float() for name, each in self.run(module, narrowed).items()}


def _narrows(name: str, given: object) -> bool:
    return isinstance(given, Tensor) and given.is_floating_point() and name not in EXACT_INPUTS


def tensors_among(**arguments: object) -> dict[str, Tensor]:
    return {name: each.float() for name, each in arguments.items() if isinstance(each, Tensor)}


def for_each_row(timestep: Tensor, sample: Tensor) -> Tensor:
    """Schedulers pass a timestep as an integer or a float, and one engine must serve them all."""
    return timestep.to(sample.device, torch.float32).expand(len(sample))


def plain_forward(module: Any, inputs: Tensors) -> Tensors:
    return {"output": module(**inputs, return_dict=False)[0]}


def blank_like(name: str) -> Callable[[Any, Tensors], Tensors]:
    return lambda config, inputs: {"output": torch.zeros_like(inputs[name])}
