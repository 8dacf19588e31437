"""The numbers of frames that a model can make."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Lengths:
    least: int
    step: int
    most: int = 0  # if the model has a limit of its own

    def longest(self, limit: int = sys.maxsize) -> int:
        """Within the limit, unless even the shortest is over it."""
        room = min(limit, self.most or limit) - self.least
        return self.least + max(0, room) // self.step * self.step

    def nearest(self, frames: int, limit: int = sys.maxsize) -> int:
        """Halves go up."""
        steps = max(0, frames - self.least + self.step // 2) // self.step
        return min(self.least + steps * self.step, self.longest(limit))
