"""How telemetry leaves a process: metrics and probes over HTTP, and traces over OTLP."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.metadata import version
from socketserver import ThreadingTCPServer

from opentelemetry.trace import Tracer
from prometheus_client import Gauge, ProcessCollector
from prometheus_client.exposition import choose_encoder

from warmkiln.errors import FailedPreconditionError
from warmkiln_hosting.addresses import binding, split_address
from warmkiln_hosting.server import Server
from warmkiln_hosting.settings import ServerSettings

log = logging.getLogger(__name__)

_SCRAPE_SECONDS, _EXPORT_SECONDS, _POLL_SECONDS = 10, 5, 0.2


@contextmanager
def exporting(server: Server, settings: ServerSettings, name: str) -> Iterator[None]:
    registry = server.telemetry.registry
    ProcessCollector(registry=registry)
    ready = Gauge("warmkiln_ready", "1 while the server asks for traffic", registry=registry)
    ready.set_function(lambda: server.is_ready)
    with ExitStack() as stack:
        if settings.otlp_endpoint:
            server.telemetry.tracer = stack.enter_context(_tracer(settings.otlp_endpoint, name))
        if settings.metrics_listen:
            stack.enter_context(_pages(server, settings.metrics_listen))
        yield


@contextmanager
def _tracer(endpoint: str, name: str) -> Iterator[Tracer]:
    try:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ModuleNotFoundError:
        raise FailedPreconditionError(
            "--otlp-endpoint needs OpenTelemetry's SDK: pip install 'warmkiln[tracing]'"
        ) from None
    ours = Resource.create({"service.name": name, "service.version": version("warmkiln")})
    resource = ours.merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield provider.get_tracer("warmkiln")
    finally:
        provider.shutdown()


@contextmanager
def _pages(server: Server, address: str) -> Iterator[None]:
    host, port = split_address(address)

    class Pages(BaseHTTPRequestHandler):
        timeout = _SCRAPE_SECONDS

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            kind = "text/plain"
            status = HTTPStatus.OK
            body = b"ok\n"
            if path == "/metrics":
                encode, kind = choose_encoder(self.headers.get("Accept", ""))
                body = encode(server.telemetry.registry)
            elif path in ("/readyz", "/livez") and not server.is_alive:
                status = HTTPStatus.SERVICE_UNAVAILABLE
                body = b"its data directory is gone\n"
            elif path == "/readyz" and not server.is_ready:
                status = HTTPStatus.SERVICE_UNAVAILABLE
                body = b"starting or draining\n"
            elif path not in ("/readyz", "/livez"):
                status = HTTPStatus.NOT_FOUND
                body = b"try /metrics, /livez or /readyz\n"
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *arguments: object) -> None:
            log.debug("metrics: %r", format % arguments)

    class Listener(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: object, client_address: object) -> None:
            log.warning("a scrape failed", exc_info=True)

    with binding(address, "--metrics-listen"):
        listener = Listener((host.strip("[]"), port), Pages)
    with listener:
        threading.Thread(target=listener.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        log.info("metrics are on http://%s:%d/metrics", host, listener.server_address[1])
        try:
            yield
        finally:
            listener.shutdown()
