"""What the kernels have in common."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

LINE = 16  # floats in a cache line: the kernels take channels in multiples of it


def line_of(dtype: torch.dtype) -> int:
    """The input channels of a matrix product are a multiple of it."""
    return LINE * 4 // dtype.itemsize


def wide(tensor: Tensor) -> Tensor:
    """The kernels compute in fp32, and round only a product's operands and their result."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def kernel(reference: Callable[..., Tensor]) -> CustomOpDef:
    """An operator that runs `reference` in PyTorch, and the C++ function of that name in a plan."""
    tags = (torch.Tag.needs_contiguous_strides,)
    return torch.library.custom_op(
        f"warmkiln::{reference.__name__}", reference, mutates_args=(), tags=tags
    )
