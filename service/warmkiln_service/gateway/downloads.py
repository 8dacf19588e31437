"""One file of a job's result, or the range of it that a player asks for as it seeks."""

import re
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response

from warmkiln.calls import Reply
from warmkiln.errors import NotFoundError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.gateway.failures import refusal
from warmkiln_service.gateway.upstream import Upstream, while_connected

_RANGE = re.compile(r"bytes=(?:([0-9]{1,19})-([0-9]{0,19})|-([0-9]{1,19}))", re.IGNORECASE)


async def job_file(upstream: Upstream, caller: Request, job_id: str, index: int) -> Response:
    async def respond() -> Response:
        reply = Reply(None)
        sent = pb.DownloadJobRequest(id=job_id)
        async with aclosing(upstream.replies("DownloadJob", sent, caller)) as events:
            async for event in events:
                chunk = event.video_chunk if event.HasField("video_chunk") else event.image_chunk
                if not chunk.data or chunk.index == index:
                    reply.take(event)
        done, files = reply.finished()
        if index >= len(files):
            raise NotFoundError(f"there is no file {index}: the last is {len(files) - 1}")
        return _ranged(caller, files[index], (done.videos or done.images)[index].mime_type)

    return await while_connected(caller, respond())


def _ranged(caller: Request, file: bytes, media_type: str) -> Response:
    headers = {"accept-ranges": "bytes"}
    size = len(file)
    if (wanted := _range_asked(caller, size)) is None:
        return Response(file, 200, headers, media_type)
    if not wanted:
        problem = f"Range has none of the file's {size} bytes: they count from 0"
        response = refusal(416, problem, "invalid_range")
        response.headers["content-range"] = f"bytes */{size}"
        return response
    headers["content-range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{size}"
    return Response(memoryview(file)[wanted.start : wanted.stop], 206, headers, media_type)


def _range_asked(caller: Request, size: int) -> range | None:
    """HTTP lets a server answer any other form with the whole file.

    If-Range never matches, as no validator is sent.
    """
    match = _RANGE.fullmatch(caller.headers.get("range", ""))
    if not match or "if-range" in caller.headers:
        return None
    first, last, suffix = match.groups()
    if suffix:
        return range(max(0, size - int(suffix)), size)
    return range(int(first), min(int(last or size) + 1, size))
