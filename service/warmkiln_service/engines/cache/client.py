"""The cache service as a replica sees it: whatever goes wrong there is a miss and a warning."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cachetools import TTLCache

from warmkiln import CacheClient, manifests
from warmkiln.cache_client import Hit, Miss
from warmkiln.errors import (
    AbortedError,
    DataLossError,
    NotFoundError,
    UntrustedEntryError,
    WarmkilnError,
)
from warmkiln.manifests import Key
from warmkiln.v1.cache_pb2 import Lease, Manifest
from warmkiln_service.engines.cache.connection import CacheConnection, is_outage
from warmkiln_service.engines.cache.local_copy import LocalCopy
from warmkiln_service.engines.entries import Engine, Plan
from warmkiln_service.engines.keys.keyed import Keyed, plan_key_of
from warmkiln_service.engines.warnings import warn
from warmkiln_service.system.scratch import Scratch

log = logging.getLogger(__name__)

_REJECTED_ENTRIES, _REJECTED_SECONDS = 1024, 600
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 2, 300
_DISCARDED = "a cached plan was damaged or did not load, and was discarded"


class EngineCache:
    def __init__(
        self,
        connection: CacheConnection,
        copy: LocalCopy | None,
        scratch: Scratch,
        holder: str,
        writes: bool,
        check_owner: Callable[[], None],
    ) -> None:
        """`check_owner` raises UntrustedEntryError if a stranger could be answering."""
        self._check_owner = check_owner
        self._connection = connection
        self._copy = copy
        self._scratch = scratch
        self._holder = holder
        self._writes = writes
        # Or else a replica that may not remove an entry would fetch it again for each request.
        self._rejected: TTLCache[str, None] = TTLCache(_REJECTED_ENTRIES, _REJECTED_SECONDS)
        self._may_owe = writes  # an earlier run may have left some
        self._refusals = 0
        self._resting_until = 0.0

    @property
    def is_up(self) -> bool:
        return self._connection.is_up

    @property
    def takes_entries(self) -> bool:
        """Whether it is worth offering again what it has not yet taken."""
        return self._connection.is_up and time.monotonic() >= self._resting_until

    async def lookup(
        self, key: Key, *, peek: bool = False, follow_up: bool = False
    ) -> Hit | Miss | None:
        """None if the cache gave no answer that can be used, and the local copy has none."""

        def ask(cache: CacheClient) -> Hit | Miss:
            found = cache.lookup(
                key,
                same_fields=["component"],
                present_fields=["model_hash"],
                peek=peek,
                follow_up=follow_up,
                build_key_digest=manifests.key_digest(plan_key_of(key)),
            )
            if isinstance(found, Hit):
                self._check_owner()
            return found

        found = None
        with self._connection.excused():
            try:
                found = await self._connection.call(ask)
            except UntrustedEntryError as error:
                log.warning("ignoring %s: %s", manifests.key_digest(key)[:12], error)
                warn(f"{error}, so it was not used")
        if self._copy and not isinstance(found, Hit):
            # When the cache answers it has the last word, so that removing an entry there works.
            found = await self._copy.find(key, owed_only=found is not None) or found
        return None if isinstance(found, Hit) and found.digest in self._rejected else found

    async def manifests_with(self, fields: Key) -> list[Manifest]:
        """Of the entries whose keys have these. Only `lookup` checks an entry's signature."""
        with self._connection.excused():
            entries = await self._connection.call(lambda cache: list(cache.entries(fields=fields)))
            return [each.manifest for each in entries]
        return []

    async def download(self, hit: Hit, plan: Plan) -> bool:
        if self._copy and await self._copy.download(hit, plan.folder):
            return True
        with self._connection.excused():
            try:
                await self._connection.call(lambda cache: cache.download(hit, plan.folder))
            except (DataLossError, NotFoundError) as error:
                log.warning("a cached plan did not read back: %s", error)
                warn(_DISCARDED)
                await self._connection.call(
                    lambda cache: cache.invalidate(hit, only_if_damaged=True)
                )
                return False
            if self._copy:
                await self._copy.keep([hit], plan.files(), False)
            return True
        return False

    async def discard(self, hit: Hit, why: str) -> None:
        """For an entry that is whole, and does not load."""
        log.warning("discarding a cached plan: %s", why)
        warn(_DISCARDED)
        self._rejected[hit.digest] = None
        if self._copy:
            await self._copy.discard(hit)
        if self._writes:
            with self._connection.excused():
                await self._connection.call(lambda cache: cache.invalidate(hit))

    async def publish(self, spec: Keyed, made: Engine | Plan, lease: Lease | None) -> bool:
        """False if the caller has to try again later. A bare plan has not been checked."""
        if not self._writes:
            return True
        files = (made if isinstance(made, Plan) else made.plan).files()
        hits = await asyncio.to_thread(self._seal, spec, made)
        return await self._offer(hits, files, lease)

    async def publish_facts(self, key: Key, facts: Mapping[str, str], lease: Lease | None) -> None:
        if self._writes:
            hit = self._connection.client.seal(manifests.new_manifest(key, [], facts))
            await self._offer([hit], [], lease)

    async def _offer(self, hits: Sequence[Hit], files: Sequence[Path], lease: Lease | None) -> bool:
        sent = await self._send(hits, files, lease)
        if self._copy and await self._copy.keep(hits, files, not sent):
            self._may_owe |= not sent
            return True
        return sent

    async def publish_owed(self) -> None:
        """Offer the cache what the local copy holds for it."""
        if not self._copy or not self._may_owe:
            return
        self._may_owe = False
        settled = False
        try:
            results = [await self._forward(self._copy, key) for key in await self._copy.owed()]
            settled = all(results)
        finally:
            self._may_owe |= not settled

    async def _forward(self, copy: LocalCopy, key: Key) -> bool:
        async with self._scratch.temporary_folder() as folder:
            if not self._connection.is_up:
                return False
            hit = await copy.find(key)
            readable = hit and await copy.download(hit, folder)
            if hit and readable and not await self._send([hit], list(folder.iterdir()), None):
                return False
        await copy.settle(key)
        return True

    def _seal(self, spec: Keyed, made: Engine | Plan) -> list[Hit]:
        """The engine's entry names the plan's blobs too: they are exactly what was checked.

        It goes first, because the plan's entry wakes replicas that then look for both.
        """
        plan = made if isinstance(made, Plan) else made.plan
        blobs = manifests.describe_files(plan.files())
        facts = {"build_seconds": f"{plan.build_seconds:.1f}"}
        entries = [
            manifests.new_manifest(key, [each for each in blobs if each.name in names])
            for key, names in spec.shared
        ]
        if isinstance(made, Engine):
            checked = {**facts, **made.first_sizes, "relative_error": f"{made.relative_error:.3e}"}
            entries.append(manifests.new_manifest(spec.key, blobs, checked))
        entries.append(manifests.new_manifest(spec.plan_key, blobs, facts))
        return list(map(self._connection.client.seal, entries))

    async def _send(self, hits: Sequence[Hit], files: Sequence[Path], lease: Lease | None) -> bool:
        def send(cache: CacheClient) -> bool:
            for hit in hits:
                found = Miss(()) if lease else _peek(cache, hit.manifest.key.fields)
                if isinstance(found, Miss):
                    build = found.build
                    if build and not build.failure and build.holder != self._holder:
                        return False  # the key is another's until its lease ends
                    cache.store(hit, files, lease=lease)
            return True

        try:
            sent = await self._connection.call(send, insist=lease is not None)
        except AbortedError:
            log.warning("the cache refused a build, because its lease had ended")
            warn("the cache refused this replica's build, because its lease had ended")
            return False
        except WarmkilnError as error:
            self._connection.warn(error)
            if not is_outage(error):  # it is full, or we may not write: that takes an operator
                rest = _FIRST_REST_SECONDS * 2 ** min(self._refusals, 20)
                self._resting_until = time.monotonic() + min(rest, _LONGEST_REST_SECONDS)
                self._refusals += 1
            return False
        self._refusals = 0
        return sent


def _peek(cache: CacheClient, key: Key) -> Hit | Miss:
    builder = manifests.key_digest(plan_key_of(key))
    try:
        return cache.lookup(key, peek=True, build_key_digest=builder)
    except UntrustedEntryError:
        return Miss(())  # ours is to take its place
