"""The blocking client of the inference service."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, Unpack

import grpc

from warmkiln import calls
from warmkiln.errors import typed_errors
from warmkiln.transport import CHANNEL_OPTIONS, INFERENCE_ADDRESS, Tls
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.engine_pb2 import EngineStatus, EngineUse
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub


class Connection:
    """A channel that closes with its `with` block."""

    def __init__(self, address: str, tls: Tls | None = None) -> None:
        self.address = address
        if tls is None:
            self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        else:
            credentials = grpc.ssl_channel_credentials(tls.ca, tls.key, tls.certificate)
            self._channel = grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _streaming(self, call: Any) -> Iterator[None]:
        """Tells the server to stop if the caller does, as on Ctrl-C."""
        try:
            with typed_errors(self.address):
                yield
        finally:
            call.cancel()


class Client(Connection):
    """Safe to share between threads. Timeouts are in seconds, and failures are WarmkilnErrors."""

    def __init__(self, address: str = INFERENCE_ADDRESS) -> None:
        super().__init__(address)
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self,
        prompt: str,
        *,
        on_event: calls.GenerateListener | None = None,
        preview_every: int = 0,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.GenerateOptions],
    ) -> calls.Generation:
        """Make images. `on_event` gets the queued, compiling, step and preview events."""
        request = calls.generate_request(prompt, preview_every, options)
        assembler = calls.Assembler(on_event)
        call = self._stub.GenerateStream(request, timeout, calls.headers(request_id))
        with self._streaming(call):
            for event in call:
                assembler.take(event)
        return assembler.result()

    def compile(
        self,
        sizes: Iterable[tuple[int, int]] = (),
        batch_sizes: Iterable[int] = (),
        *,
        on_event: calls.CompileListener | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.CompileOptions],
    ) -> list[EngineUse]:
        """Get engines ready for each (width, height) at each batch size."""
        events = self._compile(
            calls.compile_request(sizes, batch_sizes, options), on_event, timeout
        )
        return [event.engine for event in events if event.HasField("engine")]

    def compile_dry_run(
        self,
        sizes: Iterable[tuple[int, int]] = (),
        batch_sizes: Iterable[int] = (),
        *,
        on_event: calls.CompileListener | None = None,
        timeout: float | None = None,
        **options: Unpack[calls.CompileOptions],
    ) -> list[EngineStatus]:
        """Say where each engine that `compile` needs stands, and load and build nothing."""
        request = calls.compile_request(sizes, batch_sizes, options, dry_run=True)
        events = self._compile(request, on_event, timeout)
        return [event.progress for event in events if event.HasField("progress")]

    def list_models(self, timeout: float | None = None) -> list[pb.Model]:
        return list(self.catalogue(timeout).models)

    def catalogue(self, timeout: float | None = None) -> pb.ListModelsResponse:
        """The models, the LoRAs, and what did not load."""
        with typed_errors(self.address):
            return self._stub.ListModels(pb.ListModelsRequest(), timeout)

    def list_engines(self, timeout: float | None = None) -> list[EngineStatus]:
        with typed_errors(self.address):
            return list(self._stub.ListEngines(pb.ListEnginesRequest(), timeout).engines)

    def server_info(self, timeout: float | None = None) -> pb.GetServerInfoResponse:
        with typed_errors(self.address):
            return self._stub.GetServerInfo(pb.GetServerInfoRequest(), timeout)

    def _compile(
        self,
        request: pb.CompileRequest,
        on_event: calls.CompileListener | None,
        timeout: float | None,
    ) -> Iterator[pb.CompileResponse]:
        call = self._stub.Compile(request, timeout)
        with self._streaming(call):
            for event in call:
                if on_event:
                    on_event(event)
                yield event
