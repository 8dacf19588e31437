"""A replica's own copy of the plans that it uses, in an embedded cache.

An entry that the fleet's cache has not yet taken is pinned, so the debt outlasts a restart.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from warmkiln import CacheClient
from warmkiln.cache_client import Hit
from warmkiln.errors import DataLossError, NotFoundError, UntrustedEntryError
from warmkiln.manifests import Key, key_digest
from warmkiln_service.engines.cache.connection import CacheConnection

log = logging.getLogger(__name__)


class LocalCopy:
    def __init__(self, connection: CacheConnection) -> None:
        self._connection = connection

    async def find(self, key: Key, *, owed_only: bool = False) -> Hit | None:
        def find(copy: CacheClient) -> Hit | None:
            if owed_only and not any(copy.entries(key_digest(key), pinned_only=True)):
                return None
            try:
                found = copy.lookup(key)
            except UntrustedEntryError as error:
                log.warning("passing over a local copy: %s", error)
                return None
            return found if isinstance(found, Hit) else None

        with self._connection.excused():
            return await self._connection.call(find)
        return None

    async def download(self, hit: Hit, folder: Path) -> bool:
        if await self.find(hit.manifest.key.fields) != hit:
            return False
        with self._connection.excused():
            try:
                await self._connection.call(lambda copy: copy.download(hit, folder))
                return True
            except (DataLossError, NotFoundError) as error:
                log.warning("discarding a local copy: %s", error)
                await self.discard(hit)
        return False

    async def keep(self, hits: Sequence[Hit], files: Sequence[Path], owed: bool) -> bool:
        def keep(copy: CacheClient) -> None:
            for hit in hits:
                copy.store(hit, files)
                copy.pin(key_digest(hit.manifest.key.fields), owed)

        with self._connection.excused():
            await self._connection.call(keep)
            return True
        return False

    async def discard(self, hit: Hit) -> None:
        with self._connection.excused():
            await self._connection.call(lambda copy: copy.invalidate(hit))

    async def owed(self) -> list[Key]:
        entries = await self._connection.call(lambda copy: list(copy.entries(pinned_only=True)))
        keys = [dict(entry.manifest.key.fields) for entry in entries]
        return sorted(keys, key=len, reverse=True)  # engines before their plans, as when built

    async def settle(self, key: Key) -> None:
        with self._connection.excused():
            await self._connection.call(lambda copy: copy.pin(key_digest(key), False))
