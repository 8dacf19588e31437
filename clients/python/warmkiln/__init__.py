"""Clients for warmkiln's inference and cache services."""

from warmkiln.acceleration import Acceleration, AccelerationWarning, accelerate
from warmkiln.async_client import AsyncClient
from warmkiln.cache_client import CacheClient
from warmkiln.calls import Generation
from warmkiln.client import Client
from warmkiln.errors import (
    AbortedError,
    AlreadyExistsError,
    BuildFailedError,
    DataLossError,
    DeadlineExceededError,
    EngineMissError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UntrustedEntryError,
    WarmkilnError,
)
from warmkiln.jobs import job_error
from warmkiln.transport import Tls
from warmkiln.v1.engine_pb2 import EngineOutcome, EngineState
from warmkiln.v1.inference_pb2 import JobState
from warmkiln.videos import Video

__all__ = [
    "AbortedError",
    "Acceleration",
    "AccelerationWarning",
    "AlreadyExistsError",
    "AsyncClient",
    "BuildFailedError",
    "CacheClient",
    "Client",
    "DataLossError",
    "DeadlineExceededError",
    "EngineMissError",
    "EngineOutcome",
    "EngineState",
    "FailedPreconditionError",
    "Generation",
    "InvalidArgumentError",
    "JobState",
    "NotFoundError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
    "UntrustedEntryError",
    "Video",
    "WarmkilnError",
    "accelerate",
    "job_error",
]
