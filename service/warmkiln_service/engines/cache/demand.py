"""Tells the cache which kinds of request come here, and asks it which come to the fleet."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeVar

from warmkiln import CacheClient
from warmkiln.errors import InvalidArgumentError, WarmkilnError
from warmkiln.manifests import Key
from warmkiln.v1.cache_pb2 import Demand
from warmkiln.v1.engine_pb2 import RequestKind
from warmkiln_cache.demand_table import (
    MAX_KIND_BYTES,
    MAX_PLANS,
    MAX_REPORTED_COUNT,
    Counts,
    DemandTable,
)
from warmkiln_hosting.background import surviving
from warmkiln_service.engines.cache.connection import CacheConnection
from warmkiln_service.engines.keys.keyed import Keyed

log = logging.getLogger(__name__)

T = TypeVar("T")


class DemandClient:
    """All of this runs on the event loop. A cache that fails or is too old counts as away."""

    def __init__(self, connection: CacheConnection, builds: bool, report_seconds: int) -> None:
        self._connection = connection
        self._builds = builds
        self._unreported = DemandTable()
        self._is_closing = asyncio.Event()
        self._reporting = asyncio.create_task(self._keep_reporting(report_seconds))

    async def close(self) -> None:
        self._is_closing.set()
        await self._reporting

    def count(self, kind: RequestKind, needed: Sequence[Keyed], missed: Sequence[Keyed]) -> None:
        wanted = _digests(() if self._builds else missed)
        if kind.ByteSize() <= MAX_KIND_BYTES:
            counts = Counts(not missed, bool(missed), bool(wanted), _digests(needed), wanted)
            self._unreported.add(kind, counts)

    async def of_the_fleet(self, wanted_only: bool = False) -> list[Demand]:
        return await self._ask(lambda cache: cache.demand(wanted_only=wanted_only))

    async def cached_keys(self, fields: Key, most: int) -> list[Key]:
        def keys(cache: CacheClient) -> list[Key]:
            return [dict(e.manifest.key.fields) for e in islice(cache.entries(fields=fields), most)]

        return await self._ask(keys)

    async def keys_of(self, digests: Sequence[bytes]) -> list[Key]:
        """Of those that are cached."""

        def keys(cache: CacheClient) -> list[Key]:
            found = (entry for each in digests for entry in cache.entries(each.hex()))
            return [dict(each.manifest.key.fields) for each in found]

        return await self._ask(keys)

    async def _ask(self, question: Callable[[CacheClient], list[T]]) -> list[T]:
        try:
            return await self._connection.aside(question)
        except WarmkilnError as error:
            log.debug("going on with no word of the fleet: %s", error)
            return []

    async def _keep_reporting(self, seconds: int) -> None:
        closing = asyncio.create_task(self._is_closing.wait())
        while True:
            is_last, _ = await asyncio.wait([closing], timeout=seconds)
            if self._unreported:
                with surviving("reporting demand"):
                    await self._report()
            if is_last:
                return

    async def _report(self) -> None:
        taken = self._unreported
        self._unreported = DemandTable()
        try:
            await self._connection.aside(lambda cache: cache.report_demand(_capped(taken)))
        except InvalidArgumentError as error:
            log.warning("the cache refused a report of demand: %s", error)
        except WarmkilnError as error:
            log.debug("demand will be reported later: %s", error)
            self._unreported = taken.then(self._unreported)


def _digests(specs: Iterable[Keyed]) -> tuple[bytes, ...]:
    return tuple(dict.fromkeys(bytes.fromhex(each.plan_digest) for each in specs))[:MAX_PLANS]


def _capped(table: DemandTable) -> list[Demand]:
    """A long outage can add up to more than one report may say."""
    for each in (demand := table.messages()):
        for name in ("hits", "misses", "unbuilt_misses"):
            setattr(each, name, min(getattr(each, name), MAX_REPORTED_COUNT))
    return demand
