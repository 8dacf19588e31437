"""OpenAI's /v1/videos. A video is a job, and has that job's id."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from warmkiln.cli.model_names import open_model
from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, quoted
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.gateway.bodies import read_body
from warmkiln_service.gateway.downloads import job_file
from warmkiln_service.gateway.models import Models
from warmkiln_service.gateway.queries import COUNT, idempotency_key, job_id, read_query
from warmkiln_service.gateway.submitting import submit_video
from warmkiln_service.gateway.upstream import Upstream, while_connected
from warmkiln_service.gateway.video_objects import failure_of, video_object
from warmkiln_service.gateway.video_requests import VideoRequest, seconds_text

_USUAL_LIMIT, _LARGEST_LIMIT = 20, 100
_JOBS_A_PAGE, _MOST_SEARCHED = 1000, 100_000


class VideosApi:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self.routes = [
            Route("/v1/videos", self._create, methods=["POST"]),
            Route("/v1/videos", self._list),
            Route("/v1/videos/{id}", self._retrieve),
            Route("/v1/videos/{id}", self._delete, methods=["DELETE"]),
            Route("/v1/videos/{id}/content", self._content),
        ]

    async def _create(self, caller: Request) -> Response:
        read_query(caller)
        key = idempotency_key(caller)
        asked = VideoRequest.read(await read_body(caller))
        if asked.n > 1:
            raise InvalidArgumentError("n must be 1 here: for more, use POST /v1/jobs", field="n")
        models = await Models.of(self._upstream, caller)
        made = await submit_video(models, asked, key)
        job, sent = made.job, made.request
        if job.state == pb.JOB_STATE_SUCCEEDED:  # a repeat
            job = await self._job(caller, job.id)
        body = video_object(job)
        body["prompt"] = asked.prompt
        body["warmkiln"]["warnings"] = [*job.response.warnings, *made.warnings]
        if sent.width:
            body["size"] = f"{sent.width}x{sent.height}"
        if sent.frames and (model := open_model(models.listed, sent.model)):
            body["seconds"] = seconds_text(sent.frames, sent.fps or model.defaults.fps)
        return JSONResponse(body)

    async def _retrieve(self, caller: Request) -> Response:
        return JSONResponse(video_object(await self._video(caller, job_id(caller))))

    async def _content(self, caller: Request) -> Response:
        wanted = job_id(caller, ["variant"])
        if (variant := caller.query_params.get("variant") or "video") != "video":
            raise InvalidArgumentError(
                f"variant is {quoted(variant)}, and only the video is kept: leave it out",
                field="variant",
            )
        if error := failure_of(await self._video(caller, wanted)):
            raise error
        return await job_file(self._upstream, caller, wanted, 0)

    async def _delete(self, caller: Request) -> Response:
        job = await self._video(caller, job_id(caller))
        if job.expire_time.seconds:
            fix = f"it deletes this one by itself at {job.expire_time.ToJsonString()}"
        else:
            fix = f"to stop this one, use POST /v1/jobs/{job.id}/cancel"
        raise FailedPreconditionError(f"this server deletes no video on request: {fix}")

    async def _list(self, caller: Request) -> Response:
        given = read_query(caller, ("after", "limit", "order"))
        limit = _limit(given.get("limit", str(_USUAL_LIMIT)))
        if (order := given.get("order", "desc")) != "desc":
            raise InvalidArgumentError(
                f"order is {quoted(order)}, and the newest always come first: leave it out",
                field="order",
            )
        return await while_connected(caller, self._page(caller, given.get("after", ""), limit))

    async def _page(self, caller: Request, after: str, limit: int) -> Response:
        found: list[pb.Job] = []
        last, searched, has_more = None, 0, False
        async with aclosing(self._jobs(caller, after)) as jobs:
            async for job, is_a_video in jobs:
                if has_more := (is_a_video and len(found) == limit) or searched == _MOST_SEARCHED:
                    break
                last, searched = job.id, searched + 1
                if is_a_video and job.state == pb.JOB_STATE_SUCCEEDED:  # a list has no results
                    with suppress(NotFoundError):  # it has just expired
                        found.append(await self._job(caller, job.id))
                elif is_a_video:
                    found.append(job)
        if searched < _MOST_SEARCHED:
            last = found[-1].id if found else None
        ends = {"first_id": found[0].id if found else None, "last_id": last, "has_more": has_more}
        return JSONResponse({"object": "list", "data": list(map(video_object, found)), **ends})

    async def _jobs(self, caller: Request, after: str) -> AsyncGenerator[tuple[pb.Job, bool], None]:
        """Each with whether it is a video's. If its model is not open here, a result tells."""
        listed = (await Models.of(self._upstream, caller)).listed
        makes_videos = {each.name: bool(each.min_frames) for each in listed.models}
        sent = pb.ListJobsRequest(page_size=_JOBS_A_PAGE, page_token=after)
        while True:
            try:
                page = await self._upstream.ask("ListJobs", sent, caller)
            except InvalidArgumentError:
                raise InvalidArgumentError(
                    "after must be the last page's last_id", field="after"
                ) from None
            for job in page.jobs:
                if job.model not in makes_videos and job.state == pb.JOB_STATE_SUCCEEDED:
                    with suppress(NotFoundError):
                        result = (await self._job(caller, job.id)).response
                        makes_videos[job.model] = bool(result.videos)
                yield job, makes_videos.get(job.model, False)
            if not page.next_page_token:
                return
            sent.page_token = page.next_page_token

    async def _job(self, caller: Request, wanted: str) -> pb.Job:
        sent = pb.GetJobRequest(id=wanted, omit_data=True)
        job: pb.Job = await self._upstream.ask("GetJob", sent, caller)
        return job

    async def _video(self, caller: Request, wanted: str) -> pb.Job:
        job = await self._job(caller, wanted)
        if job.HasField("response"):
            makes_images = not job.response.videos
        else:
            model = open_model((await Models.of(self._upstream, caller)).listed, job.model)
            makes_images = model is not None and not model.min_frames
        if makes_images:
            raise NotFoundError(f"that job makes images: use GET /v1/jobs/{job.id}", field="id")
        return job


def _limit(given: str) -> int:
    if not (COUNT.fullmatch(given) and 1 <= int(given) <= _LARGEST_LIMIT):
        raise InvalidArgumentError(
            f"limit is {quoted(given)}, and must be a whole number from 1 to {_LARGEST_LIMIT}",
            field="limit",
        )
    return int(given)
