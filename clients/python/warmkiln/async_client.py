"""The asyncio client of the inference service."""

from collections.abc import Callable, Iterable
from typing import Any, Self, Unpack

import grpc.aio

from warmkiln import calls
from warmkiln.errors import typed_errors
from warmkiln.transport import CHANNEL_OPTIONS, INFERENCE_ADDRESS
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.engine_pb2 import EngineStatus, EngineUse
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub


class AsyncClient:
    """Has the methods of `Client`, as coroutines. Cancelling one stops its request."""

    def __init__(self, address: str = INFERENCE_ADDRESS) -> None:
        self.address = address
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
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
        metadata = calls.headers(request_id)
        call = self._stub.GenerateStream(request, timeout=timeout, metadata=metadata)
        await self._read(call, assembler.take)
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
        events = await self._read(self._stub.Compile(request, timeout=timeout), on_event)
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
        events = await self._read(self._stub.Compile(request, timeout=timeout), on_event)
        return [event.progress for event in events if event.HasField("progress")]

    async def list_models(self, timeout: float | None = None) -> list[pb.Model]:
        return list((await self.catalogue(timeout)).models)

    async def catalogue(self, timeout: float | None = None) -> pb.ListModelsResponse:
        with typed_errors(self.address):
            return await self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout)

    async def list_engines(self, timeout: float | None = None) -> list[EngineStatus]:
        with typed_errors(self.address):
            response = await self._stub.ListEngines(pb.ListEnginesRequest(), timeout=timeout)
        return list(response.engines)

    async def server_info(self, timeout: float | None = None) -> pb.GetServerInfoResponse:
        with typed_errors(self.address):
            return await self._stub.GetServerInfo(pb.GetServerInfoRequest(), timeout=timeout)

    async def _read(self, call: Any, listener: Callable[[Any], object] | None) -> list[Any]:
        events = []
        try:
            with typed_errors(self.address):
                async for event in call:
                    events.append(event)
                    if listener:
                        listener(event)
        finally:
            call.cancel()
        return events
