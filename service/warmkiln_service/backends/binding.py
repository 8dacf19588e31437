"""Gives a plan its arguments: one model's weights, and each call's inputs."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.backends.base import MEMO, Tensors
from warmkiln_service.backends.interface import Interface, Slot
from warmkiln_service.models.weights import Weights
from warmkiln_service.rewrites import LAYOUTS

Launch = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class BoundPlan:
    def __init__(self, launch: Launch, interface: Interface, weights: Weights) -> None:
        """`launch` has the weights already, and takes the interface's other arguments."""
        self._launch = launch
        self._slots = interface.inputs
        self._outputs = interface.outputs
        self._projections = {
            slot.source.name: weights.stored(slot.source.name, slot.precision)
            for slot in self._slots
            if slot.source.projected
        }

    def __call__(self, inputs: Tensors) -> Tensors:
        memos: dict[str, Tensor] = {}
        results = self._launch([self._input_for(slot, inputs, memos) for slot in self._slots])
        return dict(zip(self._outputs, results, strict=True)) | memos

    def _input_for(self, slot: Slot, inputs: Tensors, memos: dict[str, Tensor]) -> Tensor:
        source = slot.source
        if source.kind == "input":
            return slot.checked(slot.narrowed(inputs[source.name]).contiguous())
        name = MEMO + source.name
        if name in inputs:
            return slot.checked(inputs[name])
        tokens = slot.narrowed(inputs[source.projected])
        memos[name] = slot.checked(F.linear(tokens, self._projections[source.name]).contiguous())
        return memos[name]


def with_weights(run: Launch, interface: Interface, weights: Weights) -> Launch:
    """For a plan that takes its weights as arguments, among the others."""
    bound = [
        weight_for(slot, weights) if slot.source.kind == "weight" else None
        for slot in interface.arguments
    ]

    def launch(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        rest = iter(inputs)
        return run([next(rest) if weight is None else weight for weight in bound])

    return launch


def weight_for(slot: Slot, weights: Weights) -> Tensor:
    source = slot.source
    layout = f"{source.layout} {slot.dtype} {slot.shape}"
    names = source.name, *source.stacked
    return slot.checked(weights.laid_out(names, slot.precision, layout, partial(_lay_out, slot)))


def pieces_of(slot: Slot, weights: Weights) -> dict[str, Tensor]:
    """The weights that a slot stacks, as views of it."""
    names = slot.source.name, *slot.source.stacked
    return dict(zip(names, weight_for(slot, weights).chunk(len(names)), strict=True))


def _lay_out(slot: Slot, *pieces: Tensor) -> Tensor:
    stored = pieces[0] if len(pieces) == 1 else torch.cat([each.flatten() for each in pieces])
    if slot.source.layout:
        return reduce(lambda held, name: LAYOUTS[name](held), slot.source.layout.split("+"), stored)
    # A 1×1 convolution's weight is used as a matrix. That makes no copy.
    flattens = len(pieces) > 1 or len(slot.shape) == 2 != stored.ndim
    return (stored.reshape(slot.shape) if flattens else stored).contiguous()
