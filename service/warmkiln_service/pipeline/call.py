"""One kind of call that a request makes of a heavy module."""

from collections.abc import Callable
from dataclasses import dataclass, field

from warmkiln_service.backends.base import Signature, Tensors
from warmkiln_service.config.recipe import Precision
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Shape


@dataclass(frozen=True)
class Call:
    """Two are equal if one runner serves both."""

    component: Component
    part: Part
    shape: Shape
    model: Model  # two may share a part, and only one has the request's LoRAs
    signature: Signature = field(default_factory=dict, compare=False)  # a shape trace fills it in

    def __str__(self) -> str:
        return f"the {self.component.name} of {self.model.name}"

    def placed_at(self, precision: Precision) -> PlacedModule:
        return self.model.placed_module(self.part, self.component, precision)


Compute = Callable[[Call, Tensors], Tensors]
