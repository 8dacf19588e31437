"""CacheService's RPCs. Disk work runs in threads, off the event loop."""

import asyncio
import errno
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from typing import Any, ParamSpec, TypeVar

from warmkiln.errors import InvalidArgumentError, ResourceExhaustedError
from warmkiln.manifests import MAX_BLOBS, MAX_KEY_FIELDS, check_digest
from warmkiln.transport import CHUNK_BYTES
from warmkiln.v1 import cache_pb2 as pb
from warmkiln.v1.cache_pb2_grpc import CacheServiceServicer
from warmkiln_cache.directory import FORMAT_VERSION
from warmkiln_cache.store import Store

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
_PAGE_BYTES = 2 << 20  # with one more entry, still under a client's 4 MiB


class CacheServicer(CacheServiceServicer):
    def __init__(self, store: Store, threads: Executor) -> None:
        self._store = store
        self._threads = threads

    async def Lookup(self, request: pb.LookupRequest, context: Any) -> pb.LookupResponse:
        key, same, present = request.key.fields, request.same_fields, request.present_fields
        _check_count("same_fields", len(same), MAX_KEY_FIELDS)
        _check_count("present_fields", len(present), MAX_KEY_FIELDS)
        sealed = await self._on_disk(self._store.lookup, key)
        if sealed is not None:
            return pb.LookupResponse(manifest=sealed)
        return pb.LookupResponse(
            mismatch=await self._on_disk(self._store.mismatch, key, same, present)
        )

    async def ReadBlob(
        self, request: pb.ReadBlobRequest, context: Any
    ) -> AsyncIterator[pb.ReadBlobResponse]:
        with await self._on_disk(self._store.blobs.open, request.digest, request.offset) as file:
            while data := await self._on_disk(file.read, CHUNK_BYTES):
                yield pb.ReadBlobResponse(data=data)

    async def WriteBlob(
        self, request_iterator: AsyncIterator[pb.WriteBlobRequest], context: Any
    ) -> pb.WriteBlobResponse:
        requests = aiter(request_iterator)
        first = await anext(requests, pb.WriteBlobRequest())
        with self._store.blobs.upload(first.digest, first.size) as upload:
            await self._on_disk(upload.reserve, first.size)
            await self._on_disk(upload.add, first.data)
            async for request in requests:
                await self._on_disk(upload.add, request.data)
            await self._on_disk(upload.finish)
        return pb.WriteBlobResponse()

    async def FindMissingBlobs(
        self, request: pb.FindMissingBlobsRequest, context: Any
    ) -> pb.FindMissingBlobsResponse:
        _check_count("digests", len(request.digests), MAX_BLOBS)
        missing = (digest for digest in request.digests if self._store.blobs.size(digest) is None)
        return await self._on_disk(lambda: pb.FindMissingBlobsResponse(digests=list(missing)))

    async def Commit(self, request: pb.CommitRequest, context: Any) -> pb.CommitResponse:
        await self._on_disk(self._store.commit, request.manifest)
        return pb.CommitResponse()

    async def Invalidate(
        self, request: pb.InvalidateRequest, context: Any
    ) -> pb.InvalidateResponse:
        key, digest = request.key.fields, request.manifest_digest
        return pb.InvalidateResponse(
            removed=await self._on_disk(self._store.invalidate, key, digest)
        )

    async def ListEntries(
        self, request: pb.ListEntriesRequest, context: Any
    ) -> pb.ListEntriesResponse:
        _check_count("page_size", request.page_size, MAX_PAGE_SIZE)
        if request.page_token:
            check_digest(request.page_token, "page_token")
        return await self._on_disk(
            self._page, request.page_token, request.page_size or DEFAULT_PAGE_SIZE
        )

    async def GetStats(self, request: pb.GetStatsRequest, context: Any) -> pb.GetStatsResponse:
        sizes = await self._on_disk(lambda: list(self._store.blobs.sizes()))
        return pb.GetStatsResponse(
            format_version=FORMAT_VERSION,
            entries=await self._on_disk(len, self._store),
            blobs=len(sizes),
            blob_bytes=sum(sizes),
        )

    async def _on_disk(self, work: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return await asyncio.wrap_future(self._threads.submit(work, *arguments, **keywords))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise ResourceExhaustedError(
                "the cache's disk has no room for this; nothing was stored. Free some space there"
            ) from None

    def _page(self, after: str, page_size: int) -> pb.ListEntriesResponse:
        page, size = pb.ListEntriesResponse(), 0
        for entry in self._store.entries(after):
            if len(page.entries) == page_size or size > _PAGE_BYTES:
                page.next_page_token = page.entries[-1].key_digest
                break
            page.entries.append(entry)
            size += entry.ByteSize()
        return page


def _check_count(field: str, count: int, limit: int) -> None:
    if not 0 <= count <= limit:
        raise InvalidArgumentError(f"{field} can be 0 to {limit}, not {count}", field=field)
