"""An asyncio gRPC server with health, reflection and clear errors."""

import asyncio
import logging
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from warmkiln.transport import LIVENESS, SERVER_OPTIONS, Tls
from warmkiln_hosting.addresses import binding, probe, split_address
from warmkiln_hosting.background import surviving
from warmkiln_hosting.guard import CheckRequest, ErrorGuard
from warmkiln_hosting.telemetry import Telemetry
from warmkiln_hosting.watched import Watched

log = logging.getLogger(__name__)

GRACE_SECONDS = 5
_WATCH_SECONDS = 1


class Server:
    """Alive at once, and ready after `set_ready`. Add the service to `grpc` before `running`."""

    def __init__(
        self,
        service_name: str,
        options: Sequence[tuple[str, int]] = (),
        telemetry: Telemetry | None = None,
        check_request: CheckRequest | None = None,
    ) -> None:
        self.telemetry = telemetry or Telemetry()
        self.is_ready = False
        self.is_alive = True
        self.grpc = grpc.aio.server(
            interceptors=[ErrorGuard(self.telemetry, check_request)],
            options=[*SERVER_OPTIONS, *options],
        )
        self._service_name = service_name
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        self._add_reflection()

    def listen(self, address: str, tls: Watched[Tls] | None = None) -> str:
        """Bind HOST:PORT and return it, with the real port in place of 0."""
        host, port = split_address(address)
        with binding(address, "--listen"):
            probe(host.strip("[]"), port)
            if tls is None:
                return f"{host}:{self.grpc.add_insecure_port(address)}"
            return f"{host}:{self.grpc.add_secure_port(address, _rotating(tls))}"

    @asynccontextmanager
    async def private_channel(self) -> AsyncIterator[Any]:
        """For a relay in this process. Its socket is in a folder that no other user can enter."""
        with tempfile.TemporaryDirectory() as folder:
            self.grpc.add_insecure_port(address := f"unix:{folder}/socket")
            any_size = [("grpc.max_receive_message_length", -1)]
            async with grpc.aio.insecure_channel(address, any_size) as channel:
                yield channel

    async def set_ready(self, ready: bool) -> None:
        status = health_pb2.HealthCheckResponse
        self.is_ready = ready and self.is_alive
        for name in ("", self._service_name):
            await self._health.set(name, status.SERVING if self.is_ready else status.NOT_SERVING)

    @contextmanager
    def needing(self, *paths: Path) -> Iterator[None]:
        """If one of these is deleted, both probes fail, so that the process is started again."""
        watching = asyncio.create_task(self._fail_without(paths))
        try:
            yield
        finally:
            watching.cancel()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.set_ready(False)
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self.grpc.start()
        try:
            yield
        finally:
            await self.stop()

    async def stop(self) -> None:
        self.is_ready = False
        await self._health.enter_graceful_shutdown()
        await self.grpc.stop(GRACE_SECONDS)

    async def _fail_without(self, paths: Sequence[Path]) -> None:
        while True:
            with surviving("watching the data directory"):
                if lost := await asyncio.to_thread(next, filterfalse(os.path.exists, paths), None):
                    break
            await asyncio.sleep(_WATCH_SECONDS)
        log.error("%s has been deleted, so this server is not ready: restart it", lost)
        self.is_alive = False
        await self.set_ready(False)
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.NOT_SERVING)

    def _add_reflection(self) -> None:
        names = (self._service_name, health.SERVICE_NAME, reflection.SERVICE_NAME)
        servicer = reflection.aio.ReflectionServicer(names)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(servicer, self.grpc)
        # The package serves only v1alpha. Some clients ask for v1, whose messages are the same.
        handler = grpc.stream_stream_rpc_method_handler(
            servicer.ServerReflectionInfo,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
        methods = {"ServerReflectionInfo": handler}
        self.grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("grpc.reflection.v1.ServerReflection", methods)]
        )


def _rotating(tls: Watched[Tls]) -> grpc.ServerCredentials:
    """gRPC asks before each handshake. Connections that are open stay so."""
    in_use = tls.current()

    def configured(files: Tls) -> Any:
        identity = [(files.key or b"", files.certificate or b"")]
        return grpc.ssl_server_certificate_configuration(identity, files.ca)

    def renewed() -> Any:
        nonlocal in_use
        earlier = in_use
        in_use = tls.current()
        return None if in_use == earlier else configured(in_use)

    return grpc.dynamic_ssl_server_credentials(configured(in_use), renewed, in_use.ca is not None)


def stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
