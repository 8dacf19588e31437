"""The fleet's engines in a diffusers script. Nothing heavy is imported until it is called."""

from importlib import import_module
from typing import Protocol

from warmkiln.errors import FailedPreconditionError
from warmkiln.v1.engine_pb2 import EngineUse


class AccelerationWarning(UserWarning):
    """Something runs in eager PyTorch, the cache is away, or a build was dropped."""


class Acceleration(Protocol):
    @property
    def engines(self) -> list[EngineUse]:
        """What ran each component in the last call, as in a response."""

    def wait(self) -> None:
        """Returns when the builds that earlier calls started have ended."""

    def remove(self) -> None:
        """Makes the pipeline a plain one again."""


def accelerate(
    pipeline: object, cache: str | None = None, wait: bool = False, **settings: object
) -> Acceleration:
    """Runs a diffusers pipeline, or a bare model, on engines. It changes only that object.

    `cache` is a cache service's HOST:PORT, and with none the data directory has one. A call runs in
    eager PyTorch until its engine is ready, unless `wait` is set. `settings` are a replica's, such
    as `data_dir`, `cache_token_file` or `trusted_keys`.
    """
    try:
        handle = import_module("warmkiln_service.acceleration.handle")
    except ModuleNotFoundError as error:
        raise FailedPreconditionError(
            f"accelerate needs {error.name}: pip install 'warmkiln[service]'"
        ) from error
    made: Acceleration = handle.Handle(pipeline, wait, {"cache": cache, **settings})
    return made
