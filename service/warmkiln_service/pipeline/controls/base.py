"""A request's control, and what a transformer's family says of its ControlNets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warmkiln_service.backends.base import Runner, Tensors


@dataclass(frozen=True)
class Control:
    scale: float = 1.0
    # Shares of a pass's steps.
    start: float = 0.0
    end: float = 1.0
    mode: int = 0  # read only by a ControlNet that has modes

    def applies_at(self, step: int, steps: int) -> bool:
        """As diffusers has it: the whole step must lie between the two."""
        return step / steps >= self.start and (step + 1) / steps <= self.end

    def one_hot(self, modes: int, like: Tensor) -> Tensor:
        """Its mode for each row. As a tensor, it needs no engine of its own."""
        is_mode = torch.arange(modes, device=like.device) == self.mode
        return is_mode.float().expand(len(like), modes)


@dataclass(frozen=True)
class ControlledPass:
    """One control of a transformer, through one pass."""

    control: Control
    config: Any  # of the ControlNet
    transformer_config: Any
    condition: Tensor  # its picture, as the ControlNet reads it
    guidance: float
    has_other_nets: bool  # whose hints are added to its own
    run_net: Runner
    run_transformer: Runner

    @property
    def scale(self) -> Tensor:
        return self.condition.new_full((1,), self.control.scale)


@dataclass(frozen=True)
class Steering:
    # From the pipeline, the ControlNet's config, pixels from -1 to 1, and each image's generator.
    condition: Callable[[Any, Any, Tensor, Sequence[torch.Generator]], Tensor]
    hints: Callable[[ControlledPass, Any], Tensors]  # for one call of the transformer
    # From the two configs: for each thing that they must agree on, its name and both values.
    shared: Callable[[Any, Any], Mapping[str, tuple[object, object]]]
    reuses_hints: bool = False  # those of the prompt serve the negative prompt too
