"""How one side of a picture is cut into overlapping tiles."""

import math
from itertools import pairwise
from typing import NamedTuple


class TileSpan(NamedTuple):
    """A tile's pixels along a side, and those among them whose results are kept."""

    start: int
    end: int
    kept_start: int
    kept_end: int


def spans(
    length: int, tile: int, margin: int, multiple: int = 1, is_whole: bool = False
) -> list[TileSpan]:
    """The fewest, all of one size. A kept pixel is `margin` from each end that is not the side's.

    They start at multiples of `multiple`, which must divide the three sizes. With `is_whole` each
    is as long as `tile`, and otherwise they are as short as can be.
    """
    if length <= tile:
        return [TileSpan(0, length, 0, length)]
    count = math.ceil((length - 2 * margin) / (tile - 2 * margin))
    shortest = math.ceil((length + 2 * margin * (count - 1)) / count / multiple) * multiple
    size = tile if is_whole else shortest
    last = (length - size) // multiple
    starts = [last * at // (count - 1) * multiple for at in range(count)]
    middles = ((before + size + after) // 2 for before, after in pairwise(starts))
    kept = pairwise([0, *middles, length])
    return [TileSpan(start, start + size, *own) for start, own in zip(starts, kept, strict=True)]
