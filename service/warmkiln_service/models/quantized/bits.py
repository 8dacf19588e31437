"""Small numbers packed into bytes, and tables of levels, by operators that a plan can hold."""

from collections.abc import Sequence

import torch
from torch import Tensor


def fields(packed: Tensor, bits: int) -> Tensor:
    """Each byte's, from its lowest. `packed` is int32."""
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=packed.device)
    return (packed[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def halves(packed: Tensor) -> Tensor:
    """Each byte's high four bits, and then its low four. `packed` is int32."""
    shifts = torch.arange(4, -1, -4, dtype=torch.int32, device=packed.device)
    return (packed[..., None] >> shifts & 15).flatten(-2)


def looked_up(levels: Sequence[float], codes: Tensor) -> Tensor:
    """In fp32. The table is filled as the call runs, as a plan cannot hold a constant tensor."""
    table = torch.cat([codes.new_full((1,), each, dtype=torch.float32) for each in levels])
    return table.index_select(0, codes.flatten()).reshape(codes.shape)
