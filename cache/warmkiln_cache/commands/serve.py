"""`warmkiln cache serve`"""

import asyncio
import os
from collections.abc import Sequence

from warmkiln.cli.arguments import Parser
from warmkiln_cache.server import standalone_cache
from warmkiln_cache.settings import CacheSettings
from warmkiln_hosting import settings
from warmkiln_hosting.allocator import keep_freed_memory
from warmkiln_hosting.logs import start_logging
from warmkiln_hosting.server import stop_signal


def serve(argv: Sequence[str]) -> None:
    parser = Parser(
        "warmkiln cache serve", "Run the cache service. Flags override WARMKILN_CACHE_* variables."
    )
    settings.add_flags(parser, CacheSettings)
    shared = settings.from_environment(settings.ServerSettings, "WARMKILN_", os.environ)
    shared.pop("metrics_listen", None)  # a replica beside it has that port
    chosen = settings.resolve(
        CacheSettings,
        shared,
        settings.from_environment(CacheSettings, "WARMKILN_CACHE_", os.environ),
        settings.from_flags(CacheSettings, parser.parse_args(argv)),
    )
    start_logging(chosen.log_level, chosen.log_format)
    keep_freed_memory()

    async def run() -> None:
        stopped = stop_signal()
        async with standalone_cache(**dict(chosen)) as address:
            print(f"warmkiln cache ready on {address}", flush=True)
            await stopped.wait()

    asyncio.run(run())
