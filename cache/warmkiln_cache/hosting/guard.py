"""The one place where a handler's exception becomes a status. No traceback reaches a caller."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from grpc_status import rpc_status

from warmkiln.errors import UnavailableError, WarmkilnError, to_status

log = logging.getLogger(__name__)


class ErrorGuard(grpc.aio.ServerInterceptor):
    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None or not method.startswith("/warmkiln."):
            return handler
        kind = "_".join(
            "stream" if streaming else "unary"
            for streaming in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = getattr(handler, kind)

        async def reply(request: Any, context: Any) -> Any:
            async with _as_status(method, context):
                return await behaviour(request, context)

        async def stream(request: Any, context: Any) -> None:
            # Writing here, not yielding to gRPC, ends the handler as soon as its caller leaves.
            async with _as_status(method, context), aclosing(behaviour(request, context)) as events:
                async for event in events:
                    await _write(context, event)

        return handler._replace(**{kind: stream if handler.response_streaming else reply})


async def _write(context: Any, event: object) -> None:
    try:
        await context.write(event)
    except grpc.aio.InternalError:  # the caller left while this message was on its way
        raise UnavailableError("the connection closed during the reply") from None


@asynccontextmanager
async def _as_status(method: str, context: Any) -> AsyncIterator[None]:
    try:
        yield
    except WarmkilnError as error:
        await _abort(context, error)
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        # Something that the handler awaited was cancelled. Passing that on hangs the caller.
        await _abort(context, UnavailableError("the server is stopping: try again"))
    except Exception:
        incident = uuid.uuid4().hex[:12]
        log.exception("%s failed (incident %s)", method, incident)
        message = f"internal error: see incident {incident} in the server's log"
        await _abort(context, WarmkilnError(message))


async def _abort(context: Any, error: WarmkilnError) -> None:
    await context.abort_with_status(rpc_status.to_status(to_status(error)))
