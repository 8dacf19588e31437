"""The gateway as a running HTTP server, on the event loop of the replica that it calls."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import grpc
import python_multipart  # noqa: F401 - Starlette would miss it only at the first edit
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from warmkiln.errors import InvalidArgumentError, WarmkilnError
from warmkiln_hosting.addresses import binding, split_address
from warmkiln_hosting.background import log_failure
from warmkiln_hosting.server import GRACE_SECONDS
from warmkiln_hosting.watched import Watched
from warmkiln_service.config.settings import Settings
from warmkiln_service.gateway import failures
from warmkiln_service.gateway.connections import TimedConnection
from warmkiln_service.gateway.console import console_routes
from warmkiln_service.gateway.jobs_api import JobsApi
from warmkiln_service.gateway.middleware import OriginMiddleware
from warmkiln_service.gateway.openai_api import OpenAiApi
from warmkiln_service.gateway.upstream import Upstream
from warmkiln_service.gateway.videos_api import VideosApi

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the replica's, which drains first."""
        yield


@asynccontextmanager
async def gateway(channel: grpc.aio.Channel, settings: Settings) -> AsyncIterator[None]:
    assert settings.http
    settings.check_exposure(settings.http, "--http")
    config = uvicorn.Config(
        application(Upstream(channel), settings),
        log_config=None,
        access_log=False,  # the service logs each call
        lifespan="off",
        http=TimedConnection,
        ws="none",
        proxy_headers=False,
        server_header=False,
        limit_concurrency=2
        * settings.max_open_calls,  # so that the service's own limit speaks first
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    config.load()
    config.ssl = _rotating_tls(settings) if settings.tls_cert else None
    host, port = split_address(settings.http)
    with binding(settings.http, "--http"):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family)
    scheme = "https" if config.ssl else "http"
    log.info("the console is on %s://%s:%d/", scheme, host, listener.getsockname()[1])
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    log_failure(serving, "the HTTP server")
    try:
        yield
    finally:
        server.should_exit = True
        await serving


def application(upstream: Upstream, settings: Settings) -> OriginMiddleware:
    routes = [*OpenAiApi(upstream).routes, *VideosApi(upstream).routes, *JobsApi(upstream).routes]
    handlers = {
        WarmkilnError: failures.for_our_error,
        HTTPException: failures.for_starlettes_error,
        ClientDisconnect: failures.for_a_caller_who_left,
    }
    routed = Starlette(routes=[*routes, *console_routes(upstream)], exception_handlers=handlers)
    return OriginMiddleware(routed, settings.http_hosts, settings.max_request_size)


def _rotating_tls(settings: Settings) -> ssl.SSLContext:
    """Each handshake takes the files as they are then, as gRPC's do."""

    def read() -> ssl.SSLContext:
        assert settings.tls_cert
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
            if settings.tls_client_ca:
                context.load_verify_locations(settings.tls_client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise InvalidArgumentError(f"--http cannot use the TLS files: {error}") from None
        return context

    contexts = Watched((settings.tls_client_ca, settings.tls_cert, settings.tls_key), read)

    def choose(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
        connection.context = contexts.current()

    first = contexts.current()
    first.sni_callback = choose
    return first
