"""Where a component's blocks are while it runs, and how long it stays."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from warmkiln_service.config.memory import DISK
from warmkiln_service.memory.blocks import Block

# "kept": for the whole of a request. "cached": until room is needed. "brief": for its turn.
Lifetime = Literal["kept", "cached", "brief"]


@dataclass(frozen=True, eq=False)
class Placement:
    device: str  # the one that computes, and that blocks stream to
    places: Mapping[Block, str]  # a device, or DISK for a block that streams
    lifetime: Lifetime
    prefetch: bool = False
    room: int = 0  # the most that it may take as a whole, on an engine
    why_not_whole: str = ""  # if it takes more
    in_ram: frozenset[Block] = field(default_factory=frozenset)  # they wait there for a GPU

    @cached_property
    def footprint(self) -> Counter[str]:
        sizes = Counter[str]()
        for block, place in self.places.items():
            if place == DISK:
                sizes[self.device] += block.staying_size
            else:
                sizes[place] += block.size
        return sizes

    @cached_property
    def passing(self) -> list[Block]:
        """Those that are fetched each time that they run."""
        return [b for b, place in self.places.items() if b.movable and place == DISK]

    @cached_property
    def window(self) -> int:
        return window_of(self.passing, self.prefetch)


def window_of(blocks: Iterable[Block], prefetch: bool) -> int:
    """The room that they need to pass through."""
    return sum(sorted(block.window for block in blocks)[-2 if prefetch else -1 :])
