"""Real gRPC servers on loopback, in a thread of the test process."""

import asyncio
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager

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


def inference_server(data_dir, listen="127.0.0.1:0", **settings):
    from warmkiln_service.commands.serve import new_server
    from warmkiln_service.rpc.server import inference_service
    from warmkiln_service.settings import Settings

    @asynccontextmanager
    async def serving():
        chosen = Settings(data_dir=data_dir, **{"device": "cpu", "precision": "fp32"} | settings)
        server = new_server(chosen)
        address = server.listen(listen)
        async with inference_service(server, chosen):
            yield address

    return in_background(serving())


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return value
