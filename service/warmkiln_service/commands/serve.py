"""`warmkiln serve`"""

import asyncio
import logging
import os
from collections.abc import Sequence

from warmkiln.cli.arguments import Parser
from warmkiln.v1 import inference_pb2
from warmkiln_cache.hosting.allocator import ask_for_huge_pages, keep_freed_memory
from warmkiln_cache.hosting.server import Server, is_loopback, start_logging, stop_signal
from warmkiln_service.quiet import quiet_libraries
from warmkiln_service.settings import Settings, add_flags, read_settings

log = logging.getLogger(__name__)

SERVICE_NAME = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "warmkiln serve",
        "Run the inference service. Flags override WARMKILN_* variables, which override the file.",
    )
    add_flags(parser)
    settings = read_settings(parser.parse_args(argv), os.environ)
    start_logging(settings.log_level)
    quiet_libraries()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(settings.data_dir / "torch-compile"))
    ask_for_huge_pages()
    keep_freed_memory()
    asyncio.run(_serve(settings))


def new_server(settings: Settings) -> Server:
    return Server(SERVICE_NAME, [("grpc.max_receive_message_length", settings.max_request_size)])


async def _serve(settings: Settings) -> None:
    server = new_server(settings)
    address = server.listen(settings.listen)  # before the slow imports, to fail at once
    if not is_loopback(address):
        log.warning("anyone who can reach %s can use it: there is no authentication", address)

    from warmkiln_service.rpc.server import inference_service

    async with inference_service(server, settings):
        stopped = stop_signal()
        print(f"warmkiln ready on {address}", flush=True)
        await stopped.wait()
