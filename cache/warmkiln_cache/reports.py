"""What operators ask of a store: listings, figures, and a check of everything in it."""

import heapq
import time
from collections.abc import Iterator
from itertools import islice

from warmkiln.v1 import cache_pb2 as pb
from warmkiln_cache.index_sync import decode
from warmkiln_cache.storage import BLOBS, FORMAT_VERSION, MANIFESTS, place
from warmkiln_cache.store import Store

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
_PAGE_BYTES = 2 << 20  # with one more entry, still under a client's 4 MiB
_PAGE_SECONDS = 1  # a bucket is slow to give a thousand manifests
_MAX_BUILDS = 200
_PROGRESS_SECONDS = 1


def list_entries(store: Store, request: pb.ListEntriesRequest) -> pb.ListEntriesResponse:
    store.index_sync.catch_up()
    index = store.index
    page_size = request.page_size or DEFAULT_PAGE_SIZE
    after = request.page_token
    prefix = request.key_digest_prefix
    names = list(index.pins if request.pinned_only else index.entries)
    if request.fields:
        numbers = index.keys.having(request.fields)
        entries = index.entries
        names = [n for n in names if (held := entries.get(n)) and held.key_number in numbers]
    wanted = (name for name in names if name > after and name.startswith(prefix))
    page = pb.ListEntriesResponse()
    size = 0
    deadline = time.monotonic() + _PAGE_SECONDS
    for count, name in enumerate(heapq.nsmallest(page_size + 1, wanted)):
        if count and (count == page_size or size > _PAGE_BYTES or time.monotonic() > deadline):
            page.next_page_token = after
            break
        after = name
        if (entry := index.entries.get(name)) and (found := store.find(name)):
            size += page.entries.add(
                key_digest=name,
                manifest=found.manifest,
                committed_unix_seconds=entry.info.modified,
                used_unix_seconds=entry.used,
                pinned=name in index.pins,
                signers=[each.public_key for each in found.sealed.signatures],
            ).ByteSize()
    return page


def stats(store: Store) -> pb.GetStatsResponse:
    store.index_sync.catch_up()
    return stats_as_known(store)


def stats_as_known(store: Store) -> pb.GetStatsResponse:
    """Without asking a bucket what other servers have done, so it works while that is away."""
    index = store.index
    figures = pb.GetStatsResponse(
        format_version=FORMAT_VERSION,
        entries=len(index.entries),
        blobs=len(index.blob_sizes),
        blob_bytes=index.blob_bytes,
        stored_bytes=index.size,
        max_bytes=store.capacity.limits.max_size,
        max_entries=store.capacity.limits.max_entries,
        pinned_entries=len(index.pinned()),
        builds=islice(store.leases.builds(), _MAX_BUILDS),
    )
    figures.MergeFromString(store.counters.encoded())
    return figures


def verify(store: Store, dry_run: bool) -> Iterator[pb.VerifyResponse]:
    store.index_sync.catch_up(reload=True)
    folders = (BLOBS, MANIFESTS)  # blobs first, so that the entries of damaged ones go too
    objects = [(folder, *each) for folder in folders for each in store.storage.listing(folder)]
    damaged_blobs = set[str]()
    reported = time.monotonic()
    for checked, (folder, digest, info) in enumerate(objects, 1):
        problem = ""
        if folder == BLOBS and store.is_damaged(digest):
            problem = "its bytes do not have its digest"
            damaged_blobs.add(digest)
            if not dry_run:
                store.remove_blob(digest, info)
        elif folder == MANIFESTS:
            problem = _entry_problem(store, digest, damaged_blobs)
            if problem and not dry_run:
                store.remove_if_broken(digest)
        if problem or time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            path = place(folder, digest) if problem else ""
            yield pb.VerifyResponse(
                checked=checked, total=len(objects), damaged=path, problem=problem
            )
    yield pb.VerifyResponse(checked=len(objects), total=len(objects))


def _entry_problem(store: Store, name: str, damaged_blobs: set[str]) -> str:
    if (record := store.storage.read(place(MANIFESTS, name))) is None:
        return ""  # evicted since the listing
    if (found := decode(name, record.data)) is None:
        return "it is not a valid manifest for its key"
    bad = {blob.name for blob in found.manifest.blobs if blob.digest in damaged_blobs}
    bad.update(store.absent_blobs(found.manifest))
    return f"it names blobs that are missing or damaged: {', '.join(sorted(bad))}" if bad else ""
