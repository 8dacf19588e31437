"""A cache's operations on entries and blobs. They block, and any thread may call them."""

import errno
import hashlib
import io
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from warmkiln import manifests
from warmkiln.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    MissingBlobsError,
    NotFoundError,
    ResourceExhaustedError,
)
from warmkiln.transport import CHUNK_BYTES
from warmkiln.v1 import cache_pb2 as pb
from warmkiln_cache.capacity import Capacity
from warmkiln_cache.demand import FleetDemand
from warmkiln_cache.eviction import Arrival, CacheLimits
from warmkiln_cache.index_snapshot import IndexSnapshot
from warmkiln_cache.index_sync import Found, IndexSync, decode
from warmkiln_cache.leases import Leases
from warmkiln_cache.storage import (
    BLOBS,
    LEASES,
    MANIFESTS,
    PINS,
    Info,
    ObjectReader,
    Storage,
    place,
)
from warmkiln_cache.storage.disk import Disk
from warmkiln_cache.uploads import Upload
from warmkiln_cache.usage import Counters, Recency

log = logging.getLogger(__name__)


class Store:
    """Open one only while holding the folder's lock. Its arguments have been checked for form."""

    def __init__(
        self,
        folder: Path,
        limits: CacheLimits,
        bucket: Storage | None,
        on_change: Callable[[str | None], None],
    ) -> None:
        self._staging = folder / "staging"
        if self._staging.exists():
            shutil.rmtree(self._staging)  # writes that a killed owner left unfinished
        self._staging.mkdir()
        self.storage = bucket or Disk(folder, self._staging)
        self._snapshot = IndexSnapshot(folder / "index")
        self.index_sync = IndexSync(self.storage, self._snapshot, on_change)
        self.index = self.index_sync.index
        if bucket is None:  # whoever wrote them lost the connection, and will write them again
            self.index.unnamed = dict.fromkeys(self.index.unnamed, 0)
        self.leases = Leases(self.storage)
        self.demand = FleetDemand(self.storage, self.index.entries)
        self.counters = Counters(self._snapshot.counters())
        self.recency = Recency(self.storage, self.index, self._snapshot)
        self.capacity = Capacity(self.index_sync, limits, self.recency, self.counters)
        self._saved_usage = self.counters.encoded(), self.recency.latest
        self._on_change = on_change

    def save_usage(self) -> None:
        counts = self.counters.encoded()
        latest = self.recency.latest
        if (counts, latest) != self._saved_usage:
            self._snapshot.keep_usage(self.recency.all(), counts)
            self._saved_usage = counts, latest

    def close(self) -> None:
        self.save_usage()
        self._snapshot.close()

    def find(self, name: str) -> Found | None:
        """The entry as the storage has it, whether or not its blobs are there."""
        record = self.storage.read(place(MANIFESTS, name))
        return decode(name, record.data) if record else None

    def absent_blobs(self, manifest: pb.Manifest) -> list[str]:
        return [blob.name for blob in manifest.blobs if self.blob_size(blob.digest) != blob.size]

    def lookup(self, request: pb.LookupRequest) -> pb.LookupResponse:
        key = dict(request.key.fields)
        name = manifests.key_digest(key)
        record = self.storage.read(place(MANIFESTS, name))
        found = decode(name, record.data) if record else None
        if found and not self.absent_blobs(found.manifest):
            if not request.peek:
                self.recency.touch(name)
                self.counters.hit(found.manifest)
            return pb.LookupResponse(manifest=found.sealed)
        if record and not request.peek:
            log.warning("the entry %s is damaged, and counts as a miss", name)
            self.remove_if_broken(name)
        build = self.leases.build(request.build_key_digest or name, name)
        mismatch = self.index.keys.mismatch(key, request.same_fields, request.present_fields)
        if not request.peek and not request.follow_up:
            reason = _reason(record is not None, build, mismatch)
            self.counters.miss(reason, mismatch if reason == "differs" else ())
        return pb.LookupResponse(mismatch=mismatch, build=build)

    def blob_size(self, digest: str) -> int | None:
        info = self.storage.info(place(BLOBS, digest))
        return info.size if info else None

    def open_blob(self, digest: str, offset: int) -> ObjectReader:
        """Call it inside `index.reading`, which keeps the blob."""
        try:
            if (size := self.blob_size(digest)) is None:
                raise FileNotFoundError
            if not 0 <= offset <= size:
                raise InvalidArgumentError(f"offset is {offset}: use 0 to {size}", field="offset")
            return (
                self.storage.open(place(BLOBS, digest), offset) if offset < size else io.BytesIO()
            )
        except FileNotFoundError:
            raise NotFoundError(f"no blob has the digest {digest}", field="digest") from None

    @contextmanager
    def upload(self, digest: str, size: int) -> Iterator[Upload]:
        with self.capacity.admitting(digest, size), Upload(digest, size, self._staging) as upload:
            yield upload

    def finish(self, upload: Upload) -> None:
        upload.check_whole()
        path = place(BLOBS, upload.digest)
        self.storage.adopt(path, upload)  # this can take minutes, so not in a turn
        with self.index_sync.changing():
            self.index_sync.announce(path)
            try:
                self.capacity.evict(self.capacity.victims_for(Arrival(blobs=[upload.digest])))
            except ResourceExhaustedError:
                if upload.digest in self.index.unnamed:
                    self.index_sync.delete(path)
                raise
        self.counters.add(bytes_written=upload.size)

    def commit(self, request: pb.CommitRequest) -> None:
        manifest = manifests.unseal(request.manifest)
        request.manifest.DiscardUnknownFields()  # they are outside the digest and the size limit
        name = manifests.key_digest(manifest.key.fields)
        data = request.manifest.SerializeToString()
        fence = self.leases.renewed(request.lease) if request.HasField("lease") else nullcontext()
        self.remove_damaged_blobs(manifest, only_if_odd_size=True)
        with self.index_sync.changing(), fence:
            if request.expected_digest and request.expected_digest != self._digest_under(name):
                raise AbortedError("the entry has been replaced or removed: look it up again")
            if absent := self.absent_blobs(manifest):
                raise MissingBlobsError(
                    f"these blobs are not stored with the size given: {', '.join(absent)}. "
                    "Write them, then commit again"
                )
            blobs = {blob.digest for blob in manifest.blobs}
            for digest in blobs - self.index.blob_sizes.keys():  # left by a killed server
                self.index_sync.announce(place(BLOBS, digest))
            old = self.index.entries.get(name)
            added = len(data) - (old.info.size if old else 0)
            victims = self.capacity.victims_for(Arrival(name, blobs, added, 0 if old else 1))
            self.index_sync.write(place(MANIFESTS, name), data)
            if not request.expected_digest:  # signing an entry again is no use of it
                self.recency.touch(name)
            self.capacity.evict(victims)

    def invalidate(self, request: pb.InvalidateRequest) -> bool:
        name = manifests.key_digest(request.key.fields)
        found = self.find(name)
        if found is None or found.sealed.digest != request.manifest_digest:
            return False
        self.remove_damaged_blobs(found.manifest)
        if request.only_if_damaged:
            return self.remove_if_broken(name)
        with self.index_sync.changing():
            if removed := self._digest_under(name) == request.manifest_digest:
                self._remove(name)
        return removed

    def pin(self, name: str, pinned: bool) -> None:
        """A pin outlives a damaged entry, so the one that replaces it is pinned too."""
        with self.index_sync.changing():
            if name not in self.index.entries and (pinned or name not in self.index.pins):
                raise NotFoundError(f"no entry has the key {name}: list them", field="key_digest")
            if pinned:
                self.index_sync.write(place(PINS, name), b"")
            else:
                self.index_sync.delete(place(PINS, name))

    def remove(self, name: str) -> pb.RemoveResponse:
        with self.index_sync.changing():
            if removed := name in self.index.entries:
                if name in self.index.pins:
                    raise FailedPreconditionError(
                        f"the entry {name[:12]} is pinned: unpin it first"
                    )
                self._remove(name)
        return pb.RemoveResponse(removed=removed, forgot_failure=self.leases.forget_failure(name))

    def acquire_build(self, request: pb.AcquireBuildRequest) -> pb.AcquireBuildResponse:
        name = manifests.key_digest(request.key.fields)

        def published() -> str:
            found = self.find(name)
            return found.sealed.digest if found and not self.absent_blobs(found.manifest) else ""

        return self.leases.acquire(name, request, published)

    def release_build(self, request: pb.ReleaseBuildRequest) -> None:
        if self.leases.release(request):
            self._on_change(request.lease.key_digest)
            if self.storage.shared:
                with self.index_sync.changing():
                    self.index_sync.announce(place(LEASES, request.lease.key_digest))

    def remove_if_broken(self, name: str) -> bool:
        """Remove an entry whose manifest is damaged, or which lacks a blob."""
        if found := self.find(name):
            self.remove_damaged_blobs(found.manifest, only_if_odd_size=True)
        with self.index_sync.changing():
            found = self.find(name)
            if broken := found is None or bool(self.absent_blobs(found.manifest)):
                self._remove(name)
        return broken

    def remove_damaged_blobs(self, manifest: pb.Manifest, only_if_odd_size: bool = False) -> None:
        """Or else the next writer would be told that the cache has them already."""
        for blob in manifest.blobs:
            info = self.storage.info(place(BLOBS, blob.digest))
            suspect = info and not (only_if_odd_size and info.size == blob.size)
            if info and suspect and self.is_damaged(blob.digest):
                self.remove_blob(blob.digest, info)

    def is_damaged(self, digest: str) -> bool:
        found = hashlib.sha256()
        try:
            with self.index.reading(digest), closing(self.open_blob(digest, 0)) as blob:
                while data := blob.read(CHUNK_BYTES):
                    found.update(data)
        except NotFoundError:
            return False
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return True  # a bad sector
        return found.hexdigest() != digest

    def remove_blob(self, digest: str, seen: Info) -> None:
        """Unless it has been written again since it was seen."""
        with self.index_sync.changing():
            current = self.storage.info(place(BLOBS, digest))
            if current and current.version == seen.version:
                log.warning("removing the damaged blob %s", digest)
                self.index_sync.delete(place(BLOBS, digest))

    def _digest_under(self, name: str) -> str:
        found = self.find(name)
        return found.sealed.digest if found else ""

    def _remove(self, name: str) -> None:
        self.index_sync.delete(place(MANIFESTS, name))
        self.capacity.collect()


def _reason(damaged: bool, build: pb.Build | None, mismatch: list[str]) -> str:
    if damaged:
        return "damaged"
    if build:
        return "failed" if build.failure else "building"
    return "differs" if mismatch else "absent"
