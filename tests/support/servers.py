"""Real gRPC servers on loopback, in a thread of the test process."""

import asyncio
import random
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from http.client import HTTPConnection

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

from warmkiln_cache.server import standalone_cache


@contextmanager
def in_background(context):
    """Hold an async context open on an event loop of its own."""
    entered, leave = Future(), threading.Event()

    async def hold():
        try:
            async with context as value:
                entered.set_result(value)
                while not leave.is_set():
                    await asyncio.sleep(0.01)
        except Exception as error:
            if entered.done():
                raise
            entered.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=[hold()])
    thread.start()
    try:
        yield entered.result()
    finally:
        leave.set()
        thread.join()


def cache_server(data_dir, listen="127.0.0.1:0", **settings):
    return in_background(standalone_cache(data_dir, listen, **settings))


def inference_server(data_dir, listen="127.0.0.1:0", edits=None, **settings):
    """A reload reads the settings with what the dict `edits` holds by then."""
    from warmkiln_service.commands.serve import new_server
    from warmkiln_service.config.settings import Settings
    from warmkiln_service.rpc.server import inference_service

    def read():
        usual = {"data_dir": data_dir, "device": "cpu", "precision": "fp32"}
        usual["warm_from_traffic"] = 0  # so that a first request shows where its engine came from
        return Settings(**usual | settings | (edits or {}))

    @asynccontextmanager
    async def serving():
        chosen = read()
        server = new_server(chosen)
        address = server.listen(listen, chosen.tls())
        async with inference_service(server, chosen, read):
            yield address

    return in_background(serving())


def free_ports(count):
    """Below the range from which the system picks, so that no connection takes one meanwhile."""
    with ExitStack() as held:
        ports = []
        while len(ports) < count:
            with suppress(OSError):
                address = "127.0.0.1", random.SystemRandom().randrange(20000, 32000)
                held.enter_context(socket.create_server(address))
                ports.append(address[1])
        return ports


def free_addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


def free_address():
    return free_addresses(1)[0]


def health(channel, name=""):
    request = HealthCheckRequest(service=name)
    status = HealthStub(channel).Check(request, timeout=60, wait_for_ready=True).status
    return HealthCheckResponse.ServingStatus.Name(status)


def page(address, path):
    """The status and the text, with no proxy between."""
    with closing(HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def metric(address, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(page(address, "/metrics")[1])
    samples = (each for family in families for each in family.samples if each.name == name)
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return value
