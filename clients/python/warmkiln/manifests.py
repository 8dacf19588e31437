"""Keys and manifests: how they are digested, and what makes one valid. Both ends check."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from warmkiln.errors import DataLossError, InvalidArgumentError, quoted
from warmkiln.v1.cache_pb2 import BlobRef, CacheKey, Manifest, SealedManifest

Key = Mapping[str, str]

MANIFEST_VERSION = 1
MAX_KEY_FIELDS = 64
MAX_VALUE_BYTES = 1024
MAX_BLOBS = 256
MAX_BLOB_BYTES = 64 << 30
MAX_MANIFEST_BYTES = 256 << 10
MAX_SIGNATURES = 8

_FIELD_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")
_DIGEST = re.compile(r"[0-9a-f]{64}")


def key_digest(key: Key) -> str:
    """Part of the stored format: compact JSON with sorted names, in ASCII."""
    canonical = json.dumps(dict(key), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_files(files: Sequence[Path]) -> list[BlobRef]:
    return [
        BlobRef(name=path.name, digest=file_digest(path), size=path.stat().st_size)
        for path in files
    ]


def new_manifest(
    key: Key, blobs: Sequence[BlobRef], metadata: Mapping[str, str] | None = None
) -> Manifest:
    return Manifest(
        format_version=MANIFEST_VERSION, key=CacheKey(fields=key), blobs=blobs, metadata=metadata
    )


def number_in(manifest: Manifest, name: str) -> float:
    """A figure from the metadata. It is only ever shown, so another writer's odd one is NaN."""
    try:
        return float(manifest.metadata.get(name, "nan"))
    except ValueError:
        return math.nan


def nearest_mismatch(key: Key, others: Iterable[Key]) -> list[str]:
    """The fields in which the closest of `others` differs. The first wins a tie."""
    differences = (
        sorted(name for name in {*key, *other} if key.get(name) != other.get(name))
        for other in others
    )
    return min(filter(None, differences), key=len, default=[])


def check_key(key: Key) -> None:
    if not 1 <= len(key) <= MAX_KEY_FIELDS:
        raise InvalidArgumentError(
            f"key has {len(key)} fields: give it 1 to {MAX_KEY_FIELDS}", field="key"
        )
    for name, value in key.items():
        if not _FIELD_NAME.fullmatch(name):
            raise InvalidArgumentError(
                f"key field {quoted(name)} must match {_FIELD_NAME.pattern}", field="key"
            )
        if len(value.encode()) > MAX_VALUE_BYTES:
            raise InvalidArgumentError(
                f"key field {name} is over {MAX_VALUE_BYTES} bytes: use a digest of it", field="key"
            )


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def check_digest(digest: str, field: str = "digest") -> None:
    if not is_digest(digest):
        raise InvalidArgumentError(
            f"{field} {quoted(digest)} must be a SHA-256 in 64 lower-case hex digits", field=field
        )


def seal(manifest: Manifest) -> SealedManifest:
    encoded = manifest.SerializeToString(deterministic=True)
    return SealedManifest(manifest=encoded, digest=hashlib.sha256(encoded).hexdigest())


def unseal(sealed: SealedManifest) -> Manifest:
    def invalid(problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"manifest {problem}", field="manifest")

    if len(sealed.manifest) > MAX_MANIFEST_BYTES:
        raise invalid(f"is over {MAX_MANIFEST_BYTES} bytes: move its data to a blob")
    if len(sealed.signatures) > MAX_SIGNATURES or any(
        (len(each.public_key), len(each.signature)) != (32, 64) for each in sealed.signatures
    ):
        raise invalid(f"can have up to {MAX_SIGNATURES} Ed25519 signatures, with their keys")
    if hashlib.sha256(sealed.manifest).hexdigest() != sealed.digest:
        raise DataLossError("the manifest does not have the digest that it declares")
    try:
        manifest = Manifest.FromString(sealed.manifest)
    except DecodeError:
        raise invalid("must be an encoded warmkiln.v1.Manifest") from None
    if manifest.format_version != MANIFEST_VERSION:
        raise invalid(f"has format_version {manifest.format_version}: use {MANIFEST_VERSION}")
    check_key(manifest.key.fields)
    if not len({blob.name for blob in manifest.blobs}) == len(manifest.blobs) <= MAX_BLOBS:
        raise invalid(f"can have up to {MAX_BLOBS} blobs, each with a name of its own")
    for blob in manifest.blobs:
        if not _FILE_NAME.fullmatch(blob.name):
            raise invalid(f"blob name {quoted(blob.name)} must match {_FILE_NAME.pattern}")
        check_digest(blob.digest)
        if not 0 <= blob.size <= MAX_BLOB_BYTES:
            raise invalid(f"blob {blob.name} has the size {blob.size}: use 0 to {MAX_BLOB_BYTES}")
    return manifest
