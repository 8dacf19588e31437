"""The two files of an inductor plan: the library, and the list of tensors that it takes."""

from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from warmkiln_service.rewrites.graph import Source

LIBRARY_FILE = "plan.so"
INTERFACE_FILE = "plan.json"


class Slot(BaseModel, frozen=True):
    source: Source
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @staticmethod
    def of(source: Source, tensor: Tensor) -> "Slot":
        shape, strides, dtype = _form(tensor)
        return Slot(source=source, shape=shape, strides=strides, dtype=dtype)

    def narrowed(self, tensor: Tensor) -> Tensor:
        """An fp32 tensor, at the plan's precision."""
        narrows = tensor.dtype == torch.float32 and self.dtype in ("bfloat16", "float16")
        return tensor.to(getattr(torch, self.dtype)) if narrows else tensor

    def checked(self, tensor: Tensor) -> Tensor:
        """AOTInductor trusts what it is given: a wrong layout would be wrong numbers, silently."""
        if _form(tensor) != (self.shape, self.strides, self.dtype):
            raise ValueError(f"the plan takes ({self}) but was given {_form(tensor)}")
        return tensor


class Interface(BaseModel, frozen=True):
    format_version: Literal[2] = 2
    arguments: tuple[Slot, ...]
    outputs: tuple[str, ...]


def _form(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], str]:
    # A side of one is never stepped along, so its stride means nothing.
    sides = zip(tensor.shape, tensor.stride(), strict=True)
    strides = tuple(stride if side > 1 else 0 for side, stride in sides)
    return tuple(tensor.shape), strides, str(tensor.dtype).removeprefix("torch.")
