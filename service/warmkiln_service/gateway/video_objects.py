"""A job as OpenAI's video object."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from warmkiln import jobs
from warmkiln.errors import FailedPreconditionError, WarmkilnError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.gateway.failures import BlockedError, described
from warmkiln_service.gateway.video_requests import seconds_text

_STATUSES = {
    pb.JOB_STATE_QUEUED: "queued",
    pb.JOB_STATE_RUNNING: "in_progress",
    pb.JOB_STATE_SUCCEEDED: "completed",
}


class CancelledError(FailedPreconditionError):
    reason = "CANCELLED"


def failure_of(job: pb.Job) -> WarmkilnError | None:
    """OpenAI has no status for a video that was cancelled, or caught."""
    if job.state == pb.JOB_STATE_CANCELLED:
        return CancelledError("the video's job was cancelled")
    if job.response.videos and job.response.videos[0].safety == pb.SAFETY_BLOCKED:
        return BlockedError("the model's safety checker caught the video: change the prompt")
    return jobs.job_error(job)


def video_object(job: pb.Job) -> dict[str, Any]:
    """A job does not give its request back, so only its result tells its size and length."""
    error = failure_of(job)
    step = job.progress
    body: dict[str, Any] = {
        "id": job.id,
        "object": "video",
        "model": job.model,
        "status": "failed" if error else _STATUSES[job.state],
        "progress": 99 * step.step // (step.total or 1),  # its frames are still to be decoded
        "created_at": job.create_time.seconds,
        "completed_at": job.end_time.seconds or None,
        "expires_at": job.expire_time.seconds or None,
        "error": described(error)["error"] if error else None,
        **dict.fromkeys(("prompt", "remixed_from_video_id", "seconds", "size")),
        "warmkiln": MessageToDict(job.response, preserving_proto_field_name=True),
    }
    if job.response.videos:
        made = job.response.videos[0]
        body |= {"size": f"{made.width}x{made.height}", "progress": 100}
        body["seconds"] = seconds_text(made.frames, made.fps)
    return body
