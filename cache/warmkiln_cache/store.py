"""A cache directory. Manifests and blobs are the truth; the index only finds near misses."""

import itertools
import logging
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from warmkiln import manifests
from warmkiln.errors import FailedPreconditionError, WarmkilnError
from warmkiln.manifests import Key
from warmkiln.v1.cache_pb2 import CacheEntry, CacheKey, Manifest, SealedManifest
from warmkiln_cache.blobs import Blobs
from warmkiln_cache.files import write_atomically
from warmkiln_cache.index import Index

log = logging.getLogger(__name__)

NEAREST_WINDOW = 1000  # a miss is compared with this many of the newest entries


class Store:
    """Open one only while holding the directory's lock."""

    def __init__(self, folder: Path) -> None:
        self._staging, self._manifests = folder / "staging", folder / "manifests"
        if self._staging.exists():
            shutil.rmtree(self._staging)  # writes that a killed owner left unfinished
        for part in (self._staging, self._manifests, folder / "blobs"):
            part.mkdir(exist_ok=True)
        self.blobs = Blobs(folder / "blobs", self._staging)
        self._index = Index(folder / "index")
        self._changing = threading.RLock()
        self._reconcile_index()

    def close(self) -> None:
        self._index.close()

    def __len__(self) -> int:
        return len(self._index)

    def lookup(self, key: Key) -> SealedManifest | None:
        manifests.check_key(key)
        found = self._read(manifests.key_digest(key))
        if found is None:
            return None
        sealed, manifest = found
        if self._absent_blobs(manifest):
            self.invalidate(key, sealed.digest)
            return None
        return sealed

    def mismatch(self, key: Key, same: Sequence[str], present: Sequence[str]) -> list[str]:
        recent = itertools.islice(self._index.newest_first(), NEAREST_WINDOW)
        others = (CacheKey.FromString(self._index.get(name) or b"").fields for name in recent)
        comparable = (
            other
            for other in others
            if other
            and all(other.get(name) == key.get(name) for name in same)
            and all(name in other for name in present)
        )
        return manifests.nearest_mismatch(key, comparable)

    def commit(self, sealed: SealedManifest) -> None:
        manifest = manifests.unseal(sealed)
        if absent := self._absent_blobs(manifest):
            self._remove_damaged_blobs(manifest)
            raise FailedPreconditionError(
                f"these blobs are not stored with the size given: {', '.join(absent)}. "
                "Write them, then commit again"
            )
        name = manifests.key_digest(manifest.key.fields)
        with self._changing:
            write_atomically(self._path(name), sealed.SerializeToString(), self._staging)
            self._index.set(name, manifest.key.SerializeToString())

    def invalidate(self, key: Key, manifest_digest: str) -> bool:
        manifests.check_key(key)
        manifests.check_digest(manifest_digest, "manifest_digest")
        name = manifests.key_digest(key)
        with self._changing:
            found = self._read(name)
            if found is None or found[0].digest != manifest_digest:
                return False
            self._remove(name)
        self._remove_damaged_blobs(found[1])
        return True

    def entries(self, after: str) -> Iterator[CacheEntry]:
        for name in sorted(name for name in self._index.newest_first() if name > after):
            with self._changing:
                found = self._read(name)
                committed = self._path(name).stat().st_mtime if found else 0
            if found:
                yield CacheEntry(
                    key_digest=name, manifest=found[1], committed_unix_seconds=committed
                )

    def _read(self, name: str) -> tuple[SealedManifest, Manifest] | None:
        try:
            sealed = SealedManifest.FromString(self._path(name).read_bytes())
            manifest = manifests.unseal(sealed)
        except FileNotFoundError:
            return None
        except (DecodeError, WarmkilnError) as error:
            log.warning("manifest %s is damaged, and counts as a miss: %s", name, error)
            return None
        if manifests.key_digest(manifest.key.fields) != name:
            log.warning("manifest %s is for another key, and counts as a miss", name)
            return None
        return sealed, manifest

    def _remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)
        self._index.delete(name)

    def _absent_blobs(self, manifest: Manifest) -> list[str]:
        return [blob.name for blob in manifest.blobs if self.blobs.size(blob.digest) != blob.size]

    def _remove_damaged_blobs(self, manifest: Manifest) -> None:
        for blob in manifest.blobs:
            self.blobs.remove_if_damaged(blob.digest)

    def _reconcile_index(self) -> None:
        paths = sorted(self._manifests.glob("??/*"), key=lambda path: path.stat().st_mtime_ns)
        indexed = set(self._index.newest_first())
        for name in indexed - {path.name for path in paths}:
            self._index.delete(name)
        for path in paths:
            if path.name not in indexed and (found := self._read(path.name)):
                self._index.set(path.name, found[1].key.SerializeToString())

    def _path(self, name: str) -> Path:
        return self._manifests / name[:2] / name
