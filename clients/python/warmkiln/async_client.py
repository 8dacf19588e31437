"""The asyncio client of the inference service."""

from collections.abc import Callable, Iterable
from typing import Any, Self, Unpack

import grpc.aio
from opentelemetry.trace import TracerProvider
from tenacity import AsyncRetrying

from warmkiln import calls
from warmkiln.messages import ImageInput
from warmkiln.retries import DEFAULT_RETRIES
from warmkiln.transport import CHANNEL_OPTIONS, INFERENCE_ADDRESS, Tls
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.engine_pb2 import EngineStatus, EngineUse
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub


class AsyncClient:
    """Has the methods of `Client`, as coroutines. Cancelling one stops its request."""

    def __init__(
        self,
        address: str = INFERENCE_ADDRESS,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        tracer_provider: TracerProvider | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self.address = address
        self._channels = calls.ChannelFactory(address, token, tracer_provider, retries)
        if tls is None:
            self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        else:
            credentials = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.certificate)
            self._channel = grpc.aio.secure_channel(address, credentials, CHANNEL_OPTIONS)
        self._stub = InferenceServiceStub(self._channel)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(
        self,
        prompt: str,
        *,
        on_event: calls.GenerateListener | None = None,
        preview_every: int = 0,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.GenerateOptions],
    ) -> calls.Generation:
        request = calls.generate_request(prompt, preview_every, options)
        reply = await self._read("GenerateStream", request, on_event, timeout, request_id)
        return reply.generation()

    async def upscale(
        self,
        image: ImageInput,
        name: str,
        *,
        on_event: calls.GenerateListener | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.UpscaleOptions],
    ) -> calls.Generation:
        request = calls.upscale_request(image, name, options)
        reply = await self._read("UpscaleStream", request, on_event, timeout, request_id)
        return reply.generation()

    async def compile(
        self,
        sizes: Iterable[tuple[int, int]] = (),
        batch_sizes: Iterable[int] = (),
        *,
        on_event: calls.CompileListener | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.CompileOptions],
    ) -> list[EngineUse]:
        request = calls.compile_request(sizes, batch_sizes, options)
        return (await self._read("Compile", request, on_event, timeout)).every("engine")

    async def compile_dry_run(
        self,
        sizes: Iterable[tuple[int, int]] = (),
        batch_sizes: Iterable[int] = (),
        *,
        on_event: calls.CompileListener | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.CompileOptions],
    ) -> list[EngineStatus]:
        request = calls.compile_request(sizes, batch_sizes, options, dry_run=True)
        return (await self._read("Compile", request, on_event, timeout)).every("progress")

    async def reload(
        self, *, on_event: calls.ReloadListener | None = None, timeout: float | None = None
    ) -> list[pb.Change]:
        return (await self._read("Reload", pb.ReloadRequest(), on_event, timeout)).every("change")

    async def list_models(self, timeout: float | None = None) -> list[pb.Model]:
        return list((await self.catalogue(timeout)).models)

    async def catalogue(self, timeout: float | None = None) -> pb.ListModelsResponse:
        response: pb.ListModelsResponse = await self._ask(
            "ListModels", pb.ListModelsRequest(), timeout
        )
        return response

    async def list_engines(self, timeout: float | None = None) -> list[EngineStatus]:
        return list((await self._ask("ListEngines", pb.ListEnginesRequest(), timeout)).engines)

    async def server_info(self, timeout: float | None = None) -> pb.GetServerInfoResponse:
        request = pb.GetServerInfoRequest()
        response: pb.GetServerInfoResponse = await self._ask("GetServerInfo", request, timeout)
        return response

    async def _ask(self, method: str, request: object, timeout: float | None) -> Any:
        retry_policy = self._channels.retry_policy(method, timeout)
        send = getattr(self._stub, method)
        async for attempt in AsyncRetrying(**retry_policy.policy):
            with attempt, self._channels.call(method, request) as headers:
                response = await send(request, timeout=retry_policy.seconds_left, metadata=headers)
        return response

    async def _read(
        self,
        method: str,
        request: object,
        listener: Callable[[Any], object] | None,
        timeout: float | None,
        request_id: str | None = None,
    ) -> calls.Reply:
        retry_policy = self._channels.retry_policy(method, timeout)
        send = getattr(self._stub, method)
        reply = calls.Reply(listener)
        async for attempt in AsyncRetrying(**retry_policy.policy):
            with attempt, self._channels.call(method, request, request_id) as headers:
                reply.begin()
                call = send(request, timeout=retry_policy.seconds_left, metadata=headers)
                try:
                    async for event in call:
                        reply.take(event)
                finally:
                    call.cancel()
        return reply
