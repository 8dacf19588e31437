"""The blocking client of the cache service. It checks every digest before it trusts the bytes."""

import hashlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self

import grpc
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from warmkiln import manifests, signatures
from warmkiln.client import Connection
from warmkiln.context import onward_headers, token_headers
from warmkiln.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    MissingBlobsError,
    UnavailableError,
    UntrustedEntryError,
    WarmkilnError,
    typed_errors,
)
from warmkiln.manifests import Key
from warmkiln.transport import CACHE_ADDRESS, CHUNK_BYTES, Tls
from warmkiln.v1 import cache_pb2 as pb
from warmkiln.v1.cache_pb2_grpc import CacheServiceStub

_SLOWEST_BYTES_PER_SECOND = 1 << 20
_COMMIT_ATTEMPTS = 3
_PAGE_SIZE = 1000


@dataclass(frozen=True)
class Hit:
    manifest: pb.Manifest
    digest: str
    sealed: pb.SealedManifest = field(default_factory=pb.SealedManifest, compare=False, repr=False)


@dataclass(frozen=True)
class Miss:
    mismatch: tuple[str, ...]
    build: pb.Build | None = None  # one that is under way, or that failed not long ago


class BuildEvents:
    """An AcquireBuild stream. Any thread may close it."""

    def __init__(self, call: Any, address: str) -> None:
        self._call = call
        self._address = address

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.AcquireBuildResponse:
        with typed_errors(self._address):
            event: pb.AcquireBuildResponse = next(self._call)
        return event

    def close(self) -> None:
        self._call.cancel()


class CacheClient(Connection):
    """A call may take `timeout` seconds, and a transfer one more for each MiB.

    With `wait_for_ready`, a call waits that long for an absent server instead of failing at once.
    What it publishes is signed with each of `signing_keys`. Given `trusted_keys`, a lookup raises
    UntrustedEntryError for an entry that none of them has signed.
    """

    def __init__(
        self,
        address: str = CACHE_ADDRESS,
        *,
        timeout: float = 10,
        wait_for_ready: bool = False,
        token: str | None = None,
        tls: Tls | None = None,
        signing_keys: Sequence[Ed25519PrivateKey] = (),
        trusted_keys: Sequence[Ed25519PublicKey] = (),
    ) -> None:
        self._token = token_headers(token)
        super().__init__(address, tls)
        self.timeout = timeout
        self._stub = CacheServiceStub(self._channel)
        self._wait_for_ready = wait_for_ready
        self._signing_keys = signing_keys
        self._trusted_keys = trusted_keys

    def lookup(
        self,
        key: Key,
        *,
        same_fields: Sequence[str] = (),
        present_fields: Sequence[str] = (),
        peek: bool = False,
        follow_up: bool = False,
        build_key_digest: str = "",
    ) -> Hit | Miss:
        request = pb.LookupRequest(
            key=pb.CacheKey(fields=key),
            same_fields=same_fields,
            present_fields=present_fields,
            peek=peek,
            follow_up=follow_up,
            build_key_digest=build_key_digest,
        )
        response: pb.LookupResponse = self._call(self._stub.Lookup, request)
        if not response.HasField("manifest"):
            build = response.build if response.HasField("build") else None
            return Miss(tuple(response.mismatch), build)
        sealed = response.manifest
        try:
            manifest = manifests.unseal(sealed)
        except (InvalidArgumentError, DataLossError) as error:
            raise UntrustedEntryError(f"the cache sent a bad entry: {error}") from None
        if dict(manifest.key.fields) != dict(key):
            raise UntrustedEntryError("the cache sent the manifest of another key")
        if self._trusted_keys:
            signatures.check_signed(sealed, self._trusted_keys)
        return Hit(manifest, sealed.digest, sealed)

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
        self,
        key: Key,
        files: Sequence[Path],
        metadata: Mapping[str, str] | None = None,
        *,
        lease: pb.Lease | None = None,
    ) -> Hit:
        """Store files under a key, sending only those that the cache lacks."""
        hit = self.seal(manifests.new_manifest(key, manifests.describe_files(files), metadata))
        self.store(hit, files, lease=lease)
        return hit

    def seal(self, manifest: pb.Manifest) -> Hit:
        """Check and sign a manifest, ready for `store`."""
        sealed = signatures.signed(manifests.seal(manifest), self._signing_keys)
        return Hit(manifests.unseal(sealed), sealed.digest, sealed)

    def store(self, hit: Hit, files: Sequence[Path], *, lease: pb.Lease | None = None) -> None:
        """Publish a sealed entry as it is, with its signatures. It may be from another cache."""
        paths = {path.name: path for path in files}
        blobs = {blob.digest: blob for blob in hit.manifest.blobs}
        total = hit.sealed.ByteSize() + sum(blob.size for blob in blobs.values())
        question = pb.FindMissingBlobsRequest(digests=list(blobs), total_bytes=total)
        # Making room for one blob can evict another that was there when we asked.
        for attempts_left in reversed(range(_COMMIT_ATTEMPTS)):
            missing = self._call(self._stub.FindMissingBlobs, question).digests
            for blob in (blob for blob in blobs.values() if blob.digest in missing):
                self._call(self._stub.WriteBlob, _chunks(paths[blob.name], blob), blob.size)
            try:
                self._call(self._stub.Commit, pb.CommitRequest(manifest=hit.sealed, lease=lease))
                return
            except MissingBlobsError:
                if not attempts_left:
                    raise

    def sign(self, hit: Hit) -> None:
        """Add this client's signatures to a stored entry, unless it has been replaced since."""
        sealed = signatures.signed(hit.sealed, self._signing_keys)
        del sealed.signatures[: -manifests.MAX_SIGNATURES]  # the oldest
        self._call(self._stub.Commit, pb.CommitRequest(manifest=sealed, expected_digest=hit.digest))

    def invalidate(self, hit: Hit, *, only_if_damaged: bool = False) -> bool:
        """Remove an entry that turned out bad, unless it has been replaced since."""
        request = pb.InvalidateRequest(
            key=hit.manifest.key, manifest_digest=hit.digest, only_if_damaged=only_if_damaged
        )
        size = sum(blob.size for blob in hit.manifest.blobs)  # the server reads them again
        return bool(self._call(self._stub.Invalidate, request, size).removed)

    def acquire_build(
        self,
        key: Key,
        holder: str,
        *,
        lease_seconds: int = 0,
        unwanted_digest: str = "",
        purpose: str = "",
        watch_only: bool = False,
    ) -> BuildEvents:
        """The stream has no deadline: it lasts as long as another's build does."""
        request = pb.AcquireBuildRequest(
            key=pb.CacheKey(fields=key),
            holder=holder,
            lease_seconds=lease_seconds,
            unwanted_digest=unwanted_digest,
            purpose=purpose,
            watch_only=watch_only,
        )
        return BuildEvents(self._stub.AcquireBuild(request, **self._options), self.address)

    def renew_build(self, lease: pb.Lease) -> None:
        self._call(self._stub.RenewBuild, pb.RenewBuildRequest(lease=lease))

    def release_build(
        self,
        lease: pb.Lease,
        failure: str = "",
        *,
        retry_seconds: int = 0,
        only_for_purpose: bool = False,
    ) -> None:
        request = pb.ReleaseBuildRequest(
            lease=lease,
            failure=failure,
            retry_seconds=retry_seconds,
            only_for_purpose=only_for_purpose,
        )
        self._call(self._stub.ReleaseBuild, request)

    def entries(
        self, prefix: str = "", *, pinned_only: bool = False, fields: Key | None = None
    ) -> Iterator[pb.CacheEntry]:
        """As the cache lists them: unlike `lookup`, this checks no signature."""
        request = pb.ListEntriesRequest(
            page_size=_PAGE_SIZE, key_digest_prefix=prefix, pinned_only=pinned_only, fields=fields
        )
        while True:
            page = self._call(self._stub.ListEntries, request)
            for entry in page.entries:  # a cache of an earlier release does not filter
                if request.fields.items() <= entry.manifest.key.fields.items():
                    yield entry
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def pin(self, key_digest: str, pinned: bool = True) -> None:
        self._call(self._stub.Pin, pb.PinRequest(key_digest=key_digest, pinned=pinned))

    def remove(self, key_digest: str) -> pb.RemoveResponse:
        request = pb.RemoveRequest(key_digest=key_digest)
        response: pb.RemoveResponse = self._call(self._stub.Remove, request)
        return response

    def verify(self, *, dry_run: bool = False) -> Iterator[pb.VerifyResponse]:
        call = self._stub.Verify(pb.VerifyRequest(dry_run=dry_run), **self._options)
        with self._streaming(call):
            yield from call

    def stats(self) -> pb.GetStatsResponse:
        response: pb.GetStatsResponse = self._call(self._stub.GetStats, pb.GetStatsRequest())
        return response

    def report_demand(self, demand: Sequence[pb.Demand]) -> None:
        self._call(self._stub.ReportDemand, pb.ReportDemandRequest(demand=demand))

    def demand(self, *, wanted_only: bool = False) -> list[pb.Demand]:
        """How often the fleet gets each kind of request, the most frequent first."""
        request = pb.GetDemandRequest(wanted_only=wanted_only)
        try:
            return list(self._call(self._stub.GetDemand, request).demand)
        except WarmkilnError as error:
            if error.code is not grpc.StatusCode.UNIMPLEMENTED:
                raise
            raise FailedPreconditionError(
                f"the cache at {self.address} counts no demand: upgrade it"
            ) from None

    @property
    def _options(self) -> dict[str, Any]:
        return {"metadata": self._token + onward_headers(), "wait_for_ready": self._wait_for_ready}

    def _call(self, method: Any, request: object, bytes_moved: int = 0) -> Any:
        with typed_errors(self.address):
            return method(request, self._deadline(bytes_moved), **self._options)

    def _deadline(self, bytes_moved: int) -> float:
        return self.timeout + bytes_moved / _SLOWEST_BYTES_PER_SECOND

    def _read_blob(self, blob: pb.BlobRef, into: BinaryIO) -> None:
        digest = hashlib.sha256()
        size = 0
        while True:
            request = pb.ReadBlobRequest(digest=blob.digest, offset=size)
            call = self._stub.ReadBlob(request, self._deadline(blob.size - size), **self._options)
            try:
                with self._streaming(call):
                    for chunk in call:
                        data = chunk.data
                        size += len(data)
                        if size > blob.size:
                            break
                        digest.update(data)
                        into.write(data)
                break
            except UnavailableError:
                if size == request.offset:  # go on from the offset for as long as that helps
                    raise
        if (size, digest.hexdigest()) != (blob.size, blob.digest):
            raise DataLossError(f"{blob.name} does not have the size and digest in its manifest")


def _chunks(path: Path, blob: pb.BlobRef) -> Iterator[pb.WriteBlobRequest]:
    yield pb.WriteBlobRequest(digest=blob.digest, size=blob.size)
    with path.open("rb") as file:
        while data := file.read(CHUNK_BYTES):
            yield pb.WriteBlobRequest(data=data)
