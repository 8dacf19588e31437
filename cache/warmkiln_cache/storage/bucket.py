"""Objects in an S3 bucket, which several servers may share."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

from warmkiln.errors import FailedPreconditionError, UnavailableError
from warmkiln.transport import CHUNK_BYTES
from warmkiln_cache.storage import (
    FORMAT_NAME,
    FORMAT_VERSION,
    MAX_RECORD_BYTES,
    Info,
    ObjectReader,
    StoredObject,
    parse_place,
)
from warmkiln_cache.storage.s3 import open_s3, s3_headline
from warmkiln_hosting.files import FORMAT_FILE, StagedFile, check_format, format_marker

log = logging.getLogger(__name__)

_PART_BYTES = 8 << 20  # S3 takes 10,000 parts, so this allows the largest blob
_PARTS_AT_ONCE = 4
_PROBES = ".probes"


class BucketError(UnavailableError):
    """Callers are not told the bucket's address. `detail` is for the operator."""

    def __init__(self, detail: str) -> None:
        super().__init__("the cache cannot use its bucket: see the cache's log, and try again")
        self.detail = detail


@contextmanager
def _bucket_errors() -> Iterator[None]:
    try:
        yield
    except (BaseError, ConnectionError, TimeoutError) as error:
        detail = s3_headline(error)
        log.warning("the bucket failed: %s", detail)
        raise BucketError(detail) from None


class Bucket:
    shared = True

    def __init__(self, url: str) -> None:
        """Takes its endpoint, region and credentials from the AWS_* variables."""
        try:
            self._store = open_s3(url)
            self._claim(url)
            self._probe(url)
        except (BucketError, BaseError, FileNotFoundError) as error:
            detail = error.detail if isinstance(error, BucketError) else s3_headline(error)
            raise FailedPreconditionError(
                f"cannot use {url}: check the bucket and the AWS_* variables ({detail})"
            ) from None

    def info(self, path: str) -> Info | None:
        try:
            with _bucket_errors():
                return _info(self._store.head(path))
        except FileNotFoundError:
            return None

    def read(self, path: str) -> StoredObject | None:
        try:
            with _bucket_errors():
                found = self._store.get(path)
                info = _info(found.meta)
                return StoredObject(
                    bytes(found.bytes()) if info.size <= MAX_RECORD_BYTES else b"", info
                )
        except FileNotFoundError:
            return None

    def write(self, path: str, data: bytes) -> None:
        with _bucket_errors():
            self._store.put(path, data)

    def swap(self, path: str, data: bytes, previous: StoredObject | None) -> StoredObject | None:
        mode: Any = {"e_tag": previous.info.version} if previous else "create"
        with _bucket_errors():
            try:
                result = self._store.put(path, data, mode=mode)
            except (AlreadyExistsError, PreconditionError):
                # If the answer to a first attempt was lost, the retry meets our own write.
                current = self.read(path)
                return current if current and current.data == data else None
        return StoredObject(data, Info(len(data), 0, result["e_tag"] or ""))

    def delete(self, path: str) -> None:
        with _bucket_errors(), suppress(FileNotFoundError):
            self._store.delete(path)

    def listing(self, folder: str) -> Iterator[tuple[str, Info]]:
        with _bucket_errors():
            for page in self._store.list(folder):
                for found in page:
                    if parsed := parse_place(found["path"]):
                        yield parsed[1], _info(found)

    def open(self, path: str, offset: int) -> ObjectReader:
        with _bucket_errors():
            options: Any = {"range": {"offset": offset}} if offset else None
            return _Download(iter(self._store.get(path, options=options).stream(CHUNK_BYTES)))

    def adopt(self, path: str, staged: StagedFile) -> None:
        with _bucket_errors():
            self._store.put(
                path, staged.path, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE
            )

    def _claim(self, url: str) -> None:
        if self.read(FORMAT_FILE) is None:
            with _bucket_errors():
                # Some tools mark a folder with an empty object.
                occupied = any(found["size"] for found in next(iter(self._store.list()), []))
            if not occupied:
                self.swap(FORMAT_FILE, format_marker(FORMAT_NAME, FORMAT_VERSION), None)
        marker = self.read(FORMAT_FILE)
        check_format(marker.data if marker else b"", FORMAT_NAME, FORMAT_VERSION, url, "--store")

    def _probe(self, url: str) -> None:
        """Some stores ignore a write's condition, and would give a lease to everyone who asks."""
        path = f"{_PROBES}/{uuid.uuid4().hex}"
        first = self.swap(path, b"1", None)
        try:
            honoured = (
                first
                and not self.swap(path, b"2", None)
                and self.swap(path, b"3", first)
                and not self.swap(path, b"4", first)
            )
        finally:
            self.delete(path)
        if not honoured:
            raise FailedPreconditionError(
                f"{url} does not honour conditional writes, which leases need: use a store that "
                "supports If-Match and If-None-Match on PutObject"
            )


class _Download:
    def __init__(self, pieces: Iterator[Any]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def read(self, size: int, /) -> bytes:
        with _bucket_errors():
            rest = self._rest or memoryview(next(self._pieces, b""))
        self._rest = rest[size:]
        return bytes(rest[:size])

    def close(self) -> None:
        self._pieces = iter(())  # dropping the stream ends its request


def _info(found: Any) -> Info:
    return Info(found["size"], found["last_modified"].timestamp(), found["e_tag"] or "")
