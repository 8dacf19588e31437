"""Where the rows of a LoRA's layer go."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Target:
    path: str  # of a layer of the module
    rows: range | None = None  # its share, where the trainer has several layers as one
    is_swapped: bool = False  # the trainer has its two halves in the other order
    into: range | None = None  # the rows that it changes, where we have several layers as one

    def share_of(self, by_row: Tensor) -> Tensor:
        own = by_row if self.rows is None else by_row[self.rows.start : self.rows.stop]
        return own.roll(len(own) // 2, 0) if self.is_swapped else own
