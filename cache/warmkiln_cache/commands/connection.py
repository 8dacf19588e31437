"""How an operator's command reaches a cache: at an address, or through its directory."""

import argparse
import asyncio
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path

from warmkiln import CacheClient
from warmkiln.cli.arguments import Parser
from warmkiln.errors import InvalidArgumentError
from warmkiln.transport import CACHE_ADDRESS
from warmkiln_cache.eviction import CacheLimits
from warmkiln_cache.files import FORMAT_FILE
from warmkiln_cache.hosting import settings
from warmkiln_cache.server import CACHE_FOLDER, embedded_cache
from warmkiln_cache.settings import ConnectionSettings

_TIMEOUT_SECONDS = 60
# The owner's are unknown, and nothing may be evicted.
_NO_LIMITS = CacheLimits(sys.maxsize, sys.maxsize)
_KEYS = ("signing_key", "trusted_keys")


def parser_for(command: str, description: str, *, with_keys: bool = False) -> Parser:
    parser = Parser(f"warmkiln cache {command}", description)
    parser.add_address("cache", "the cache service", CACHE_ADDRESS)
    parser.add_argument(
        "--data-dir", metavar="DIR", help="instead: the cache in this directory, running or not"
    )
    settings.add_flags(parser, ConnectionSettings, leave_out=() if with_keys else _KEYS)
    return parser


def connection_settings(given: argparse.Namespace) -> ConnectionSettings:
    variables = settings.from_environment(ConnectionSettings, "WARMKILN_", os.environ)
    wanted = {name: each for name, each in variables.items() if name not in _KEYS or name in given}
    return settings.resolve(
        ConnectionSettings, wanted, settings.from_flags(ConnectionSettings, given)
    )


@contextmanager
def connect(given: argparse.Namespace) -> Iterator[CacheClient]:
    chosen, local = connection_settings(given), given.data_dir is not None
    with ExitStack() as stack:
        address = stack.enter_context(_opened(Path(given.data_dir))) if local else given.cache
        yield stack.enter_context(chosen.connect(address, _TIMEOUT_SECONDS, local=local))


@contextmanager
def _opened(data_dir: Path) -> Iterator[str]:
    data_dir = data_dir.expanduser().absolute()
    if not (data_dir / CACHE_FOLDER / FORMAT_FILE).exists():
        raise InvalidArgumentError(
            f"--data-dir: {data_dir} has no {CACHE_FOLDER}/{FORMAT_FILE}: give the server's own"
        )
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        opening = stack.enter_async_context(embedded_cache(data_dir, _NO_LIMITS))
        yield asyncio.run_coroutine_threadsafe(opening, loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
