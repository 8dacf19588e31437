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
from warmkiln_cache.server import CACHE_FOLDER, COPY_FOLDER, embedded_cache
from warmkiln_cache.settings import ConnectionSettings
from warmkiln_hosting import settings
from warmkiln_hosting.files import FORMAT_FILE

_TIMEOUT_SECONDS = 60
# The owner's are unknown, and nothing may be evicted.
_NO_LIMITS = CacheLimits(sys.maxsize, sys.maxsize)
_KEYS = ("signing_key", "trusted_keys")


def parser_for(command: str, description: str, *, with_keys: bool = False) -> Parser:
    parser = Parser(f"warmkiln {command}", description)
    parser.add_address("cache", "the cache service", CACHE_ADDRESS)
    parser.add_argument(
        "--data-dir", metavar="DIR", help="instead: the cache in this directory, running or not"
    )
    parser.add_argument(
        "--local-copy",
        action="store_true",
        help="with --data-dir: a replica's copy of plans (default: if no cache is there)",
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
def connect(given: argparse.Namespace, only_the_fleets: str = "") -> Iterator[CacheClient]:
    """`only_the_fleets` says why the command makes no sense on a replica's local copy."""
    chosen = connection_settings(given)
    local = given.data_dir is not None
    if given.local_copy and not local:
        raise InvalidArgumentError("--local-copy needs the replica's --data-dir")
    with ExitStack() as stack:
        address = given.cache
        if local:
            folder = _folder_in(Path(given.data_dir).expanduser().absolute(), given.local_copy)
            if only_the_fleets and folder.name == COPY_FOLDER:
                raise InvalidArgumentError(
                    f"{folder} is a replica's copy of plans, and {only_the_fleets}: "
                    "run this with --cache HOST:PORT in place of --data-dir"
                )
            address = stack.enter_context(_opened(folder))
        yield stack.enter_context(chosen.connect(address, _TIMEOUT_SECONDS, local=local))


def _folder_in(data_dir: Path, only_the_copy: bool) -> Path:
    names = [COPY_FOLDER] if only_the_copy else [CACHE_FOLDER, COPY_FOLDER]
    for name in names:
        if (data_dir / name / FORMAT_FILE).exists():
            return data_dir / name
    files = " or ".join(f"{name}/{FORMAT_FILE}" for name in names)
    raise InvalidArgumentError(
        f"--data-dir: {data_dir} has no {files}: give the server's own, or use --cache HOST:PORT"
    )


@contextmanager
def _opened(folder: Path) -> Iterator[str]:
    loop = asyncio.new_event_loop()
    stack = AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        opening = stack.enter_async_context(embedded_cache(folder.parent, _NO_LIMITS, folder.name))
        yield asyncio.run_coroutine_threadsafe(opening, loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
