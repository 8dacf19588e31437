"""An asyncio gRPC server with health, reflection and clear errors."""

import asyncio
import errno
import ipaddress
import logging
import re
import signal
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln.transport import SERVER_OPTIONS, Tls
from warmkiln_cache.hosting.guard import ErrorGuard

GRACE_SECONDS = 5


class Server:
    """Reports NOT_SERVING until `set_ready`. Add the service itself to `grpc` before `running`."""

    def __init__(self, service_name: str, options: Sequence[tuple[str, int]] = ()) -> None:
        self.grpc = grpc.aio.server(
            interceptors=[ErrorGuard()], options=[*SERVER_OPTIONS, *options]
        )
        self._service_name = service_name
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        self._add_reflection()

    def listen(self, address: str, tls: Tls | None = None) -> str:
        """Bind HOST:PORT and return it, with the real port in place of 0."""
        host, port = split_address(address)
        try:
            _probe(host.strip("[]"), port)
            if tls is None:
                return f"{host}:{self.grpc.add_insecure_port(address)}"
            identity = [(tls.key or b"", tls.certificate or b"")]
            credentials = grpc.ssl_server_credentials(identity, tls.ca, tls.ca is not None)
            return f"{host}:{self.grpc.add_secure_port(address, credentials)}"
        except (OSError, RuntimeError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
                advice = "the port is in use. Stop what is using it, or pick another with --listen"
            else:
                advice = f"{error}. Give --listen an address of this machine"
            raise FailedPreconditionError(f"cannot listen on {address}: {advice}") from None

    async def set_ready(self, ready: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", self._service_name):
            await self._health.set(name, status.SERVING if ready else status.NOT_SERVING)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.set_ready(False)
        await self.grpc.start()
        try:
            yield
        finally:
            await self.stop()

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self.grpc.stop(GRACE_SECONDS)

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


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise ValueError(f"{quoted(address)} is not HOST:PORT, such as 127.0.0.1:50051")
    return match[1], int(match[2])


def is_loopback(address: str) -> bool:
    """By what the host resolves to: a name such as 127.example.com can be anything."""
    try:
        found = socket.getaddrinfo(split_address(address)[0].strip("[]"), None)
    except (OSError, UnicodeError) as error:
        raise FailedPreconditionError(
            f"cannot listen on {address}: {error}. Give --listen an address of this machine"
        ) from None
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)


def _probe(host: str, port: int) -> None:
    """gRPC does not say why a bind failed, and is content with any one of a name's addresses."""
    failures = []
    candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, address in candidates:
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise
            failures.append(error)
    if len(failures) == len(candidates):
        raise failures[0]


def stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def start_logging(level: str) -> None:
    """For a command's own process: our messages at `level`, and libraries' warnings."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("warmkiln_cache", "warmkiln_service"):
        logging.getLogger(package).setLevel(level.upper())
