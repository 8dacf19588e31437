"""Weight files under names that nobody else changes, and their remembered digests.

Weights stay mapped from disk. A mapped file that is overwritten changes the model under a running
server, and one that is truncated kills it, so an operator's files are copied here first.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from warmkiln.cli.output import progress_bar
from warmkiln.errors import FailedPreconditionError
from warmkiln_cache.files import FolderLock, StagedFile, claim_folder
from warmkiln_cache.hosting.watched import identity_of
from warmkiln_cache.index import Index

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_READ_BYTES = 8 << 20
_LOGGED_BYTES = 256 << 20


class Snapshots:
    def __init__(self, folder: Path, memory: Index) -> None:
        self.folder = folder
        self._copies = folder / "files"
        self._converted = folder / "converted"
        self._memory = memory

    def pin(self, path: Path, *, copy: bool) -> tuple[Path, str]:
        """A file with the same bytes that will not change, and their digest."""
        path = path.resolve()
        name, identity = json.dumps(str(path)), identity_of(path)
        known_identity, digest = self._remembered(name)
        if known_identity != identity or (copy and not self._holds(digest, identity[0])):
            digest = self._read(path, copy)
            if identity_of(path) != identity:
                raise FailedPreconditionError(
                    f"{path} changed while it was being read: wait until it is written"
                )
            self._memory.set(name, json.dumps([identity, digest]).encode())
        return (self._copies / digest if copy else path), digest

    def conversions(self, digest: str) -> Path:
        """A folder for what is made from a file, which is kept as long as that file is."""
        return self._converted / digest

    def remove_unused(self) -> None:
        """Drop copies of files that have been replaced or deleted. Those who map one keep it."""
        wanted = set()
        for name in list(self._memory.newest_first()):
            if os.path.lexists(json.loads(name)):
                wanted.add(self._remembered(name)[1])
            else:
                self._memory.delete(name)
        for copy in self._copies.iterdir():
            if copy.name not in wanted:
                copy.unlink()
        for made in self._converted.glob("*"):
            if made.name not in wanted:
                shutil.rmtree(made)

    def _remembered(self, name: str) -> tuple[list[int] | None, str]:
        entry = self._memory.get(name)
        identity, digest = json.loads(entry) if entry else (None, "")
        return identity, digest

    def _holds(self, digest: str, size: int) -> bool:
        copy = self._copies / digest
        return copy.is_file() and copy.stat().st_size == size

    def _read(self, path: Path, copy: bool) -> str:
        digest = hashlib.sha256()
        with ExitStack() as stack:
            bar = stack.enter_context(progress_bar())
            label = f"hashing {path.parent.name}/{path.name}"
            if path.stat().st_size >= _LOGGED_BYTES:
                log.info("%s (%.1f GB)", label, path.stat().st_size / 1e9)
            source = stack.enter_context(bar.open(path, "rb", description=label))
            staged = stack.enter_context(StagedFile(self._copies)) if copy else None
            while data := source.read(_READ_BYTES):
                digest.update(data)
                if staged:
                    staged.write(data)
            if staged:
                staged.publish(self._copies / digest.hexdigest())
        return digest.hexdigest()


@contextmanager
def open_snapshots(data_dir: Path) -> Iterator[Snapshots]:
    """One process at a time, so that none removes a copy that another is about to load."""
    folder = data_dir / "weights"
    claim_folder(folder, "warmkiln-weights", FORMAT_VERSION)
    with closing(FolderLock(folder)) as lock:
        lock.acquire(wait=True)
        (folder / "files").mkdir(exist_ok=True)
        with closing(Index(folder / "index")) as memory:
            snapshots = Snapshots(folder, memory)
            yield snapshots
            snapshots.remove_unused()
