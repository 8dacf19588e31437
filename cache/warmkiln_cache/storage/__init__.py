"""Where a cache's objects live: a folder or a bucket, with the same layout in both."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from warmkiln.manifests import is_digest
from warmkiln_hosting.files import StagedFile

FORMAT_NAME = "warmkiln-cache"
FORMAT_VERSION = 1
BLOBS, MANIFESTS, PINS, LEASES, USES = "blobs", "manifests", "pins", "leases", "uses"
DEMAND = "demand"
MAX_RECORD_BYTES = 1 << 20  # a longer one is damaged, and is cut short when it is read


def place(folder: str, digest: str) -> str:
    return f"{folder}/{digest[:2]}/{digest}"


def parse_place(path: str) -> tuple[str, str] | None:
    """The folder and the digest, or None for a path that `place` does not make."""
    folder = path.partition("/")[0]
    digest = path.rpartition("/")[2]
    return (folder, digest) if is_digest(digest) and path == place(folder, digest) else None


@dataclass(frozen=True, slots=True)
class Info:
    size: int
    modified: float
    version: str  # changes when the contents do


@dataclass(frozen=True, slots=True)
class StoredObject:
    data: bytes
    info: Info


class ObjectReader(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


class Storage(Protocol):
    """Each write appears whole or not at all, and lasts once it returns."""

    shared: bool  # whether other servers may change it

    def info(self, path: str) -> Info | None: ...

    def read(self, path: str) -> StoredObject | None: ...

    def write(self, path: str, data: bytes) -> None: ...

    def swap(self, path: str, data: bytes, previous: StoredObject | None) -> StoredObject | None:
        """Write only if the object is still as it was read. None if it is not."""

    def delete(self, path: str) -> None: ...

    def listing(self, folder: str) -> Iterator[tuple[str, Info]]:
        """The digests in a folder. Files that are not named as ours are left out."""

    def open(self, path: str, offset: int) -> ObjectReader:
        """Raises FileNotFoundError."""

    def adopt(self, path: str, staged: StagedFile) -> None:
        """Store a finished upload."""
