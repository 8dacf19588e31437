"""Requests about jobs, and what a job says: what the clients, the command and the gateway share."""

import uuid
from collections.abc import Callable, Mapping
from typing import Literal

from google.rpc import status_pb2

from warmkiln.errors import UnavailableError, WarmkilnError, from_status
from warmkiln.messages import message
from warmkiln.retries import RetryPolicy
from warmkiln.v1 import inference_pb2 as pb

JobListener = Callable[[pb.Job], object]
StateName = Literal["queued", "running", "succeeded", "failed", "cancelled"]
_ENDED = pb.JOB_STATE_SUCCEEDED, pb.JOB_STATE_FAILED, pb.JOB_STATE_CANCELLED


def submit_request(
    prompt: str, idempotency_key: str | None, options: Mapping[str, object]
) -> pb.SubmitJobRequest:
    """The server picks a missing seed. One picked here would make a repeat another request."""
    request = message(pb.GenerateRequest, {"prompt": prompt, **options})
    key = idempotency_key or str(uuid.uuid4())  # so that a retry makes no second job
    return message(pb.SubmitJobRequest, {"request": request, "idempotency_key": key})


def has_ended(job: pb.Job) -> bool:
    return job.state in _ENDED


def check_ended(job: pb.Job) -> None:
    """For the last that a watch sent. A replica that stops may close the stream with no error."""
    if not has_ended(job):
        raise UnavailableError("the watch ended before the job did: watch it again")


def job_error(job: pb.Job) -> WarmkilnError | None:
    """What `generate` would have raised, if the job failed."""
    if job.state != pb.JOB_STATE_FAILED:
        return None
    return from_status(status_pb2.Status.FromString(job.error.SerializeToString()))


class JobWatch:
    """The latest that any attempt of a watch received."""

    def __init__(self, listener: JobListener | None, retry_policy: RetryPolicy) -> None:
        self._listener = listener
        self._retry_policy = retry_policy
        self.job = pb.Job()

    def take(self, job: pb.Job) -> None:
        self._retry_policy.persist()
        self.job = job
        if self._listener:
            self._listener(job)
