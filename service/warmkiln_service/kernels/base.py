"""What the kernels have in common."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

LINE = 16  # floats in a cache line: the kernels take channels in multiples of it


def kernel(twin: Callable[..., Tensor]) -> CustomOpDef:
    """An operator that runs `twin` in PyTorch, and the C++ function of that name in a plan."""
    tags = (torch.Tag.needs_contiguous_strides,)
    return torch.library.custom_op(f"warmkiln::{twin.__name__}", twin, mutates_args=(), tags=tags)
