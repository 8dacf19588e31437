"""An engine with its weights bound, as a request calls it."""

from dataclasses import dataclass, field
from typing import Protocol

from warmkiln_service.backends.base import Runner, Tensors
from warmkiln_service.models.add_ons.lora.factors import Factors


@dataclass
class CallReport:
    waited: float = 0  # seconds, for weights to arrive
    unplanned: str = ""  # the class of a block that was called in a way that no plan takes


class BoundEngine(Protocol):
    @property
    def report(self) -> CallReport:
        """Of the latest call."""

    def __call__(self, inputs: Tensors, factors: Factors | None = None) -> Tensors:
        """Raises if it is given LoRAs' factors, and was not made for them."""


@dataclass(frozen=True)
class GraphEngine:
    """One whose plan is the whole module."""

    run: Runner
    report: CallReport = field(default_factory=CallReport)

    def __call__(self, inputs: Tensors, factors: Factors | None = None) -> Tensors:
        if factors:
            raise RuntimeError("a whole graph takes no factors, and would drop the LoRA")
        return self.run(inputs)
