"""Blobs on disk, named by their digest."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from warmkiln.errors import DataLossError, InvalidArgumentError, NotFoundError
from warmkiln.manifests import check_digest, file_digest
from warmkiln.transport import CHUNK_BYTES
from warmkiln_cache.files import StagedFile

MAX_BLOB_BYTES = 64 << 30


class Blobs:
    def __init__(self, folder: Path, staging: Path) -> None:
        self._folder = folder
        self._staging = staging

    def size(self, digest: str) -> int | None:
        try:
            return self._path(digest).stat().st_size
        except FileNotFoundError:
            return None

    def open(self, digest: str, offset: int) -> BinaryIO:
        try:
            file = self._path(digest).open("rb")
        except FileNotFoundError:
            raise NotFoundError(f"no blob has the digest {digest}", field="digest") from None
        size = file.seek(0, 2)
        if not 0 <= offset <= size:
            file.close()
            raise InvalidArgumentError(f"offset is {offset}: use 0 to {size}", field="offset")
        file.seek(offset)
        return file

    def upload(self, digest: str, size: int) -> "Upload":
        if not 0 <= size <= MAX_BLOB_BYTES:
            raise InvalidArgumentError(f"size is {size}: use 0 to {MAX_BLOB_BYTES}", field="size")
        return Upload(self._path(digest), size, self._staging)

    def remove_if_damaged(self, digest: str) -> None:
        """Or else the next writer would be told that the cache has this blob already."""
        path = self._path(digest)
        if path.exists() and file_digest(path) != digest:
            path.unlink(missing_ok=True)

    def sizes(self) -> Iterator[int]:
        return (path.stat().st_size for path in self._folder.glob("??/*"))

    def _path(self, digest: str) -> Path:
        check_digest(digest)
        return self._folder / digest[:2] / digest


class Upload(StagedFile):
    def __init__(self, destination: Path, size: int, staging: Path) -> None:
        super().__init__(staging)
        self._destination = destination
        self._missing = size
        self._digest = hashlib.sha256()

    def add(self, data: bytes) -> None:
        if len(data) > CHUNK_BYTES:
            raise InvalidArgumentError(f"data is over {CHUNK_BYTES} bytes: split it", field="data")
        self._missing -= len(data)
        if self._missing < 0:
            raise DataLossError("the blob is longer than its declared size; nothing was stored")
        self._digest.update(data)
        self.write(data)

    def finish(self) -> None:
        # A cancelled upload can look like a normal end of stream. Only size and digest tell.
        if self._missing or self._digest.hexdigest() != self._destination.name:
            raise DataLossError(
                "the blob does not have its declared size and digest; nothing was stored"
            )
        self.publish(self._destination)
