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


def for_each_token(rows: Tensor, tokens: Tensor) -> Tensor:
    """Its rows are for equal runs of the tokens: one for all, or one for each image."""
    each = tokens.shape[:-1].numel() // rows.shape[:-1].numel()
    return rows.reshape(-1, rows.shape[-1]).repeat_interleave(each, 0).view(tokens.shape)


def finished(
    output: Tensor, bias: Tensor | None, gate: Tensor | None, residual: Tensor | None
) -> Tensor:
    """What linear_in_parts.h does to a product."""
    if bias is not None:
        output = output + bias
    if gate is not None:
        output = output * for_each_token(gate, output)
    return output if residual is None else output + residual


def kernel(reference: Callable[..., Tensor]) -> CustomOpDef:
    """An operator that runs `reference` in PyTorch, and the C++ function of that name in a plan."""
    tags = (torch.Tag.needs_contiguous_strides,)
    return torch.library.custom_op(
        f"warmkiln::{reference.__name__}", reference, mutates_args=(), tags=tags
    )
