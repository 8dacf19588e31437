"""From a request's parameters to a stored job."""

from dataclasses import dataclass

from warmkiln.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    NotFoundError,
    WarmkilnError,
)
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.gateway.models import ChosenModel, Models
from warmkiln_service.gateway.requests import ImageRequest
from warmkiln_service.gateway.video_requests import VideoRequest
from warmkiln_service.gateway.wording import REFERENCES, Wording


@dataclass(frozen=True)
class Submitted:
    job: pb.Job
    request: pb.GenerateRequest
    warnings: list[str]


async def submit_images(models: Models, asked: ImageRequest, key: str) -> Submitted:
    try:
        choice = await models.for_images(asked.model, for_a_job=True)
    except (
        NotFoundError,
        FailedPreconditionError,
    ):  # a repeat finds its job even if the model has gone
        choice = ChosenModel(asked.model, None, [])
    asked.model = choice.name
    warnings = asked.warnings() + choice.warnings
    if asked.background != "auto":
        warnings.append("background has no effect on a job: a jpeg is always opaque")
    refusals = []
    for redraws in asked.ways_to_edit(choice.model):
        request = asked.job_request(redraws=redraws)
        try:
            return Submitted(await _submit(models, request, key), request, warnings)
        except WarmkilnError as error:
            refusals.append(Wording(asked, request).error(error))
            # A repeat may be of a job that was stored the other way.
            if error.field != REFERENCES and not isinstance(error, AlreadyExistsError):
                break
    raise refusals[0 if isinstance(refusals[0], AlreadyExistsError) else -1]


async def submit_video(models: Models, asked: VideoRequest, key: str) -> Submitted:
    model, of_the_model = await models.for_videos(asked.model, asked.task)
    request, warnings = asked.job_request(model)
    try:
        return Submitted(await _submit(models, request, key), request, warnings + of_the_model)
    except WarmkilnError as error:
        raise Wording(asked, request).error(error) from None


async def _submit(models: Models, request: pb.GenerateRequest, key: str) -> pb.Job:
    sent = pb.SubmitJobRequest(request=request, idempotency_key=key)
    job: pb.Job = await models.upstream.ask("SubmitJob", sent, models.caller)
    return job
