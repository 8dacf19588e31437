"""A CompileRequest's profiles, checked."""

from warmkiln.errors import InvalidArgumentError
from warmkiln.v1 import engine_pb2
from warmkiln_service.config.settings import Settings
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import SIZES, Profile, Shape
from warmkiln_service.rpc.requests.checks import inside
from warmkiln_service.rpc.requests.shapes import read_shape, shape_message


def read_profile(model: Model, given: engine_pb2.Profile, limits: Settings) -> Profile:
    if model.family.prior or model.family.eager_reason or model.family.runtime:
        raise InvalidArgumentError(
            f"the engines of {model.name} cannot cover a range: compile exact shapes for it"
        )
    with inside("opt"):
        best = read_shape(model, given.opt, limits)

    def bound(name: str) -> Shape:
        filled = shape_message(best)
        filled.MergeFrom(getattr(given, name))
        with inside(name):
            shape = read_shape(model, filled, limits)
            for flag in ("guided", "deep_cache"):
                if getattr(shape, flag) != getattr(best, flag):
                    raise InvalidArgumentError(
                        f"{flag} differs from opt's, and only sizes can vary: send two profiles",
                        field=flag,
                    )
        return shape

    profile = Profile(bound("min"), best, bound("max"))
    for size in SIZES:
        for lower, higher in (("min", "max"), ("min", "opt"), ("opt", "max")):
            low, high = (getattr(getattr(profile, each), size) for each in (lower, higher))
            if low > high:
                raise InvalidArgumentError(
                    f"{lower}.{size} is {low}, above {higher}.{size}, which is {high}: "
                    "give min, opt and max in rising order",
                    field=f"{lower}.{size}",
                )
    return profile
