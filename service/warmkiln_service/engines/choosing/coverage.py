"""Which engines take a call's shape, and which of them suits it best."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from warmkiln_service.engines.choosing.records import Need, Variant
from warmkiln_service.pipeline.shape import SIZES, Shape


def batch_sizes(engine: Variant, shape: Shape, most: int) -> range:
    """Those up to `most` at which the engine takes the rest of the shape."""
    least = engine.shapes.min.batch_size
    largest = engine.shapes.max.batch_size
    if not engine.shapes.covers(replace(shape, batch_size=least)):
        return range(0)
    return range(least, min(largest, most) + 1)


def covers(engine: Variant, need: Need) -> bool:
    if not engine.shapes.covers(need.shape):
        return False
    if not engine.sides:
        return True
    return all(side in taken for side, taken in zip(need.sides, engine.sides, strict=True))


def nearest(engines: Iterable[Variant], need: Need, passes: Sequence[Need]) -> Variant | None:
    """One that also serves all `passes` comes first. The order of `engines` makes no difference."""

    def rank(engine: Variant) -> tuple[bool, float, float, str]:
        serves_all = all(covers(engine, each) for each in passes)
        served = passes if serves_all else [need]
        distance = sum(_distance(engine.shapes.opt, each.shape) for each in served)
        breadth = _distance(engine.shapes.min, engine.shapes.max)
        return not serves_all, round(distance, 9), round(breadth, 9), engine.engine

    return min((each for each in engines if covers(each, need)), key=rank, default=None)


def _distance(first: Shape, second: Shape) -> float:
    """Twice as wide is as far as half as wide, or as twice the batch."""
    pairs = ((getattr(first, name), getattr(second, name)) for name in SIZES)
    return sum(abs(math.log(one / other)) for one, other in pairs if one and other)
