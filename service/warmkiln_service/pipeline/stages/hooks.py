"""What a job's pipelines call out to. A real run and a dry run differ only in these."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.calls import Compute
from warmkiln_service.pipeline.clock import Stage
from warmkiln_service.pipeline.shape import Shape

PassName = Literal["prior", "base", "hires", "refiner"]
WithModule = Callable[[Part, Stage, Callable[[nn.Module], Any]], Any]


@dataclass(frozen=True)
class Progress:
    pass_name: PassName
    step: int
    total: int
    shape: Shape
    latents: Tensor | None  # None where they are not a picture yet


@dataclass(frozen=True)
class Hooks:
    compute: Compute  # a component's call
    device: torch.device
    with_module: WithModule  # work on a module that is no component, which takes and gives fp32
    remembered: Callable[[Hashable, Callable[[], Any]], Any] = lambda key, encode: encode()
    on_step: Callable[[Progress], None] | None = None  # None in a dry run, which has no pixels
    safety_checker: Any = None
