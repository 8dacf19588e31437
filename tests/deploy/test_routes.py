"""What a real Envoy tries again, counted by three stand-ins for replicas that are always away."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tests.deploy.helpers import call
from tests.support.envoy import envoy_before
from tests.support.servers import eventually, free_address
from warmkiln.transport import INFERENCE_SERVICE

tries = Counter()
release = threading.Event()


class Replica(grpc.GenericRpcHandler):
    def service(self, details):
        def answer(request, context):
            tries[details.method.rpartition("/")[2]] += 1
            if request != b"stay":
                context.abort(grpc.StatusCode.UNAVAILABLE, "the jobs' database is away")
            yield b"first"
            release.wait()
            yield b"last"

        if INFERENCE_SERVICE in details.method:
            return grpc.unary_stream_rpc_method_handler(answer)
        return None


class Gateway(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        tries[self.path] += 1
        self.send_response(200 if self.path == "/readyz" else 503)
        self.send_header("content-length", "0")
        self.send_header("connection", "close")
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def proxy():
    replicas, gateways = [], []
    with ExitStack() as stack:
        for _ in "abc":
            server = grpc.server(ThreadPoolExecutor(4), [Replica()])
            (probes := health.HealthServicer()).set(
                INFERENCE_SERVICE, health_pb2.HealthCheckResponse.SERVING
            )
            health_pb2_grpc.add_HealthServicer_to_server(probes, server)
            replicas.append(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
            server.start()
            stack.callback(server.stop, 0)
            pages = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Gateway))
            threading.Thread(target=pages.serve_forever, args=[0.02]).start()
            stack.callback(pages.shutdown)
            gateways.append([f"127.0.0.1:{pages.server_port}"] * 2)
        started = stack.enter_context(envoy_before(replicas, free_address(), gateways))
        started.await_healthy(3, gateways=3)
        yield started


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        *((each, 1) for each in ("Reload", "SubmitJob")),
        *((each, 3) for each in ("GetJob", "WatchJob", "DownloadJob", "CancelJob", "ListJobs")),
    ],
)
def test_a_call_that_a_replica_has_read_is_repeated_only_if_that_is_safe(proxy, method, expected):
    tries.clear()
    with grpc.insecure_channel(proxy.inference) as channel, pytest.raises(grpc.RpcError) as caught:
        next(channel.unary_stream(f"/{INFERENCE_SERVICE}/{method}")(b""))
    assert (caught.value.details(), tries[method]) == ("the jobs' database is away", expected)


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected"),
    [
        ("/v1/jobs", {}, {}, 1),
        ("/v1/jobs?", {}, {}, 1),
        ("/v1/jobs", {}, {"Idempotency_Key": "one"}, 3),
        ("/v1/jobs", None, {}, 3),
        ("/v1/images/generations", {}, {}, 3),
    ],
)
def test_a_submit_over_http_is_repeated_only_with_a_key(proxy, path, body, headers, expected):
    tries.clear()
    assert (call(proxy.gateway, path, body, **headers)[0], tries[path]) == (503, expected)


@pytest.mark.parametrize("seconds", [0, pytest.param(16, marks=pytest.mark.slow)])
def test_a_watcher_is_no_load_and_outlasts_envoys_usual_timeout(proxy, seconds):
    release.clear()
    with grpc.insecure_channel(proxy.inference) as channel:
        try:
            events = channel.unary_stream(f"/{INFERENCE_SERVICE}/WatchJob")(b"stay")
            assert next(events) == b"first"
            eventually(lambda: proxy.count("cluster.replicas.upstream_rq_active") == 0, 10)
            assert proxy.count("cluster.watched.upstream_rq_active") == 1
            time.sleep(seconds)
        finally:
            release.set()
        assert list(events) == [b"last"]
