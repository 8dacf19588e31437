"""Keeps the index equal to the storage, which is the truth. Every change goes through here."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from warmkiln import manifests
from warmkiln.errors import WarmkilnError
from warmkiln.v1.cache_pb2 import Manifest, SealedManifest
from warmkiln_cache.index import Index
from warmkiln_cache.index_snapshot import IndexSnapshot
from warmkiln_cache.journal import Journal
from warmkiln_cache.storage import (
    BLOBS,
    MANIFESTS,
    PINS,
    Info,
    Storage,
    StoredObject,
    parse_place,
    place,
)

log = logging.getLogger(__name__)

_BUCKET_READS_AT_ONCE = 16


@dataclass(frozen=True)
class Found:
    sealed: SealedManifest
    manifest: Manifest


def decode(name: str, data: bytes) -> Found | None:
    """None if it is damaged, or is another key's."""
    try:
        sealed = SealedManifest.FromString(data)
        manifest = manifests.unseal(sealed)
    except (DecodeError, WarmkilnError):
        return None
    return Found(sealed, manifest) if manifests.key_digest(manifest.key.fields) == name else None


class IndexSync:
    def __init__(
        self, storage: Storage, snapshot: IndexSnapshot, on_change: Callable[[str | None], None]
    ) -> None:
        """`on_change` gets the digest in each changed path, or None if any may have changed."""
        self.storage = storage
        self.index = Index()
        self._snapshot = snapshot
        self._on_change = on_change
        self._lock = threading.Lock()
        self._journal = Journal(storage, self._apply) if storage.shared else None
        self._in_doubt = not storage.shared  # a new journal asks for the first reload itself
        self.catch_up()

    def catch_up(self, *, reload: bool = False) -> None:
        with self._lock:
            self._in_doubt |= reload
            self._catch_up()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Inside, nobody else changes the storage. The methods below need that."""
        with self._lock:
            if self._in_doubt:
                self._catch_up()
            with self._journal.turn() if self._journal else nullcontext():
                yield

    def write(self, path: str, data: bytes) -> None:
        with self.change_of(path):
            self.storage.write(path, data)

    def delete(self, path: str) -> None:
        with self.change_of(path):
            self.storage.delete(path)

    def announce(self, path: str) -> None:
        """Take note of an object that was changed outside a turn."""
        with self.change_of(path):
            pass

    @contextmanager
    def change_of(self, path: str) -> Iterator[None]:
        if self._journal:
            self._journal.note(path)
        try:
            yield
        finally:  # a write that failed may still have happened
            self._apply([path])

    def _catch_up(self) -> None:
        if self._in_doubt:
            self._apply(None)
        if self._journal:
            self._journal.catch_up()

    def _apply(self, paths: Sequence[str] | None) -> None:
        was_in_doubt, self._in_doubt = self._in_doubt, True  # it stays so if this is cut short
        if paths is None:
            self._reload()
            self._on_change(None)
        for folder, digest in filter(None, map(parse_place, paths or ())):
            self._refresh(folder, digest)
            self._on_change(digest)
        self._in_doubt = was_in_doubt and paths is not None

    def _refresh(self, folder: str, digest: str) -> None:
        path = place(folder, digest)
        index = self.index
        if folder == MANIFESTS:
            record = self.storage.read(path)
            if record and self._admit(digest, record):
                self._snapshot.keep_manifests([(digest, record.info.version, record.data)])
            else:
                index.drop_entry(digest)
                self._snapshot.forget(digest)
        elif folder == BLOBS:
            if info := self.storage.info(path):
                index.set_blob(digest, info)
            else:
                index.drop_blob(digest)
        elif folder == PINS:
            (index.pins.add if self.storage.info(path) else index.pins.discard)(digest)

    def _reload(self) -> None:
        index = self.index
        listed = dict(self.storage.listing(MANIFESTS))
        for name in index.entries.keys() - listed.keys():
            index.drop_entry(name)
        oldest_first = sorted(listed.items(), key=lambda item: item[1].modified)
        unread = [name for name, info in oldest_first if not self._recall(name, info)]
        self._snapshot.keep_manifests(self._read_all(unread))
        self._snapshot.keep_only(index.entries)
        blobs = dict(self.storage.listing(BLOBS))
        for digest in index.blob_sizes.keys() - blobs.keys():
            index.drop_blob(digest)
        for digest, info in blobs.items():
            if index.blob_sizes.get(digest) != info.size:
                index.set_blob(digest, info)
        index.pins = {name for name, _ in self.storage.listing(PINS)}

    def _recall(self, name: str, info: Info) -> bool:
        """Whether the index has this version of the manifest, without reading it."""
        entry = self.index.entries.get(name)
        if entry and entry.info.version == info.version:
            return True
        data = self._snapshot.manifest(name, info.version)
        return data is not None and self._admit(name, StoredObject(data, info))

    def _read_all(self, names: Sequence[str]) -> Iterator[tuple[str, str, bytes]]:
        paths = (place(MANIFESTS, name) for name in names)
        with ThreadPoolExecutor(_BUCKET_READS_AT_ONCE) as threads:
            records = (threads.map if self.storage.shared else map)(self.storage.read, paths)
            for name, record in zip(names, records, strict=True):
                if record and self._admit(name, record):
                    yield name, record.info.version, record.data
                else:
                    self.index.drop_entry(name)

    def _admit(self, name: str, record: StoredObject) -> bool:
        found = decode(name, record.data)
        if found:
            self.index.set_entry(name, found.manifest, record.info)
        else:
            log.warning("a copy of the manifest %s is damaged, and is passed over", name)
        return found is not None
