"""Writes that survive a crash whole or not at all, and locks that end with their process."""

import errno
import fcntl
import json
import os
import uuid
from pathlib import Path
from typing import Self

from warmkiln.errors import FailedPreconditionError

FORMAT_FILE = "FORMAT"
DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class StagedFile:
    """A file that gets its real name only when it is whole and on disk."""

    def __init__(self, staging: Path) -> None:
        self.path = staging / f".staged-{uuid.uuid4().hex}"
        self._file = self.path.open("xb", buffering=0)

    def reserve(self, size: int) -> None:
        """Fail now, not halfway, if the disk is too full."""
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), 0, size)

    def write(self, data: bytes) -> None:
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[self._file.write(remaining) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def publish(self, destination: Path) -> None:
        self.sync()
        if not destination.parent.exists():
            destination.parent.mkdir(exist_ok=True)
            sync_folder(destination.parent.parent)
        self.path.replace(destination)
        sync_folder(destination.parent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        self.path.unlink(missing_ok=True)


def write_atomically(destination: Path, data: bytes, staging: Path) -> None:
    with StagedFile(staging) as file:
        file.write(data)
        file.publish(destination)


def remove_durably(path: Path) -> None:
    """Or else a power cut could bring back a manifest whose blobs are gone."""
    try:
        path.unlink()
    except FileNotFoundError:
        return
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class FolderLock:
    """Held by one process at a time. The system releases it if that process is killed."""

    def __init__(self, folder: Path) -> None:
        self.descriptor = os.open(folder, os.O_RDONLY)

    def acquire(self, *, wait: bool = False) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        os.close(self.descriptor)


def format_marker(name: str, version: int) -> bytes:
    return json.dumps({"format": name, "version": version}).encode() + b"\n"


def claim_folder(folder: Path, name: str, version: int) -> None:
    """Mark a new folder with its format. One that holds anything else is refused untouched."""
    marker = folder / FORMAT_FILE
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        occupied = any(not path.name.startswith((".", "lost+found")) for path in folder.iterdir())
        if not occupied:
            write_atomically(marker, format_marker(name, version), folder)
        found = marker.read_bytes()
    except FileNotFoundError:
        found = b""
    except OSError as error:
        raise FailedPreconditionError(
            f"cannot use {folder}: {error.strerror}. Choose another --data-dir"
        ) from None
    check_format(found, name, version, str(folder), "--data-dir")


def check_format(marker: bytes, name: str, version: int, place: str, flag: str) -> None:
    try:
        found = json.loads(marker)
    except ValueError:
        found = None
    if not isinstance(found, dict) or found.get("format") != name:
        raise FailedPreconditionError(
            f"{place} is not empty and has no valid {FORMAT_FILE} file, so it is not ours: "
            f"move it away, or choose another {flag}"
        )
    if found.get("version") != version:
        raise FailedPreconditionError(
            f"{place} has format version {found.get('version')}, and this warmkiln reads "
            f"{version}: upgrade warmkiln, or choose another {flag}"
        )
