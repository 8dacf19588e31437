"""What a LoRA does to one tensor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LowRank:
    """`factor * up @ down`, and for DoRA a new length for each row or column."""

    down: Tensor
    up: Tensor
    factor: float
    mid: Tensor | None = None  # a convolution's kernel, where it is kept apart from both
    lengths: Tensor | None = None
    lengths_axis: int = 0  # 0 if there is one for each output, and 1 for each input

    def fits(self, size: torch.Size) -> bool:
        if len(size) < 2 or (
            self.lengths is not None and len(self.lengths) != size[self.lengths_axis]
        ):
            return False
        rank, kernel, mid = len(self.down), math.prod(size[2:]), self.mid
        wanted = [
            (self.up, size[0], rank, 1),
            (self.down, rank, size[1], kernel if mid is None else 1),
        ]
        wanted += [] if mid is None else [(mid, rank, rank, kernel)]
        return all(
            tensor.shape[:2] == (rows, columns) and math.prod(tensor.shape[2:]) == taps
            for tensor, rows, columns, taps in wanted
        )

    def add_to(self, result: Tensor, base: Tensor, scale: float) -> None:
        up, down = self.up.to(result).flatten(1), self.down.to(result).flatten(1)
        if self.mid is not None:
            down = torch.einsum("abk,bi->aik", self.mid.to(result).flatten(2), down).flatten(1)
        if self.lengths is None:
            result.flatten(1).addmm_(up, down, alpha=scale * self.factor)
            return
        turned = base + self.factor * (up @ down).view_as(base)
        others = [axis for axis in range(base.ndim) if axis != self.lengths_axis]
        norms = torch.linalg.vector_norm(turned, dim=others, keepdim=True)
        trained = turned * (self.lengths.to(result).view_as(norms) / norms.clamp(min=1e-12))
        # The scale goes from the base to the trained weight, so that 0 is no DoRA at all.
        result += scale * (trained - base)


@dataclass(frozen=True)
class Difference:
    """A whole one, as for a bias or a norm."""

    values: Tensor
    factor: float = 1.0

    def fits(self, size: torch.Size) -> bool:
        return self.values.shape[:2] == size[:2] and self.values.numel() == size.numel()

    def add_to(self, result: Tensor, base: Tensor, scale: float) -> None:
        result.add_(self.values.to(result).reshape(result.shape), alpha=scale * self.factor)


Change = LowRank | Difference
