"""/v1/jobs. The service decides on each call whose job an id names."""

import re
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

from google.protobuf.json_format import MessageToDict
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from warmkiln import jobs
from warmkiln.calls import Reply
from warmkiln.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    WarmkilnError,
    quoted,
    suggestion,
)
from warmkiln.messages import message
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.gateway.bodies import read_body
from warmkiln_service.gateway.events import event_stream, server_event
from warmkiln_service.gateway.failures import described
from warmkiln_service.gateway.models import replace_openais_model, ways_to_edit
from warmkiln_service.gateway.requests import PICTURES, ImageRequest
from warmkiln_service.gateway.upstream import Upstream, while_connected
from warmkiln_service.gateway.wording import KEY_HEADER, REFERENCES, Wording

_KEY = re.compile(r"[ -~]{1,255}")
_COUNT = re.compile(r"[0-9]{1,9}")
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
        _query(caller)
        key = _idempotency_key(caller)
        asked = _image_request(await read_body(caller))
        warnings = asked.warnings() + await replace_openais_model(self._upstream, caller, asked)
        if asked.background != "auto":
            warnings.append("background has no effect on a job: a jpeg is always opaque")
        job = await self._submitted(caller, asked, key)
        return JSONResponse(_as_json(job) | {"warnings": warnings}, 202, {"location": _path(job)})

    async def _submitted(self, caller: Request, asked: ImageRequest, key: str) -> pb.Job:
        refusals = []
        for redraws in await ways_to_edit(self._upstream, caller, asked):
            request = asked.job_request(redraws=redraws)
            sent = pb.SubmitJobRequest(request=request, idempotency_key=key)
            try:
                job: pb.Job = await self._upstream.ask("SubmitJob", sent, caller)
                return job
            except WarmkilnError as error:
                refusals.append(Wording(asked, request).error(error))
                # A repeat may be of a job that was stored the other way.
                if error.field != REFERENCES and not isinstance(error, AlreadyExistsError):
                    break
        raise refusals[0 if isinstance(refusals[0], AlreadyExistsError) else -1]

    async def _list(self, caller: Request) -> Response:
        given = _query(caller, ("state", "page_size", "page_token"))
        if not _COUNT.fullmatch(size := given.get("page_size", "0")):
            raise InvalidArgumentError(
                f"page_size is {quoted(size)}, and must be a whole number up to 1,000",
                field="page_size",
            )
        sent = message(pb.ListJobsRequest, {**given, "page_size": int(size)})
        page = await self._upstream.ask("ListJobs", sent, caller)
        listed = [_as_json(job) for job in page.jobs]
        return JSONResponse({"jobs": listed, "next_page_token": page.next_page_token})

    async def _get(self, caller: Request) -> Response:
        sent = pb.GetJobRequest(id=_job_id(caller), omit_data=True)
        return JSONResponse(_as_json(await self._upstream.ask("GetJob", sent, caller)))

    async def _cancel(self, caller: Request) -> Response:
        sent = pb.CancelJobRequest(id=_job_id(caller))
        return JSONResponse(_as_json(await self._upstream.ask("CancelJob", sent, caller)))

    async def _watch(self, caller: Request) -> Response:
        sent = pb.WatchJobRequest(id=_job_id(caller), omit_data=True)

        async def events() -> AsyncGenerator[str, None]:
            job = pb.Job()
            async with aclosing(self._upstream.replies("WatchJob", sent, caller)) as replies:
                async for job in replies:
                    yield server_event("job", _as_json(job))
            jobs.check_ended(job)

        return await event_stream(events())

    async def _file(self, caller: Request) -> Response:
        sent = pb.DownloadJobRequest(id=_job_id(caller))
        if not _COUNT.fullmatch(given := caller.path_params["index"]):
            raise NotFoundError(f"there is no file {quoted(given)}: they count from 0")
        index = int(given)

        async def respond() -> Response:
            reply = Reply(None)
            async with aclosing(self._upstream.replies("DownloadJob", sent, caller)) as events:
                async for event in events:
                    if not event.HasField("image_chunk") or event.image_chunk.index == index:
                        reply.take(event)
            done, files = reply.finished()
            if index >= len(files):
                raise NotFoundError(f"there is no file {index}: the last is {len(files) - 1}")
            return Response(files[index], media_type=done.images[index].mime_type)

        return await while_connected(caller, respond())


def _query(caller: Request, known: Collection[str] = ()) -> dict[str, str]:
    for name in caller.query_params:
        if name not in known:
            hint = suggestion(name, known)
            raise InvalidArgumentError(f"unknown query parameter {quoted(name)}; {hint}")
        if caller.query_params.getlist(name)[1:]:
            raise InvalidArgumentError(f"{name} is given twice: give one", field=name)
    return {name: value for name, value in caller.query_params.items() if value}


def _job_id(caller: Request) -> str:
    _query(caller)
    return str(caller.path_params["id"])


def _idempotency_key(caller: Request) -> str:
    given = caller.headers.getlist(KEY_HEADER)
    if given[1:] or not all(map(_KEY.fullmatch, given)):
        raise InvalidArgumentError(
            f"{KEY_HEADER} must be one header of 1 to 255 printable ASCII characters",
            field=KEY_HEADER,
        )
    return "".join(given)


def _image_request(given: dict[str, Any]) -> ImageRequest:
    if "idempotency_key" in given:
        raise InvalidArgumentError(
            f"send idempotency_key as the header {KEY_HEADER}", field="idempotency_key"
        )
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
    for index, image in enumerate(body.get("response", {}).get("images", ())):
        del image["data"]
        image["url"] = f"{_path(job)}/files/{index}"
    return body
