"""A loaded plan with one model's weights."""

import torch.nn.functional as F
from torch import Tensor

from warmkiln_service.backends.base import MEMO, Tensors
from warmkiln_service.backends.inductor.interface import Interface, Slot
from warmkiln_service.backends.inductor.runtime import Library
from warmkiln_service.models.weights import Weights
from warmkiln_service.rewrites import LAYOUTS


class BoundPlan:
    def __init__(self, library: Library, interface: Interface, weights: Weights) -> None:
        self._library = library
        self._interface = interface
        self._weights = weights
        self._bound = [
            slot.checked(_weight_for(slot, weights)) if slot.source.kind == "weight" else None
            for slot in interface.arguments
        ]

    def __call__(self, inputs: Tensors) -> Tensors:
        memos: dict[str, Tensor] = {}
        given = [
            slot.checked(self._input_for(slot, inputs, memos)) if bound is None else bound
            for slot, bound in zip(self._interface.arguments, self._bound, strict=True)
        ]
        names = self._interface.outputs
        return dict(zip(names, self._library.run(given, len(names)), strict=True)) | memos

    def _input_for(self, slot: Slot, inputs: Tensors, memos: dict[str, Tensor]) -> Tensor:
        source = slot.source
        if source.kind == "input":
            return slot.narrowed(inputs[source.name]).contiguous()
        name = MEMO + source.name
        if name in inputs:
            return inputs[name]
        projection = F.linear(inputs[source.projected], self._weights.stored(source.name))
        memos[name] = slot.narrowed(projection).contiguous()
        return memos[name]


def _weight_for(slot: Slot, weights: Weights) -> Tensor:
    name, layout = slot.source.name, slot.source.layout

    def lay_out(stored: Tensor) -> Tensor:
        if layout:
            return slot.narrowed(LAYOUTS[layout](stored))
        # A 1×1 convolution's weight is used as a matrix. At fp32, none of this makes a copy.
        return slot.narrowed(stored.flatten(1) if len(slot.shape) == 2 else stored).contiguous()

    return weights.laid_out(name, f"{layout} {slot.dtype} {slot.shape}", lay_out)
