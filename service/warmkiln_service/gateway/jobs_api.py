"""/v1/jobs. The service decides on each call whose job an id names."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

from google.protobuf.json_format import MessageToDict
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from warmkiln import jobs
from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, quoted
from warmkiln.messages import message
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.gateway.bodies import read_body
from warmkiln_service.gateway.downloads import job_file
from warmkiln_service.gateway.events import event_stream, server_event
from warmkiln_service.gateway.failures import described
from warmkiln_service.gateway.models import OPENAIS_IMAGE_MODELS, OPENAIS_VIDEO_MODELS, Models
from warmkiln_service.gateway.queries import COUNT, idempotency_key, job_id, read_query
from warmkiln_service.gateway.requests import PICTURES, ImageRequest
from warmkiln_service.gateway.submitting import submit_images, submit_video
from warmkiln_service.gateway.upstream import Upstream
from warmkiln_service.gateway.video_requests import VIDEO_PARAMETERS, VideoRequest
from warmkiln_service.gateway.wording import KEY_HEADER

_NOT_FOR_JOBS = {
    "stream": "follow it with GET /v1/jobs/ID/events",
    "partial_images": "it has no previews",
    "response_format": "fetch each image from its url",
}


class JobsApi:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self.routes = [
            Route("/v1/jobs", self._submit, methods=["POST"]),
            Route("/v1/jobs", self._list),
            Route("/v1/jobs/{id}", self._get),
            Route("/v1/jobs/{id}/files/{index}", self._file),
            Route("/v1/jobs/{id}/events", self._watch),
            Route("/v1/jobs/{id}/cancel", self._cancel, methods=["POST"]),
        ]

    async def _submit(self, caller: Request) -> Response:
        read_query(caller)
        key = idempotency_key(caller)
        given = await read_body(caller)
        if "idempotency_key" in given:
            raise InvalidArgumentError(
                f"send idempotency_key as the header {KEY_HEADER}", field="idempotency_key"
            )
        models = await Models.of(self._upstream, caller)
        if await _is_for_videos(given, models):
            made = await submit_video(models, VideoRequest.read(given), key)
        else:
            made = await submit_images(models, _image_request(given), key)
        body = _as_json(made.job) | {"warnings": made.warnings}
        return JSONResponse(body, 202, {"location": _path(made.job)})

    async def _list(self, caller: Request) -> Response:
        given = read_query(caller, ("state", "page_size", "page_token"))
        if not COUNT.fullmatch(size := given.get("page_size", "0")):
            raise InvalidArgumentError(
                f"page_size is {quoted(size)}, and must be a whole number up to 1,000",
                field="page_size",
            )
        sent = message(pb.ListJobsRequest, {**given, "page_size": int(size)})
        page = await self._upstream.ask("ListJobs", sent, caller)
        listed = [_as_json(job) for job in page.jobs]
        return JSONResponse({"jobs": listed, "next_page_token": page.next_page_token})

    async def _get(self, caller: Request) -> Response:
        sent = pb.GetJobRequest(id=job_id(caller), omit_data=True)
        return JSONResponse(_as_json(await self._upstream.ask("GetJob", sent, caller)))

    async def _cancel(self, caller: Request) -> Response:
        sent = pb.CancelJobRequest(id=job_id(caller))
        return JSONResponse(_as_json(await self._upstream.ask("CancelJob", sent, caller)))

    async def _watch(self, caller: Request) -> Response:
        sent = pb.WatchJobRequest(id=job_id(caller), omit_data=True)

        async def events() -> AsyncGenerator[str, None]:
            job = pb.Job()
            async with aclosing(self._upstream.replies("WatchJob", sent, caller)) as replies:
                async for job in replies:
                    yield server_event("job", _as_json(job))
            jobs.check_ended(job)

        return await event_stream(events())

    async def _file(self, caller: Request) -> Response:
        wanted = job_id(caller)
        if not COUNT.fullmatch(given := caller.path_params["index"]):
            raise NotFoundError(f"there is no file {quoted(given)}: they count from 0")
        return await job_file(self._upstream, caller, wanted, int(given))


async def _is_for_videos(given: dict[str, Any], models: Models) -> bool:
    if any(given.get(each) is not None for each in VIDEO_PARAMETERS):
        return True
    name = given.get("model") or ""
    if not isinstance(name, str):
        return False
    for openais in (OPENAIS_IMAGE_MODELS, OPENAIS_VIDEO_MODELS):
        if name and models.stands_for_any(name, openais):
            return openais is OPENAIS_VIDEO_MODELS
    try:
        model = await models.described(name, for_a_job=True)
    except (NotFoundError, FailedPreconditionError):  # the submit says so, unless it repeats one
        return False
    return bool(model and model.min_frames)


def _image_request(given: dict[str, Any]) -> ImageRequest:
    is_an_edit = any(given.get(name) is not None for name in PICTURES)
    asked = ImageRequest.read(given, is_an_edit=is_an_edit)
    for name, fix in _NOT_FOR_JOBS.items():
        if name in asked.model_fields_set and getattr(asked, name) not in (False, "url"):
            raise InvalidArgumentError(f"a job takes no {name}: {fix}", field=name)
    return asked


def _path(job: pb.Job) -> str:
    return f"/v1/jobs/{quote(job.id, safe='')}"


def _as_json(job: pb.Job) -> dict[str, Any]:
    """Protobuf's, but with an error as any route gives it, and a url in place of a file's bytes."""
    body = MessageToDict(
        job, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    if error := jobs.job_error(job):
        body |= described(error)
    response = body.get("response", {})
    for index, file in enumerate(response.get("videos") or response.get("images", ())):
        del file["data"]
        file["url"] = f"{_path(job)}/files/{index}"
    return body
