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

from warmkiln.errors import FailedPreconditionError
from warmkiln.progress import progress_bar
from warmkiln_hosting.disk_table import DiskTable
from warmkiln_hosting.files import DISK_FULL, FolderLock, StagedFile, claim_folder
from warmkiln_hosting.watched import identity_of
from warmkiln_service.models.sources.unused_weights import Unused, unused_among

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WEIGHTS_FOLDER = "weights"
_READ_BYTES = 8 << 20
_LOGGED_BYTES = 256 << 20


class WeightStore:
    def __init__(self, folder: Path, memory: DiskTable) -> None:
        self.folder = folder
        self._copies = folder / "files"
        self._converted = folder / "converted"
        self._uses = folder / "uses"
        self._memory = memory
        self._asked_for: set[str] = set()  # the digests of copies and conversions

    def pin(self, path: Path, *, copy: bool) -> tuple[Path, str]:
        """A file with the same bytes that will not change, and their digest."""
        path = path.resolve()
        identity = identity_of(path)
        known_identity, digest = self._remembered(json.dumps(str(path)))
        if known_identity != identity or (copy and not self._holds(digest)):
            digest = self._read(path, copy)
            if identity_of(path) != identity:
                raise FailedPreconditionError(
                    f"{path} changed while it was being read: wait until it is written"
                )
            self._remember(path, identity, digest)
            if copy:
                self._remember(made := self._copies.resolve() / digest, identity_of(made), digest)
        if copy:
            self._note_use(digest)
        return (self._copies / digest if copy else path), digest

    def conversions(self, digest: str) -> Path:
        """A folder for what is made from a file, which goes when that file does."""
        self._note_use(digest)
        return self._converted / digest

    def remove_orphans(self) -> None:
        """Drop copies of files that have been replaced or deleted. Those who map one keep it."""
        wanted = set()
        for name in list(self._memory.newest_first()):
            if not os.path.lexists(path := Path(json.loads(name))):
                self._memory.delete(name)
            elif path.parent != self._copies.resolve():
                wanted.add(self._remembered(name)[1])
        for copy in self._copies.iterdir():
            if copy.name not in wanted:
                copy.unlink()
        for made in self._converted.glob("*"):
            if made.name not in wanted:
                shutil.rmtree(made)

    def unused(self, but_for: Path | None = None) -> list[Unused]:
        """All that no process has open, but for what was made from the files in that folder."""
        spared = set(self._asked_for)
        inside = but_for and but_for.resolve()
        for name in self._memory.newest_first() if inside else ():
            if inside in Path(json.loads(name)).parents:
                spared.add(self._remembered(name)[1])
        made = *self._copies.iterdir(), *self._converted.glob("*")
        for gone in {each.name for each in self._uses.iterdir()} - {each.name for each in made}:
            (self._uses / gone).unlink()
        return list(unused_among((each for each in made if each.name not in spared), self._uses))

    def _note_use(self, digest: str) -> None:
        self._asked_for.add(digest)
        (self._uses / digest).touch()

    def _remembered(self, name: str) -> tuple[list[int] | None, str]:
        entry = self._memory.get(name)
        identity, digest = json.loads(entry) if entry else (None, "")
        return identity, digest

    def _remember(self, path: Path, identity: list[int], digest: str) -> None:
        self._memory.set(json.dumps(str(path)), json.dumps([identity, digest]).encode())

    def _holds(self, digest: str) -> bool:
        """A copy is hashed again if anything has written to it, as an original is."""
        copy = self._copies / digest
        is_whole = copy.is_file() and self.pin(copy, copy=False)[1] == digest
        if copy.is_file() and not is_whole:
            log.warning("the stored copy %s is damaged, so it is made again", digest[:12])
        return is_whole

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
            # A copy that is replaced would look unused, while models still map the old one.
            if staged and not self._holds(digest.hexdigest()):
                staged.publish(self._copies / digest.hexdigest())
        return digest.hexdigest()


@contextmanager
def open_weight_store(data_dir: Path) -> Iterator[WeightStore]:
    try:
        with _locked(data_dir) as folder:
            for name in ("files", "uses"):
                (folder / name).mkdir(exist_ok=True)
            with closing(DiskTable(folder / "index")) as memory:
                weight_store = WeightStore(folder, memory)
                yield weight_store
                weight_store.remove_orphans()
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise FailedPreconditionError(
            f"the disk of the data directory {data_dir} is full or cannot be written: "
            "make room there, or choose another --data-dir"
        ) from None


@contextmanager
def unused_weights(data_dir: Path) -> Iterator[list[Unused]]:
    """All that no process has open, with generated models. It works on a full disk."""
    with _locked(data_dir) as folder:
        made = (
            each for kind in ("files/*", "converted/*", "random-*") for each in folder.glob(kind)
        )
        yield list(unused_among(made, folder / "uses"))


@contextmanager
def _locked(data_dir: Path) -> Iterator[Path]:
    """One process at a time, so that none removes a copy that another is about to load."""
    folder = data_dir / WEIGHTS_FOLDER
    claim_folder(folder, "warmkiln-weights", FORMAT_VERSION)
    with closing(FolderLock(folder)) as lock:
        lock.acquire(wait=True)
        yield folder
