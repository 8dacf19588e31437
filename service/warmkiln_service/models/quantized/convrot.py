"""ConvRot: each group of a weight's input channels is turned by a Hadamard matrix.

The matrix is symmetric and its own inverse. So one function turns a weight back, or turns the
tokens to meet it as it is stored.
"""

import torch
from torch import Tensor

GROUP_SIZES = 4, 16, 64, 256, 1024, 4096


def turned(rows: Tensor, group: int) -> Tensor:
    """A `group` of 0 stands for no ConvRot."""
    if not group:
        return rows
    matrix = hadamard(group, rows.device).to(rows.dtype)  # its entries are exact in any type
    groups: Tensor = rows.unflatten(-1, (-1, group))
    return (groups @ matrix).flatten(-2)


def hadamard(size: int, device: torch.device) -> Tensor:
    """The Kronecker power of the 4×4 matrix of halves whose other diagonal is negative."""
    places = torch.arange(4, device=device)
    matrix = first = 0.5 - (places[:, None] + places == 3).float()
    while (side := 4 * len(matrix)) <= size:
        matrix = (matrix[:, None, :, None] * first[:, None]).reshape(side, side)
    return matrix
