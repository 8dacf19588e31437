"""The cache service as a replica sees it: whatever goes wrong there is a miss and a warning."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from warmkiln import CacheClient
from warmkiln.cache_client import Hit, Miss
from warmkiln.errors import DataLossError, NotFoundError, WarmkilnError
from warmkiln.manifests import Key
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.records import Engine, Plan

log = logging.getLogger(__name__)

T = TypeVar("T")
_THREADS = 8
_REST_SECONDS = 2  # after a failure, so that one request does not wait out several timeouts


class SharedCache:
    """Each method adds to `warnings` what the caller should hear."""

    def __init__(self, client: CacheClient) -> None:
        self._client = client
        # Its own, so that a cache that hangs cannot hold up requests whose engines are loaded.
        self._threads = ThreadPoolExecutor(_THREADS, "cache-client")
        self._resting_until = 0.0
        self._last_warning = ""

    def close(self) -> None:
        self._client.close()
        self._threads.shutdown(cancel_futures=True)

    async def lookup(self, key: Key, warnings: list[str]) -> Hit | Miss | None:
        """None if the cache did not answer."""
        return await self._call(
            lambda: self._client.lookup(
                key, same_fields=["component"], present_fields=["model_hash"]
            ),
            warnings,
        )

    async def download(self, hit: Hit, plan: Plan, warnings: list[str]) -> bool:
        def fetch() -> str:
            try:
                self._client.download(hit, plan.folder)
            except (DataLossError, NotFoundError) as error:
                return str(error)
            return ""

        damage = await self._call(fetch, warnings)
        if damage:
            await self.discard(hit, damage, warnings)
        return damage == ""

    async def discard(self, hit: Hit, why: str, warnings: list[str]) -> None:
        log.warning("discarding a cached plan: %s", why)
        warnings.append("a cached plan was damaged or did not load, and was discarded")
        await self._call(lambda: self._client.invalidate(hit), warnings)

    async def publish(self, need: Need, engine: Engine, warnings: list[str]) -> bool:
        """The engine's entry names the plan's blobs too: they are exactly what was checked."""
        facts = {"build_seconds": f"{engine.plan.build_seconds:.1f}"}
        checked = facts | {"relative_error": f"{engine.relative_error:.3e}"}

        def commit() -> Hit:
            self._client.publish(need.plan_key, engine.plan.files(), facts)
            return self._client.publish(need.key, engine.plan.files(), checked)

        return await self._call(commit, warnings) is not None

    async def _call(self, call: Callable[[], T], warnings: list[str]) -> T | None:
        def attempt() -> T | None:
            if time.monotonic() >= self._resting_until:
                try:
                    return call()
                except WarmkilnError as error:
                    log.warning("the cache service failed: %s", error)
                    self._last_warning = (
                        f"the cache service failed ({error.code.name}): "
                        "this replica builds for itself, and publishes when the cache is back"
                    )
                    self._resting_until = time.monotonic() + _REST_SECONDS
            warnings.append(self._last_warning)
            return None

        return await asyncio.wrap_future(self._threads.submit(attempt))
