"""Engines that cover a range of shapes, and which of them suits a request best."""

import math
from collections.abc import Iterable, Sequence

from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.pipeline.shape import SIZES, Shape


def covers(engine: EngineSpec, asked: EngineSpec) -> bool:
    """Whether a profile's engine can do the work of an exact one, on whichever backend."""
    shape_range, profile, call = engine.shape_range, engine.profile, asked.call
    if not shape_range or not profile or not _is_same_work(engine, asked):
        return False
    return profile.covers(call.shape) and all(
        least <= side <= most
        for name, size in call.signature.items()
        for least, side, most in zip(
            shape_range.least[name], size, shape_range.most[name], strict=True
        )
    )


def nearest(
    engines: Iterable[EngineSpec], asked: EngineSpec, passes: Sequence[EngineSpec]
) -> EngineSpec | None:
    """`passes` are all of the request's needs. The order of `engines` makes no difference."""
    alike = [each for each in passes if _is_same_work(each, asked)]

    def rank(engine: EngineSpec) -> tuple[bool, float, float, str]:
        assert engine.profile
        serves_all = all(covers(engine, each) for each in alike)
        served = alike if serves_all else [asked]
        distance = sum(_distance(engine.profile.opt, each.call.shape) for each in served)
        breadth = _distance(engine.profile.min, engine.profile.max)
        return not serves_all, round(distance, 9), round(breadth, 9), engine.digest

    return min((each for each in engines if covers(each, asked)), key=rank, default=None)


def _is_same_work(first: EngineSpec, second: EngineSpec) -> bool:
    def work(spec: EngineSpec) -> object:
        return spec.call.part.hash, *(spec.key[name] for name in ("component", "variant", "inputs"))

    return work(first) == work(second)


def _distance(first: Shape, second: Shape) -> float:
    """Twice as wide is as far as half as wide, or as twice the batch."""
    pairs = ((getattr(first, name), getattr(second, name)) for name in SIZES)
    return sum(abs(math.log(one / other)) for one, other in pairs if one and other)
