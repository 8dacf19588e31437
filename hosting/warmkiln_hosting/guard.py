"""The one place where a handler's exception becomes a status. No traceback reaches a caller."""

import asyncio
import logging
import math
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_status import rpc_status

from warmkiln.errors import InvalidArgumentError, UnavailableError, WarmkilnError, to_status
from warmkiln.transport import PUSHBACK_TRAILER
from warmkiln_hosting.telemetry import Telemetry

log = logging.getLogger(__name__)

CheckRequest = Callable[[str, bytes], None]  # given a method's path, and its request's bytes


class _CallerLeftError(WarmkilnError):
    code = grpc.StatusCode.CANCELLED
    reason = "CANCELLED"


class ErrorGuard(grpc.aio.ServerInterceptor):
    def __init__(self, telemetry: Telemetry, check_request: CheckRequest | None) -> None:
        self._telemetry = telemetry
        self._check_request = check_request

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        method = handler_call_details.method
        if handler is None or not method.startswith("/warmkiln."):
            return handler
        kind = "_".join(
            "stream" if streaming else "unary"
            for streaming in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = getattr(handler, kind)

        def parse(data: bytes) -> Any:
            """gRPC would turn an error here into INTERNAL, so the handler is given it."""
            try:
                if self._check_request:
                    self._check_request(method, data)
                return handler.request_deserializer(data)
            except WarmkilnError as error:
                return error
            except DecodeError as error:
                return InvalidArgumentError(
                    f"the request is damaged ({error}): use generated stubs"
                )

        def begin(request: Any, context: Any) -> Any:
            if isinstance(request, WarmkilnError):
                raise request
            return behaviour(request, context)

        async def reply(request: Any, context: Any) -> Any:
            async with self._call(method, context):
                return await begin(request, context)

        async def stream(request: Any, context: Any) -> None:
            # Writing here, not yielding to gRPC, ends the handler as soon as its caller leaves.
            async with self._call(method, context), aclosing(begin(request, context)) as events:
                async for event in events:
                    await _write(context, event)

        guarded = handler._replace(**{kind: stream if handler.response_streaming else reply})
        return (
            guarded if handler.request_streaming else guarded._replace(request_deserializer=parse)
        )

    @asynccontextmanager
    async def _call(self, method: str, context: Any) -> AsyncIterator[None]:
        with self._telemetry.call(method, context) as ending:
            try:
                with typed(method):
                    yield
            except WarmkilnError as error:
                ending.code = error.code
                ending.error = error
        if ending.error:
            await _abort(context, ending.error)


async def _abort(context: Any, error: WarmkilnError) -> None:
    status = rpc_status.to_status(to_status(error))
    trailers = list(status.trailing_metadata)
    if error.retry_after is not None:
        trailers.append((PUSHBACK_TRAILER, str(math.ceil(1000 * error.retry_after))))
    await context.abort(status.code, status.details, tuple(trailers))


async def _write(context: Any, event: object) -> None:
    try:
        await context.write(event)
    except grpc.aio.InternalError:  # the caller left while this message was on its way
        raise _CallerLeftError("the connection closed during the reply") from None


@contextmanager
def typed(method: str) -> Iterator[None]:
    try:
        yield
    except WarmkilnError:
        raise
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        # Something that the handler awaited was cancelled. Passing that on hangs the caller.
        raise UnavailableError("the server is stopping: try again") from None
    except Exception:
        incident = uuid.uuid4().hex[:12]
        log.exception("%s failed (incident %s)", method, incident)
        message = f"internal error: see incident {incident} in the server's log"
        raise WarmkilnError(message) from None
