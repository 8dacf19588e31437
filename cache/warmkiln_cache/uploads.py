"""A blob on its way in. It is checked in a local file before anything else can see it."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path

from warmkiln.errors import DataLossError, InvalidArgumentError
from warmkiln.transport import CHUNK_BYTES
from warmkiln_hosting.files import StagedFile

_UNCACHED_FROM_BYTES = 256 << 20


class Upload(StagedFile):
    def __init__(self, digest: str, size: int, staging: Path) -> None:
        super().__init__(staging)
        self.digest = digest
        self.size = size
        self._missing = size
        self._hash = hashlib.sha256()

    def add(self, chunks: Sequence[bytes], threads: Executor) -> list[Future[None]]:
        """Hashes and writes them side by side. Wait for both before adding more."""
        if any(len(data) > CHUNK_BYTES for data in chunks):
            raise InvalidArgumentError(f"data is over {CHUNK_BYTES} bytes: split it", field="data")
        self._missing -= sum(map(len, chunks))
        if self._missing < 0:
            raise DataLossError("the blob is longer than its declared size; nothing was stored")
        return [threads.submit(_each, work, chunks) for work in (self.write, self._hash.update)]

    def sync(self) -> None:
        super().sync()
        # New pages cost more than the network does, and would push out the plans that are in use.
        if self.size >= _UNCACHED_FROM_BYTES and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def check_whole(self) -> None:
        # A cancelled upload can look like a normal end of stream. Only size and digest tell.
        if self._missing or self._hash.hexdigest() != self.digest:
            raise DataLossError(
                "the blob does not have its declared size and digest; nothing was stored"
            )


def _each(work: Callable[[bytes], None], chunks: Sequence[bytes]) -> None:
    for data in chunks:
        work(data)
