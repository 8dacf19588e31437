"""`warmkiln cache`"""

import argparse
import asyncio
import os
from collections.abc import Sequence

from pydantic import Field

from warmkiln import CacheClient
from warmkiln.cli import output
from warmkiln.cli.arguments import Parser
from warmkiln.transport import CACHE_ADDRESS
from warmkiln_cache.hosting import settings
from warmkiln_cache.hosting.server import start_logging, stop_signal
from warmkiln_cache.server import standalone_cache

_OVERVIEW = """commands:
  serve  run the cache service
  list   list a running cache's entries
  stats  say how much a running cache holds"""


class CacheSettings(settings.ServerSettings, frozen=True):
    listen: settings.Address = Field(default=CACHE_ADDRESS, description="HOST:PORT to listen on")


def main(argv: Sequence[str]) -> None:
    commands = {"serve": _serve, "list": _list, "stats": _stats}
    parser = Parser("warmkiln cache", "The service that holds engines for a fleet.", _OVERVIEW)
    parser.add_argument("command", choices=commands, help=argparse.SUPPRESS)
    commands[parser.parse_args(argv[:1]).command](argv[1:])


def _serve(argv: Sequence[str]) -> None:
    parser = Parser(
        "warmkiln cache serve",
        "Run the cache service. Flags override WARMKILN_CACHE_* variables.\n"
        "Whoever can reach it can make every replica run their code: keep it on a trusted network.",
    )
    settings.add_flags(parser, CacheSettings)
    chosen = settings.resolve(
        CacheSettings,
        settings.from_environment(settings.ServerSettings, "WARMKILN_", os.environ),
        settings.from_environment(CacheSettings, "WARMKILN_CACHE_", os.environ),
        settings.from_flags(CacheSettings, parser.parse_args(argv)),
    )
    start_logging(chosen.log_level)

    async def run() -> None:
        stopped = stop_signal()
        async with standalone_cache(chosen.data_dir, chosen.listen) as address:
            print(f"warmkiln cache ready on {address}", flush=True)
            await stopped.wait()

    asyncio.run(run())


def _list(argv: Sequence[str]) -> None:
    given = _parse("list", "List a running cache's entries. --json has their whole keys.", argv)
    with CacheClient(given.cache) as cache:
        entries = list(cache.entries())
    if given.json:
        output.print_json(entries)
        return
    keys = [entry.manifest.key.fields for entry in entries]
    names = sorted({name for key in keys for name in key})
    telling = [name for name in names if len({key.get(name) for key in keys}) > 1]
    rows = (
        (
            entry.key_digest[:12],
            output.megabytes(sum(blob.size for blob in entry.manifest.blobs)),
            *(repr(key.get(name, "")[:16])[1:-1] for name in telling),
        )
        for entry, key in zip(entries, keys, strict=True)
    )
    output.print_table(("key", "size", *telling), rows)


def _stats(argv: Sequence[str]) -> None:
    given = _parse("stats", "Say how much a running cache holds.", argv)
    with CacheClient(given.cache) as cache:
        stats = cache.stats()
    if given.json:
        output.print_json(stats)
    else:
        print(f"{stats.entries} entries, {stats.blobs} blobs, {output.megabytes(stats.blob_bytes)}")


def _parse(command: str, description: str, argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(f"warmkiln cache {command}", description)
    parser.add_json()
    parser.add_address("cache", "the cache service", CACHE_ADDRESS)
    return parser.parse_args(argv)
