"""A cache's place, on disk or on S3, with a way round the service to look at it or damage it."""

import hashlib
import itertools
import random
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from obstore.store import LocalStore, S3Store

from tests.support.s3 import BUCKET
from tests.support.servers import cache_server
from warmkiln import CacheClient


class Site:
    def __init__(self, home, on_s3):
        self.home, self.on_s3 = home, on_s3
        self.data_dir = home / "server"
        prefix = uuid.uuid4().hex
        self.settings = {"store": f"s3://{BUCKET}/{prefix}"} if on_s3 else {}
        self.flags = [f"--{name}={value}" for name, value in self.settings.items()]
        if on_s3:
            self.objects = S3Store(BUCKET, prefix=prefix, client_options={"allow_http": True})
        else:
            self.objects = LocalStore(self.data_dir / "cache", mkdir=True)
        self._numbers = itertools.count()

    @contextmanager
    def cache(self, name="server", listen="127.0.0.1:0", **settings):
        """A client of a server in this process. On S3, servers of other names share its objects."""
        server = cache_server(self.home / name, listen, **self.settings | settings)
        with server as address, CacheClient(address, timeout=60) as client:
            yield client

    def paths(self, folder):
        return sorted(found["path"] for page in self.objects.list(folder) for found in page)

    def read(self, path):
        return bytes(self.objects.get(path).bytes())

    def size(self):
        pages = (page for folder in ("blobs", "manifests") for page in self.objects.list(folder))
        return sum(found["size"] for page in pages for found in page)

    def staged(self):
        return list((self.data_dir / "cache/staging").iterdir())

    def file(self, size, name="plan.so"):
        """With contents that no other has."""
        path = Path(tempfile.mkdtemp(dir=self.home)) / name
        path.write_bytes(random.Random(next(self._numbers)).randbytes(size))
        return path


def blob_path(file):
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    return f"blobs/{digest[:2]}/{digest}"


def contents(cache, key):
    with tempfile.TemporaryDirectory() as folder:
        cache.download(cache.lookup(key, peek=True), Path(folder))
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def names(cache):
    return sorted(entry.manifest.key.fields["name"] for entry in cache.entries())


def damage(cache, **options):
    return [event.damaged for event in cache.verify(**options) if event.damaged]


class Bystander:
    """An entry that is committed before a fault, and must come through it."""

    def __init__(self, site, cache):
        self.site, self.file = site, site.file(3000)
        cache.publish({"name": "bystander"}, [self.file])

    def check(self, cache):
        """Every entry reads back whole, and the cache still takes a new one."""
        assert contents(cache, {"name": "bystander"}) == {"plan.so": self.file.read_bytes()}
        for entry in cache.entries():
            wanted = {blob.name: blob.size for blob in entry.manifest.blobs}
            found = contents(cache, entry.manifest.key.fields)
            assert {name: len(data) for name, data in found.items()} == wanted
        assert damage(cache, dry_run=True) == []
        cache.publish({"name": "next"}, [file := self.site.file(100)])
        assert contents(cache, {"name": "next"}) == {"plan.so": file.read_bytes()}
