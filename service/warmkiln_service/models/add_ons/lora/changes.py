"""What a LoRA does to one tensor."""

import math
from collections.abc import Callable, Mapping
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

    @property
    def is_plain(self) -> bool:
        return self.mid is None and self.lengths is None

    def fits(self, size: torch.Size) -> bool:
        if len(size) < 2 or (
            self.lengths is not None and len(self.lengths) != size[self.lengths_axis]
        ):
            return False
        rank = len(self.down)
        kernel = math.prod(size[2:])
        mid = self.mid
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
        up = self.up.to(result).flatten(1)
        down = self.down.to(result).flatten(1)
        if self.mid is not None:
            down = torch.einsum("abk,bi->aik", self.mid.to(result).flatten(2), down).flatten(1)
        if self.lengths is None:
            result.flatten(1).addmm_(up, down, alpha=scale * self.factor)
            return
        turned = base + self.factor * (up @ down).view_as(base)
        result += scale * (_at_lengths(turned, self.lengths, self.lengths_axis) - base)


def _at_lengths(turned: Tensor, lengths: Tensor, axis: int) -> Tensor:
    """DoRA's trained weight. A scale goes from the base to it, so that 0 is no DoRA at all."""
    others = [each for each in range(turned.ndim) if each != axis]
    norms: Tensor = torch.linalg.vector_norm(turned, dim=others, keepdim=True)
    return turned * (lengths.to(turned).view_as(norms) / norms.clamp(min=1e-12))


@dataclass(frozen=True)
class Product:
    """A LoHa's or a LoKr's. It has full rank, so it is multiplied out only to be merged."""

    pieces: Mapping[str, Tensor]
    multiply: Callable[[Mapping[str, Tensor]], Tensor]  # gives a row for each output
    factor: float
    lengths: Tensor | None = None
    lengths_axis: int = 0

    def fits(self, size: torch.Size) -> bool:
        try:
            made = self.multiply(
                {n: each.to("meta", torch.float32) for n, each in self.pieces.items()}
            )
        except (RuntimeError, IndexError):
            return False
        if len(size) < 2 or made.shape != (size[0], size[1:].numel()):
            return False
        return self.lengths is None or len(self.lengths) == size[self.lengths_axis]

    def add_to(self, result: Tensor, base: Tensor, scale: float) -> None:
        made = self.multiply({name: each.to(result) for name, each in self.pieces.items()})
        change = self.factor * made.reshape(result.shape)
        if self.lengths is not None:
            change = _at_lengths(base + change, self.lengths, self.lengths_axis) - base
        result.add_(change, alpha=scale)


@dataclass(frozen=True)
class Difference:
    """A whole one, as for a bias or a norm."""

    values: Tensor
    factor: float = 1.0

    def fits(self, size: torch.Size) -> bool:
        return self.values.shape[:2] == size[:2] and self.values.numel() == size.numel()

    def add_to(self, result: Tensor, base: Tensor, scale: float) -> None:
        result.add_(self.values.to(result).reshape(result.shape), alpha=scale * self.factor)


@dataclass(frozen=True)
class Rescaled:
    """Another change to a linear layer, and then a gain for each column."""

    inner: "Whole"
    columns: int
    gains: Callable[[], Tensor]

    def fits(self, size: torch.Size) -> bool:
        return self.inner.fits(size) and size[1:] == (self.columns,)

    def add_to(self, result: Tensor, base: Tensor, scale: float) -> None:
        self.inner.add_to(turned := base.to(result, copy=True), base, 1.0)
        result += scale * (turned * self.gains().to(result) - base)


Whole = LowRank | Product | Difference | Rescaled


@dataclass(frozen=True)
class ByRows:
    """For a layer that its trainer has as several, with a change for each."""

    shares: Mapping[range, Whole]

    def add_to(self, result: Tensor, base: Tensor, scale: float) -> None:
        for rows, change in self.shares.items():
            change.add_to(result[rows.start : rows.stop], base[rows.start : rows.stop], scale)


Change = Whole | ByRows
