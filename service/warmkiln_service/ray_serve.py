"""Ray Serve's way in. Each of its replicas runs the ordinary server, and passes calls on to it."""

import gc
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from ray import serve

from warmkiln.errors import STATUS_TRAILER, InvalidArgumentError, UnavailableError
from warmkiln.transport import FORWARDED_HEADERS, LIVENESS, PUSHBACK_TRAILER
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub
from warmkiln_service.commands.serve import new_server, prepare_process, settings_reader
from warmkiln_service.config.settings import Settings
from warmkiln_service.rpc.server import inference_service

_TRAILERS = STATUS_TRAILER, PUSHBACK_TRAILER
_HEALTH_SECONDS = 20


def app(arguments: Mapping[str, Any]) -> Any:
    """`flags` are those of `warmkiln serve`. Each replica reads its own files and variables."""
    flags = arguments.get("flags", [])
    is_a_list = isinstance(flags, list) and all(isinstance(each, str) for each in flags)
    if arguments.keys() - {"flags"} or not is_a_list:
        raise InvalidArgumentError("args takes only `flags`, a list such as [--cache=HOST:PORT]")
    try:
        settings_reader(flags)
    except SystemExit:  # argparse has said why, and Ray would take this for a crash
        raise InvalidArgumentError(f"`warmkiln serve` does not take all of {flags}") from None
    usual = Settings()
    # Ray's default of 5 would leave nothing to batch, and no say to the server's own queue.
    options = {
        "max_ongoing_requests": usual.max_open_calls,
        "graceful_shutdown_timeout_s": usual.drain_seconds,
    }
    return serve.deployment(Relay, name="warmkiln", **options).bind(flags)


class Relay:
    """Ray calls the method that has the RPC's name, and gives the context by that keyword."""

    async def __init__(self, flags: Sequence[str]) -> None:  # type: ignore[misc]
        name = serve.get_replica_context().replica_id.unique_id
        read = settings_reader([f"--replica={name}", *flags])
        settings = read()
        if settings.tls_cert or not settings.plaintext:
            raise InvalidArgumentError(
                "Ray's gRPC proxy has no TLS, and listens on every address: give --plaintext "
                "and no --tls-cert, and encrypt in front of it"
            )
        prepare_process(settings)
        async with AsyncExitStack() as stack:
            server = new_server(settings)
            channel = await stack.enter_async_context(server.private_channel())
            await stack.enter_async_context(inference_service(server, settings, read, gc.freeze))
            self._stack = stack.pop_all()
        self._stub = InferenceServiceStub(channel)
        self._health = health_pb2_grpc.HealthStub(channel)

    async def __del__(self) -> None:
        """Ray awaits this once it has drained the replica, or after a start that failed."""
        if stack := vars(self).pop("_stack", None):
            await stack.aclose()

    async def check_health(self) -> None:
        request = health_pb2.HealthCheckRequest(service=LIVENESS)
        reply = await self._health.Check(request, timeout=_HEALTH_SECONDS)
        if reply.status != reply.SERVING:
            raise UnavailableError("the replica has lost its data directory")

    async def Check(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._health.Check, request, grpc_context)

    async def Generate(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._stub.Generate, request, grpc_context)

    async def Upscale(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._stub.Upscale, request, grpc_context)

    async def ListModels(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._stub.ListModels, request, grpc_context)

    async def ListEngines(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._stub.ListEngines, request, grpc_context)

    async def ListShapes(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._stub.ListShapes, request, grpc_context)

    async def GetServerInfo(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._stub.GetServerInfo, request, grpc_context)

    async def SubmitJob(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._stub.SubmitJob, request, grpc_context)

    async def GetJob(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._stub.GetJob, request, grpc_context)

    async def CancelJob(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._stub.CancelJob, request, grpc_context)

    async def ListJobs(self, request: Any, grpc_context: Any) -> Any:
        return await _ask(self._stub.ListJobs, request, grpc_context)

    async def WatchJob(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        async for event in _follow(self._stub.WatchJob, request, grpc_context, pb.Job()):
            yield event

    async def DownloadJob(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        last = pb.GenerateStreamResponse(heartbeat=pb.Heartbeat())
        async for event in _follow(self._stub.DownloadJob, request, grpc_context, last):
            yield event

    async def GenerateStream(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        last = pb.GenerateStreamResponse(heartbeat=pb.Heartbeat())
        async for event in _follow(self._stub.GenerateStream, request, grpc_context, last):
            yield event

    async def UpscaleStream(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        last = pb.GenerateStreamResponse(heartbeat=pb.Heartbeat())
        async for event in _follow(self._stub.UpscaleStream, request, grpc_context, last):
            yield event

    async def Compile(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        last = pb.CompileResponse(heartbeat=pb.Heartbeat())
        async for event in _follow(self._stub.Compile, request, grpc_context, last):
            yield event

    async def Reload(self, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
        last = pb.ReloadResponse(heartbeat=pb.Heartbeat())
        async for event in _follow(self._stub.Reload, request, grpc_context, last):
            yield event


async def _ask(method: Any, request: object, context: Any) -> Any:
    try:
        return await method(request, metadata=_headers(context))
    except grpc.aio.AioRpcError as failure:
        _fail(context, failure)
        return pb.Heartbeat()  # no bytes


async def _follow(method: Any, request: object, context: Any, last: object) -> AsyncIterator[Any]:
    call = method(request, metadata=_headers(context))
    try:
        async for event in call:
            yield event
    except grpc.aio.AioRpcError as failure:
        _fail(context, failure)
        yield last
    finally:
        call.cancel()


def _headers(context: Any) -> list[tuple[str, str]]:
    return [
        (name, value) for name, value in context.invocation_metadata() if name in FORWARDED_HEADERS
    ]


def _fail(context: Any, failure: grpc.aio.AioRpcError) -> None:
    """Ray sends trailers only along with a message, so a raised error would lose its details."""
    trailers: Any = failure.trailing_metadata() or ()
    context.set_code(failure.code())
    context.set_details(failure.details())
    context.set_trailing_metadata([(name, value) for name, value in trailers if name in _TRAILERS])
