"""The two files of an inductor plan: the library, and the list of tensors that it takes."""

from typing import Literal

from pydantic import BaseModel
from torch import Tensor

LIBRARY_FILE = "plan.so"
INTERFACE_FILE = "plan.json"


class Slot(BaseModel, frozen=True):
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    layout: str = ""  # empty for a tensor that is used as it is stored

    @staticmethod
    def of(name: str, tensor: Tensor, layout: str = "") -> "Slot":
        # A side of one is never stepped along, so its stride means nothing.
        sides = zip(tensor.shape, tensor.stride(), strict=True)
        strides = tuple(stride if side > 1 else 0 for side, stride in sides)
        return Slot(
            name=name,
            shape=tuple(tensor.shape),
            strides=strides,
            dtype=str(tensor.dtype),
            layout=layout,
        )

    def checked(self, tensor: Tensor) -> Tensor:
        """AOTInductor trusts what it is given: a wrong layout would be wrong numbers, silently."""
        given = Slot.of(self.name, tensor, self.layout)
        if given != self:
            raise ValueError(f"the plan takes ({self}) but was given ({given})")
        return tensor


class Interface(BaseModel, frozen=True):
    """The library takes the weights and then the inputs, in this order."""

    format_version: Literal[1] = 1
    weights: tuple[Slot, ...]
    inputs: tuple[Slot, ...]
