"""The file of a plan that lists the tensors that it takes and gives."""

from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.rewrites.graph import TensorSource

INTERFACE_FILE = "plan.json"


class Slot(BaseModel, frozen=True):
    source: TensorSource
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    # For an input of a profile's engine, which is contiguous and fastest at `shape`.
    least: tuple[int, ...] = ()
    most: tuple[int, ...] = ()

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def precision(self) -> Precision:
        """Of the weights that it is made from: whole numbers are made from fp32."""
        return next((name for name, each in DTYPES.items() if each == self.torch_dtype), "fp32")

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel() * self.torch_dtype.itemsize

    @property
    def varying(self) -> list[int]:
        return [at for at, side in enumerate(self.least) if side != self.most[at]]

    @staticmethod
    def of(source: TensorSource, tensor: Tensor) -> "Slot":
        shape, strides, dtype = _form(tensor)
        return Slot(source=source, shape=shape, strides=strides, dtype=dtype)

    def narrowed(self, tensor: Tensor) -> Tensor:
        """An fp32 tensor, at the plan's precision."""
        narrows = tensor.dtype == torch.float32 and self.dtype in ("bfloat16", "float16")
        return tensor.to(self.torch_dtype) if narrows else tensor

    def checked(self, tensor: Tensor) -> Tensor:
        """A plan trusts what it is given: a wrong layout would be wrong numbers, silently."""
        if self.least:
            sides = zip(self.least, tensor.shape, self.most, strict=True)
            fits = all(least <= side <= most for least, side, most in sides)
            fits &= tensor.is_contiguous() and tensor.dtype == self.torch_dtype
        else:
            fits = _form(tensor) == (self.shape, self.strides, self.dtype)
        if not fits:
            raise ValueError(f"the plan takes ({self}) but was given {_form(tensor)}")
        return tensor


class Interface(BaseModel, frozen=True):
    format_version: Literal[2] = 2
    arguments: tuple[Slot, ...]
    outputs: tuple[str, ...]

    @property
    def has_ranges(self) -> bool:
        return any(slot.least for slot in self.arguments)

    @property
    def inputs(self) -> list[Slot]:
        return [slot for slot in self.arguments if slot.source.kind != "weight"]

    def write(self, folder: Path) -> None:
        (folder / INTERFACE_FILE).write_text(self.model_dump_json())

    @staticmethod
    def read(folder: Path) -> "Interface":
        return Interface.model_validate_json((folder / INTERFACE_FILE).read_bytes())


def _form(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], str]:
    # A side of one is never stepped along, so its stride means nothing.
    sides = zip(tensor.shape, tensor.stride(), strict=True)
    strides = tuple(stride if side > 1 else 0 for side, stride in sides)
    return tuple(tensor.shape), strides, str(tensor.dtype).removeprefix("torch.")
