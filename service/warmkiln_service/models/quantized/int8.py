"""Rotated int8: each row is turned by ConvRot's matrix, and rounded with a scale of its own."""

import torch
from torch import Tensor

from warmkiln_service.models.quantized.convrot import hadamard, turned

_GROUPS = 256, 64, 16  # a larger one spreads an outlier further
_SIDE_MULTIPLE, _MOST_INPUTS = 16, 1 << 16  # as the kernels need
_VALUES_AT_ONCE = 1 << 19


def can_multiply(outputs: int, inputs: int) -> bool:
    return outputs % _SIDE_MULTIPLE == inputs % _SIDE_MULTIPLE == 0 and inputs <= _MOST_INPUTS


def group_for(inputs: int) -> int:
    return next(each for each in _GROUPS if inputs % each == 0)


def in_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and a column of their scales in fp32."""
    scales = (rows.abs().amax(-1, keepdim=True).float() / 127).clamp(min=1e-30)
    return (rows / scales).round().to(torch.int8), scales


def rounded_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Its codes and scales. A CPU takes a few rows at a time, so that they stay in its cache."""
    matrix = weight.flatten(1)
    step = max(1, _VALUES_AT_ONCE // matrix.shape[1]) if matrix.is_cpu else len(matrix)
    codes = matrix.new_empty(matrix.shape, dtype=torch.int8)
    scales = matrix.new_empty(len(matrix), 1, dtype=torch.float32)
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        codes[rows], scales[rows] = in_int8(_turned(matrix[rows].float()))
    return codes, scales


def _turned(rows: Tensor) -> Tensor:
    if (group := group_for(rows.shape[1])) != 256:
        return turned(rows, group)
    # Its matrix is the Kronecker square of this one, which takes an eighth of the arithmetic.
    root = hadamard(16, rows.device)
    return (root @ (rows.reshape(-1, 16, 16) @ root)).view(rows.shape)
