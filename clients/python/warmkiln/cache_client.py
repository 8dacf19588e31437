"""The blocking client of the cache service. It checks every digest before it trusts the bytes."""

import hashlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from warmkiln import manifests
from warmkiln.client import Connection
from warmkiln.errors import DataLossError, InvalidArgumentError, typed_errors
from warmkiln.manifests import Key
from warmkiln.transport import CACHE_ADDRESS, CHUNK_BYTES
from warmkiln.v1 import cache_pb2 as pb
from warmkiln.v1.cache_pb2_grpc import CacheServiceStub

_SLOWEST_BYTES_PER_SECOND = 1 << 20


@dataclass(frozen=True)
class Hit:
    manifest: pb.Manifest
    digest: str


@dataclass(frozen=True)
class Miss:
    mismatch: tuple[str, ...]


class CacheClient(Connection):
    """A call may take `timeout` seconds, and a transfer one more for each MiB.

    With `wait_for_ready`, a call waits that long for an absent server instead of failing at once.
    """

    def __init__(
        self, address: str = CACHE_ADDRESS, *, timeout: float = 10, wait_for_ready: bool = False
    ) -> None:
        super().__init__(address)
        self._stub = CacheServiceStub(self._channel)
        self._timeout = timeout
        self._wait = wait_for_ready

    def lookup(
        self, key: Key, *, same_fields: Sequence[str] = (), present_fields: Sequence[str] = ()
    ) -> Hit | Miss:
        request = pb.LookupRequest(
            key=pb.CacheKey(fields=key), same_fields=same_fields, present_fields=present_fields
        )
        with typed_errors(self.address):
            response = self._stub.Lookup(request, self._timeout, wait_for_ready=self._wait)
        if not response.HasField("manifest"):
            return Miss(tuple(response.mismatch))
        try:
            manifest = manifests.unseal(response.manifest)
        except InvalidArgumentError as error:
            raise DataLossError(f"the cache sent a bad entry: {error}") from None
        if dict(manifest.key.fields) != dict(key):
            raise DataLossError("the cache sent the manifest of another key")
        return Hit(manifest, response.manifest.digest)

    def download(self, hit: Hit, folder: Path) -> None:
        """Write an entry's files to `folder`. A file appears only once it is checked."""
        for blob in hit.manifest.blobs:
            partial = folder / f".{uuid.uuid4().hex}"
            try:
                with partial.open("wb") as file:
                    self._read_blob(blob, file)
                partial.replace(folder / blob.name)
            finally:
                partial.unlink(missing_ok=True)

    def publish(
        self, key: Key, files: Sequence[Path], metadata: Mapping[str, str] | None = None
    ) -> Hit:
        """Store files under a key, sending only those that the cache lacks."""
        blobs = [
            pb.BlobRef(name=path.name, digest=manifests.file_digest(path), size=path.stat().st_size)
            for path in files
        ]
        manifest = pb.Manifest(
            format_version=manifests.MANIFEST_VERSION,
            key=pb.CacheKey(fields=key),
            blobs=blobs,
            metadata=metadata,
        )
        sealed = manifests.seal(manifest)
        manifests.unseal(sealed)  # refuse a bad key or name before any bytes are sent
        question = pb.FindMissingBlobsRequest(digests=[blob.digest for blob in blobs])
        with typed_errors(self.address):
            answer = self._stub.FindMissingBlobs(question, self._timeout, wait_for_ready=self._wait)
            for path, blob in zip(files, blobs, strict=True):
                if blob.digest in answer.digests:
                    self._stub.WriteBlob(_chunks(path, blob), self._transfer_timeout(blob))
            self._stub.Commit(pb.CommitRequest(manifest=sealed), self._timeout)
        return Hit(manifest, sealed.digest)

    def invalidate(self, hit: Hit) -> bool:
        """Remove an entry that turned out bad, unless it has been replaced since."""
        request = pb.InvalidateRequest(key=hit.manifest.key, manifest_digest=hit.digest)
        timeout = self._transfer_timeout(*hit.manifest.blobs)  # the server reads them again
        with typed_errors(self.address):
            return self._stub.Invalidate(request, timeout).removed

    def entries(self) -> Iterator[pb.CacheEntry]:
        request = pb.ListEntriesRequest()
        while True:
            with typed_errors(self.address):
                page = self._stub.ListEntries(request, self._timeout, wait_for_ready=self._wait)
            yield from page.entries
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def stats(self) -> pb.GetStatsResponse:
        with typed_errors(self.address):
            request = pb.GetStatsRequest()
            return self._stub.GetStats(request, self._timeout, wait_for_ready=self._wait)

    def _transfer_timeout(self, *blobs: pb.BlobRef) -> float:
        return self._timeout + sum(blob.size for blob in blobs) / _SLOWEST_BYTES_PER_SECOND

    def _read_blob(self, blob: pb.BlobRef, into: BinaryIO) -> None:
        digest, size = hashlib.sha256(), 0
        request = pb.ReadBlobRequest(digest=blob.digest)
        call = self._stub.ReadBlob(request, self._transfer_timeout(blob))
        with self._streaming(call):
            for chunk in call:
                size += len(chunk.data)
                if size > blob.size:
                    break
                digest.update(chunk.data)
                into.write(chunk.data)
        if (size, digest.hexdigest()) != (blob.size, blob.digest):
            raise DataLossError(f"{blob.name} does not have the size and digest in its manifest")


def _chunks(path: Path, blob: pb.BlobRef) -> Iterator[pb.WriteBlobRequest]:
    yield pb.WriteBlobRequest(digest=blob.digest, size=blob.size)
    with path.open("rb") as file:
        while data := file.read(CHUNK_BYTES):
            yield pb.WriteBlobRequest(data=data)
