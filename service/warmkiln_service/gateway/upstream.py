"""Calls the gRPC service on behalf of an HTTP request."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

import grpc
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from warmkiln.errors import WarmkilnError, typed_errors
from warmkiln.transport import FORWARDED_HEADERS
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub

T = TypeVar("T")
_FIT_FOR_GRPC = re.compile(r"[ -~]{1,5000}")


class Upstream:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stub = InferenceServiceStub(channel)

    async def replies(
        self, method: str, sent: object, caller: Request
    ) -> AsyncGenerator[Any, None]:
        """One, for a unary call. Closing it stops the server's work."""
        given = ((name, caller.headers.get(name, "")) for name in FORWARDED_HEADERS)
        headers = [(name, value) for name, value in given if _FIT_FOR_GRPC.fullmatch(value)]
        call = getattr(self._stub, method)(sent, metadata=headers)
        try:
            with typed_errors("the inference service"):
                if isinstance(call, Awaitable):
                    yield await call
                else:
                    async for reply in call:
                        yield reply
        finally:
            call.cancel()

    async def ask(self, method: str, sent: object, caller: Request) -> Any:
        async with aclosing(self.replies(method, sent, caller)) as replies:
            return await anext(replies)


async def while_connected(caller: Request, work: Awaitable[T]) -> T:
    """For a request whose body has been read."""

    async def left() -> None:
        while (await caller.receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    leaving = asyncio.create_task(left())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def streamed(
    lines: AsyncGenerator[str, None], on_error: Callable[[WarmkilnError], str], media_type: str
) -> Response:
    """An error before the first line is raised, so that it gets its own HTTP status."""
    first = await anext(lines, "")

    async def all_lines() -> AsyncIterator[str]:
        async with aclosing(lines):
            yield first
            try:
                async for line in lines:
                    yield line
            except WarmkilnError as error:
                yield on_error(error)

    return StreamingResponse(all_lines(), media_type=media_type)
