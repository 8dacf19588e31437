"""Jobs and their queues, as values."""

import re
import secrets
import time
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from warmkiln.v1 import inference_pb2 as pb

ENDED = pb.JOB_STATE_SUCCEEDED, pb.JOB_STATE_FAILED, pb.JOB_STATE_CANCELLED
ID = re.compile(r"[0-9a-f]{32}")


def new_id() -> str:
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"


@dataclass(frozen=True)
class JobRecord:
    """A row of `schema.JOBS`."""

    id: str
    caller: str
    model: str
    state: "pb.JobState.ValueType"
    idempotency_key: str | None
    request_digest: str
    attempts: int
    created_at: float
    ready_at: float | None
    leased_until: float | None
    ended_at: float | None
    expires_at: float | None
    unrunnable_since: float | None
    lease: str
    replica: str
    progress: bytes | None
    checkpoint: str | None
    saved_steps: int
    saved_bytes: int
    untidy_since: float | None
    outcome: bytes | None
    request_bytes: int
    result_bytes: int
    device_seconds: float
    output_pixels: int

    @property
    def result_name(self) -> str:
        return f"result-{self.lease}"


class Checkpoint(BaseModel, frozen=True):
    """The files of a job's saved progress. One of another version starts the job again."""

    version: Literal[1] = 1
    run: str  # a digest of all that its steps depend on
    steps: int = 0
    segments: tuple[str, ...] = ()
    segment_bytes: int = 0
    step_cache: str = ""
    step_cache_bytes: int = 0


@dataclass(frozen=True)
class StoredRequest:
    request: bytes
    weights: str
    request_id: str


@dataclass(frozen=True)
class Submission:
    caller: str
    model: str
    idempotency_key: str
    request_digest: str
    stored: StoredRequest


@dataclass(frozen=True)
class Quota:
    waiting: int
    stored_bytes: int


@dataclass(frozen=True)
class Spent:
    """By one start of a job."""

    device_seconds: float = 0
    output_pixels: int = 0


@dataclass(frozen=True)
class WaitingQueue:
    """One caller's waiting jobs for one model."""

    caller: str
    model: str
    waiting: int
    waited: float | None  # seconds, for the first. None if none may be taken yet.
    unoffered: float  # seconds since a replica last said that it could run them
    result_bytes: int  # the caller's
