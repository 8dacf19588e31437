"""CacheService's RPCs: rights, the form of each request, and threads for the work that blocks."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

from warmkiln.errors import InvalidArgumentError, ResourceExhaustedError, UnavailableError
from warmkiln.manifests import (
    MAX_BLOB_BYTES,
    MAX_BLOBS,
    MAX_KEY_FIELDS,
    check_digest,
    check_key,
    is_digest,
    key_digest,
)
from warmkiln.transport import (
    CHUNK_BYTES,
    HEARTBEAT_SECONDS,
    MAX_FAILURE_CHARACTERS,
    MAX_LEASE_SECONDS,
    MAX_RETRY_SECONDS,
)
from warmkiln.v1 import cache_pb2 as pb
from warmkiln.v1.cache_pb2_grpc import CacheServiceServicer
from warmkiln_cache import reports
from warmkiln_cache.access import Access, Right
from warmkiln_cache.demand_table import check_report
from warmkiln_cache.store import Store
from warmkiln_cache.uploads import Upload
from warmkiln_cache.waiting import Waiters
from warmkiln_hosting.files import DISK_FULL

P = ParamSpec("P")
T = TypeVar("T")

MAX_TRANSFERS = 64  # each way; more wait their turn
_CHUNKS_A_TURN = 4  # fewer hand-overs between threads
_MAX_NAME_CHARACTERS = 256


class CacheServicer(CacheServiceServicer):
    def __init__(
        self, store: Store, waiters: Waiters, access: Access, readers: Executor, writers: Executor
    ) -> None:
        """Writers may wait for a turn on the storage, so they have threads of their own."""
        self._store = store
        self._waiters = waiters
        self._access = access
        self._readers = readers
        self._writers = writers
        self._downloads = asyncio.Semaphore(MAX_TRANSFERS)
        self._uploads = asyncio.Semaphore(MAX_TRANSFERS)

    async def Lookup(self, request: pb.LookupRequest, context: Any) -> pb.LookupResponse:
        self._access.require(Right.READ, context)
        check_key(request.key.fields)
        _check_count("same_fields", len(request.same_fields), MAX_KEY_FIELDS)
        _check_count("present_fields", len(request.present_fields), MAX_KEY_FIELDS)
        _check_digest_if_set("build_key_digest", request.build_key_digest)
        return await _on(self._readers, self._store.lookup, request)

    async def ReadBlob(
        self, request: pb.ReadBlobRequest, context: Any
    ) -> AsyncIterator[pb.ReadBlobResponse]:
        self._access.require(Right.READ, context, is_sensitive=True)  # it may have weights
        check_digest(request.digest)
        with self._store.index.reading(request.digest):
            async with self._downloads:
                opening = _on(self._readers, self._store.open_blob, request.digest, request.offset)
                with closing(await opening) as blob:
                    while data := await _on(self._readers, blob.read, CHUNK_BYTES):
                        self._store.counters.add(bytes_read=len(data))
                        yield pb.ReadBlobResponse(data=data)

    async def WriteBlob(
        self, request_iterator: AsyncIterator[pb.WriteBlobRequest], context: Any
    ) -> pb.WriteBlobResponse:
        self._access.require(Right.WRITE, context)
        requests = aiter(request_iterator)
        first = await anext(requests, pb.WriteBlobRequest())
        check_digest(first.digest)
        _check_count("size", first.size, MAX_BLOB_BYTES)
        async with self._uploads:
            with _room_on_disk(), self._store.upload(first.digest, first.size) as upload:
                await _on(self._readers, upload.reserve, first.size)
                await self._receive(upload, first.data, requests)
                await _on(self._writers, self._store.finish, upload)
        return pb.WriteBlobResponse()

    async def FindMissingBlobs(
        self, request: pb.FindMissingBlobsRequest, context: Any
    ) -> pb.FindMissingBlobsResponse:
        self._access.require(Right.READ, context)
        _check_count("digests", len(request.digests), MAX_BLOBS)
        for digest in request.digests:
            check_digest(digest, "digests")
        self._store.capacity.check_could_fit(request.digests, request.total_bytes)
        missing = (digest for digest in request.digests if self._store.blob_size(digest) is None)
        return await _on(self._readers, lambda: pb.FindMissingBlobsResponse(digests=list(missing)))

    async def AcquireBuild(
        self, request: pb.AcquireBuildRequest, context: Any
    ) -> AsyncIterator[pb.AcquireBuildResponse]:
        self._access.require(Right.READ if request.watch_only else Right.WRITE, context)
        check_key(request.key.fields)
        _check_count("the length of holder", len(request.holder), _MAX_NAME_CHARACTERS, 1)
        _check_count("the length of purpose", len(request.purpose), _MAX_NAME_CHARACTERS)
        _check_count("lease_seconds", request.lease_seconds, MAX_LEASE_SECONDS)
        _check_digest_if_set("unwanted_digest", request.unwanted_digest)
        with self._waiters.bell(key_digest(request.key.fields)) as bell:
            while not self._waiters.closed:
                bell.clear()
                event = await _on(self._readers, self._store.acquire_build, request)
                yield event
                if event.WhichOneof("event") not in ("waiting", "idle"):
                    return
                # The timeout is for a holder that dies, and tells the caller that we live.
                seconds = min(event.waiting.remaining_seconds or math.inf, HEARTBEAT_SECONDS - 1)
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await bell.wait()
        raise UnavailableError("the server is stopping: try again")

    async def RenewBuild(
        self, request: pb.RenewBuildRequest, context: Any
    ) -> pb.RenewBuildResponse:
        self._access.require(Right.WRITE, context)
        _check_lease(request.lease)
        await _on(self._readers, self._store.leases.renew, request.lease)
        return pb.RenewBuildResponse()

    async def ReleaseBuild(
        self, request: pb.ReleaseBuildRequest, context: Any
    ) -> pb.ReleaseBuildResponse:
        self._access.require(Right.WRITE, context)
        _check_lease(request.lease)
        _check_count("the length of failure", len(request.failure), MAX_FAILURE_CHARACTERS)
        _check_count("retry_seconds", request.retry_seconds, MAX_RETRY_SECONDS)
        await _on(self._writers, self._store.release_build, request)
        return pb.ReleaseBuildResponse()

    async def Commit(self, request: pb.CommitRequest, context: Any) -> pb.CommitResponse:
        self._access.require(Right.WRITE, context)
        if request.HasField("lease"):
            _check_lease(request.lease)
        _check_digest_if_set("expected_digest", request.expected_digest)
        await _on(self._writers, self._store.commit, request)
        return pb.CommitResponse()

    async def Invalidate(
        self, request: pb.InvalidateRequest, context: Any
    ) -> pb.InvalidateResponse:
        self._access.require(Right.READ if request.only_if_damaged else Right.WRITE, context)
        check_key(request.key.fields)
        check_digest(request.manifest_digest, "manifest_digest")
        removed = await _on(self._writers, self._store.invalidate, request)
        return pb.InvalidateResponse(removed=removed)

    async def ListEntries(
        self, request: pb.ListEntriesRequest, context: Any
    ) -> pb.ListEntriesResponse:
        self._access.require(Right.READ, context)
        _check_count("page_size", request.page_size, reports.MAX_PAGE_SIZE)
        _check_count("fields", len(request.fields), MAX_KEY_FIELDS)
        _check_digest_if_set("page_token", request.page_token)
        if not is_digest(request.key_digest_prefix.ljust(64, "0")):
            raise InvalidArgumentError(
                "key_digest_prefix must be up to 64 lower-case hex digits",
                field="key_digest_prefix",
            )
        return await _on(self._writers, reports.list_entries, self._store, request)

    async def Pin(self, request: pb.PinRequest, context: Any) -> pb.PinResponse:
        self._access.require(Right.WRITE, context)
        check_digest(request.key_digest, "key_digest")
        await _on(self._writers, self._store.pin, request.key_digest, request.pinned)
        return pb.PinResponse()

    async def Remove(self, request: pb.RemoveRequest, context: Any) -> pb.RemoveResponse:
        self._access.require(Right.WRITE, context)
        check_digest(request.key_digest, "key_digest")
        return await _on(self._writers, self._store.remove, request.key_digest)

    async def Verify(
        self, request: pb.VerifyRequest, context: Any
    ) -> AsyncIterator[pb.VerifyResponse]:
        self._access.require(Right.WRITE, context)
        events = reports.verify(self._store, request.dry_run)
        while event := await _on(self._writers, lambda: next(events, None)):
            yield event

    async def GetStats(self, request: pb.GetStatsRequest, context: Any) -> pb.GetStatsResponse:
        self._access.require(Right.READ, context)
        return await _on(self._writers, reports.stats, self._store)

    async def ReportDemand(
        self, request: pb.ReportDemandRequest, context: Any
    ) -> pb.ReportDemandResponse:
        self._access.require(Right.READ, context, is_sensitive=True)  # it can start builds
        await _on(self._writers, check_report, request.demand)
        await _on(self._writers, self._store.demand.report, request.demand)
        return pb.ReportDemandResponse()

    async def GetDemand(self, request: pb.GetDemandRequest, context: Any) -> pb.GetDemandResponse:
        self._access.require(Right.READ, context, is_sensitive=True)
        demand = self._store.demand
        listed = await _on(self._writers, demand.wanted if request.wanted_only else demand.listing)
        return pb.GetDemandResponse(demand=listed)

    async def _receive(
        self, upload: Upload, first: bytes, requests: AsyncIterator[pb.WriteBlobRequest]
    ) -> None:
        """The network, the hashing and the disk all work at once."""
        chunks = [first]
        syncing = self._readers.submit(lambda: None)
        while chunks:
            adding = [*map(asyncio.wrap_future, upload.add(chunks, self._readers))]
            try:
                chunks = await _next_chunks(requests)
            finally:
                await asyncio.gather(*adding)
            if syncing.done() and len(chunks) == _CHUNKS_A_TURN:
                syncing.result()  # the system reports a failed write to one sync only
                syncing = self._writers.submit(upload.sync)
        await asyncio.wrap_future(syncing)


async def _on(
    threads: Executor, work: Callable[P, T], *arguments: P.args, **keywords: P.kwargs
) -> T:
    with _room_on_disk():
        return await asyncio.wrap_future(threads.submit(work, *arguments, **keywords))


async def _next_chunks(requests: AsyncIterator[pb.WriteBlobRequest]) -> list[bytes]:
    chunks: list[bytes] = []
    while len(chunks) < _CHUNKS_A_TURN and (request := await anext(requests, None)):
        chunks.append(request.data)
    return chunks


@contextmanager
def _room_on_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise ResourceExhaustedError(
            "the cache's disk has no room for this; nothing was stored. "
            "Free some space there, or lower its --max-size"
        ) from None


def _check_count(what: str, count: int, most: int, least: int = 0) -> None:
    if not least <= count <= most:
        raise InvalidArgumentError(
            f"{what} can be {least} to {most}, not {count}", field=what.rpartition(" ")[2]
        )


def _check_digest_if_set(field: str, digest: str) -> None:
    if digest:
        check_digest(digest, field)


def _check_lease(lease: pb.Lease) -> None:
    check_digest(lease.key_digest, "lease.key_digest")
