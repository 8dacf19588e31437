"""The asyncio client of the inference service."""

from collections.abc import Callable, Iterable
from typing import Any, Self, Unpack

import grpc.aio
from opentelemetry.trace import TracerProvider

from warmkiln import calls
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
    ) -> None:
        self.address = address
        self._dialler = calls.Dialler(address, token, tracer_provider)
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
        assembler = calls.Assembler(on_event)
        await self._read("GenerateStream", request, assembler.take, timeout, request_id)
        return assembler.result()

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
        events = await self._read("Compile", request, on_event, timeout)
        return [event.engine for event in events if event.HasField("engine")]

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
        events = await self._read("Compile", request, on_event, timeout)
        return [event.progress for event in events if event.HasField("progress")]

    async def reload(
        self, *, on_event: calls.ReloadListener | None = None, timeout: float | None = None
    ) -> list[pb.Change]:
        events = await self._read("Reload", pb.ReloadRequest(), on_event, timeout)
        return [event.change for event in events if event.HasField("change")]

    async def list_models(self, timeout: float | None = None) -> list[pb.Model]:
        return list((await self.catalogue(timeout)).models)

    async def catalogue(self, timeout: float | None = None) -> pb.ListModelsResponse:
        with self._dialler.call("ListModels") as headers:
            request = pb.ListModelsRequest()
            return await self._stub.ListModels(request, timeout=timeout, metadata=headers)

    async def list_engines(self, timeout: float | None = None) -> list[EngineStatus]:
        with self._dialler.call("ListEngines") as headers:
            request = pb.ListEnginesRequest()
            response = await self._stub.ListEngines(request, timeout=timeout, metadata=headers)
        return list(response.engines)

    async def server_info(self, timeout: float | None = None) -> pb.GetServerInfoResponse:
        with self._dialler.call("GetServerInfo") as headers:
            request = pb.GetServerInfoRequest()
            return await self._stub.GetServerInfo(request, timeout=timeout, metadata=headers)

    async def _read(
        self,
        method: str,
        request: object,
        listener: Callable[[Any], object] | None,
        timeout: float | None,
        request_id: str | None = None,
    ) -> list[Any]:
        events = []
        with self._dialler.call(method, request_id) as headers:
            call = getattr(self._stub, method)(request, timeout=timeout, metadata=headers)
            try:
                async for event in call:
                    events.append(event)
                    if listener:
                        listener(event)
            finally:
                call.cancel()
        return events
