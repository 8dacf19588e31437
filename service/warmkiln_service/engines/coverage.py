"""Whether a loaded engine can do another's work: as a profile, or for a batch of requests."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.pipeline.shape import SIZES, Shape


def batch_sizes(engine: EngineSpec, asked: EngineSpec) -> range:
    """Those at which `engine` can do the work of `asked`. Empty if it cannot at any."""
    profile = engine.profile
    least, most = (profile.min, profile.max) if profile else (engine.call.shape,) * 2
    largest = replace(asked.call.shape, batch_size=most.batch_size)
    has_the_shape = profile.covers(largest) if profile else largest == most
    if not (has_the_shape and _is_same_work(engine, asked)):
        return range(0)
    return range(least.batch_size, most.batch_size + 1)


def larger_batch_sizes(engine: EngineSpec, asked: EngineSpec, most: int) -> list[int]:
    """Of quantised calls, only those in rotated int8 share a batch."""
    if asked.recipe.quantization not in (None, "int8_dynamic"):
        return []
    sizes = _of_blocks(engine, asked, most) if engine.blocks else batch_sizes(engine, asked)
    return [each for each in sizes if each > asked.call.shape.batch_size]


def nearest_profile(
    engines: Iterable[EngineSpec], asked: EngineSpec, passes: Sequence[EngineSpec]
) -> EngineSpec | None:
    """`passes` are all of the request's specs. The order of `engines` makes no difference."""
    alike = [each for each in passes if _is_same_work(each, asked)]

    def rank(engine: EngineSpec) -> tuple[bool, float, float, str]:
        assert engine.profile
        serves_all = all(_covers(engine, each) for each in alike)
        served = alike if serves_all else [asked]
        distance = sum(_distance(engine.profile.opt, each.call.shape) for each in served)
        breadth = _distance(engine.profile.min, engine.profile.max)
        return not serves_all, round(distance, 9), round(breadth, 9), engine.digest

    return min((each for each in engines if _covers(each, asked)), key=rank, default=None)


def _of_blocks(engine: EngineSpec, asked: EngineSpec, most: int) -> range:
    """A request's own block plans take any batch that there is room for."""
    if all(engine.digest != each.digest for each in asked.candidates):
        return range(0)
    placed = engine.placed
    weights = placed.placement.footprint[placed.placement.device] + placed.placement.window
    fitting = (placed.budget - weights) * asked.call.shape.batch_size // engine.working_bytes
    return range(1, min(most, fitting) + 1)


def _is_same_work(engine: EngineSpec, asked: EngineSpec) -> bool:
    return any(engine.work == each.work for each in asked.candidates)


def _covers(engine: EngineSpec, asked: EngineSpec) -> bool:
    if not (engine.profile and (sides := engine.shape_range)):
        return False
    return asked.call.shape.batch_size in batch_sizes(engine, asked) and all(
        least <= side <= most
        for name, size in asked.call.signature.items()
        for least, side, most in zip(sides.least[name], size, sides.most[name], strict=True)
    )


def _distance(first: Shape, second: Shape) -> float:
    """Twice as wide is as far as half as wide, or as twice the batch."""
    pairs = ((getattr(first, name), getattr(second, name)) for name in SIZES)
    return sum(abs(math.log(one / other)) for one, other in pairs if one and other)
