"""Packs blocks onto devices. Pure."""

from collections import Counter
from collections.abc import Sequence

from warmkiln_service.config.memory import DISK
from warmkiln_service.memory.blocks import Block
from warmkiln_service.memory.placement import window_of

# Devices in the order tried. One may come again, with more room.
Bins = Sequence[tuple[str, int]]


def fill(blocks: Sequence[Block], main: str, bins: Bins) -> dict[Block, str]:
    """Each goes to the first device with room. Those that are left stream through `main`."""
    places = _first_fit(blocks, main, bins, 0)
    if DISK in places.values():
        places = _first_fit(blocks, main, bins, window_of(blocks, prefetch=True))
    return places


def _first_fit(blocks: Sequence[Block], main: str, bins: Bins, spare: int) -> dict[Block, str]:
    used = Counter({main: spare + sum(block.staying_size for block in blocks)})
    places = {}
    for block in blocks:
        places[block] = DISK if block.movable else main
        for device, room in () if block.is_anchored else bins:
            size = block.size - (block.staying_size if device == main else 0)
            if used[device] + size <= room:
                used[device] += size
                places[block] = device
                break
    return places


def fill_ram(blocks: Sequence[Block], room: int) -> frozenset[Block]:
    chosen = set()
    for block in blocks:
        if 0 < block.as_stored <= room:
            room -= block.as_stored
            chosen.add(block)
    return frozenset(chosen)
