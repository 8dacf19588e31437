"""`warmkiln serve`"""

import asyncio
import gc
import os
import signal
from collections.abc import Callable, Sequence
from functools import partial

from warmkiln.cli.arguments import Parser
from warmkiln.transport import INFERENCE_SERVICE
from warmkiln_hosting.allocator import ask_for_huge_pages, keep_freed_memory, use_one_heap
from warmkiln_hosting.background import log_failure
from warmkiln_hosting.logs import start_logging
from warmkiln_hosting.server import Server, stop_signal
from warmkiln_hosting.telemetry import Telemetry
from warmkiln_service.config.settings import Settings, add_flags, read_settings
from warmkiln_service.rpc.server import inference_service
from warmkiln_service.rpc.wire import check_request
from warmkiln_service.system.quiet import quiet_libraries


def main(argv: Sequence[str]) -> None:
    use_one_heap()
    read = settings_reader(argv)
    settings = read()
    prepare_process(settings)
    asyncio.run(_serve(settings, read))


def settings_reader(argv: Sequence[str]) -> Callable[[], Settings]:
    parser = Parser(
        "warmkiln serve",
        "Run the inference service. Flags override WARMKILN_* variables, which override the file.",
    )
    add_flags(parser)
    return partial(read_settings, parser.parse_args(argv), dict(os.environ))


def prepare_process(settings: Settings) -> None:
    """For a process that is all one replica's, before it imports torch."""
    start_logging(settings.log_level, settings.log_format)
    quiet_libraries()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(settings.data_dir / "torch-compile"))
    ask_for_huge_pages()
    keep_freed_memory()


def new_server(settings: Settings) -> Server:
    options = [("grpc.max_receive_message_length", settings.max_request_size)]
    return Server(INFERENCE_SERVICE, options, Telemetry(settings.log_prompts), check_request)


async def _serve(settings: Settings, reread: Callable[[], Settings]) -> None:
    settings.check_exposure(settings.listen)
    server = new_server(settings)
    loop = asyncio.get_running_loop()
    told_early = asyncio.Event()
    address = server.listen(settings.listen, settings.tls())
    # Until it is ready there is nothing to drain, and a download cannot be interrupted. The
    # default action would do, but a container's first process does not get it.
    loop.add_signal_handler(signal.SIGTERM, os._exit, 128 + signal.SIGTERM)
    loop.add_signal_handler(signal.SIGHUP, told_early.set)
    # A full collection would walk all of torch's and diffusers' objects, while every call waited.
    async with inference_service(server, settings, reread, gc.freeze) as service:
        stopped = stop_signal()
        loop.add_signal_handler(signal.SIGHUP, service.reloader.start)
        if told_early.is_set():
            service.reloader.start()
        print(f"warmkiln ready on {address}", flush=True)
        await stopped.wait()
        stopped.clear()
        waits = asyncio.create_task(service.drain()), asyncio.create_task(stopped.wait())
        log_failure(waits[0], "the drain")
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for each in waits:
            each.cancel()
