"""What a cache process survives, on disk and on S3."""

import hashlib
import itertools
import resource
import shutil
import threading
from contextlib import suppress
from functools import partial

import grpc
import pytest

from tests.support.forks import die_at_a_step
from tests.support.servers import eventually
from tests.support.sites import Bystander, blob_path, contents, damage, names
from warmkiln import DataLossError, ResourceExhaustedError, UnavailableError
from warmkiln.cache_client import Hit, Miss
from warmkiln.manifests import file_digest, key_digest
from warmkiln.v1 import cache_pb2 as pb
from warmkiln.v1.cache_pb2_grpc import CacheServiceStub

KEY = {"name": "victim"}


@pytest.mark.slow
def test_the_cache_is_killed_at_each_step_of_a_write_an_eviction_and_a_commit(fleet, site):
    fuse = site.home / "fuse"
    start = partial(fleet.cache, "--max-size=30kB", prepare=partial(die_at_a_step, fuse))
    server = start()
    bystander = Bystander(site, server.client)
    server.client.pin(key_digest({"name": "bystander"}))
    server.client.publish({"name": "0"}, [site.file(20_000)])
    survived = set()
    for step in itertools.count(1):
        key, file = {"name": str(step)}, site.file(20_000)
        fuse.write_text(str(step))
        with suppress(UnavailableError):
            server.client.publish(key, [file])
            break
        server.process.join()
        fuse.unlink()
        server = start()
        assert site.staged() == []
        assert site.size() <= 30_000
        survived.add(type(server.client.lookup(key)))
        bystander.check(server.client)
        server.client.publish(key, [file])
        assert contents(server.client, key) == {"plan.so": file.read_bytes()}
        assert site.size() == server.client.stats().stored_bytes <= 30_000
    assert step > 10
    assert survived == {Hit, Miss}


def test_an_upload_is_cancelled_halfway(fleet, site):
    cache, finished = fleet.cache("--max-size=3001kB").client, threading.Event()
    bystander, file = Bystander(site, cache), site.file(3_000_000)

    def halfway():
        yield pb.WriteBlobRequest(digest=file_digest(file), size=3_000_000)
        yield pb.WriteBlobRequest(data=file.read_bytes()[:1_000_000])
        finished.wait()

    with grpc.insecure_channel(cache.address) as channel:
        upload = CacheServiceStub(channel).WriteBlob.future(halfway())
        eventually(site.staged)
        upload.cancel()
        finished.set()
    eventually(lambda: not site.staged())
    assert site.paths("blobs") == [blob_path(bystander.file)]
    bystander.check(cache)
    cache.publish(KEY, [site.file(2_990_000)])  # the space that it had set aside is free again


def test_the_disk_is_full(fleet, site):
    """A limit on file size stands in: it fails the same calls, and needs no privilege."""
    server = fleet.cache()
    cache, limit = (
        server.client,
        partial(resource.prlimit, server.process.pid, resource.RLIMIT_FSIZE),
    )
    bystander, file = Bystander(site, cache), site.file(5000)
    limit((0, resource.RLIM_INFINITY))
    with pytest.raises(ResourceExhaustedError, match="no room"):
        cache.publish(KEY, [file])
    if site.on_s3:  # only the index is local, and it is not needed
        cache.publish({"name": "no new blob"}, [bystander.file])
    else:
        with pytest.raises(ResourceExhaustedError, match="no room"):
            cache.publish(KEY, [bystander.file])
    assert isinstance(cache.lookup({"name": "bystander"}), Hit)
    assert isinstance(cache.lookup(KEY), Miss)
    assert (site.staged(), site.paths("blobs")) == ([], [blob_path(bystander.file)])
    limit((resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    cache.publish(KEY, [file])
    bystander.check(cache)


@pytest.mark.parametrize("fault", ["deleted", "garbage", "one row", "while running"])
def test_the_index_is_deleted_or_corrupt(fleet, site, fault):
    server, index = fleet.cache(), site.data_dir / "cache/index"
    bystander = Bystander(site, server.client)
    server.client.pin(key_digest({"name": "bystander"}))
    if fault != "while running":
        server.process.terminate()
        server.process.join()
    if fault == "deleted":
        shutil.rmtree(index)
    for file in index.glob("cache.db*"):
        data = file.read_bytes()
        changed = data.replace(b"plan.so", b"plam.so") if fault == "one row" else data[::-1]
        file.write_bytes(changed)
    if fault == "while running":
        bystander.check(server.client)
        server.kill()
    cache = fleet.cache().client
    assert cache.lookup({"name": "other"}) == Miss(("name",))
    assert [entry.pinned for entry in cache.entries(pinned_only=True)] == [True]
    assert cache.stats().stored_bytes == site.size()
    bystander.check(cache)


@pytest.mark.parametrize("finder", ["a reader", "verify"])
@pytest.mark.parametrize("fault", ["flipped", "truncated"])
def test_a_blob_is_damaged(fleet, site, fault, finder):
    cache, file = fleet.cache().client, site.file(5000)
    bystander, hit = Bystander(site, cache), cache.publish(KEY, [file])
    data = file.read_bytes()
    site.objects.put(blob_path(file), data[:-1] + bytes([data[-1] ^ 1]) * (fault == "flipped"))
    if finder == "verify":
        found = damage(cache, dry_run=True)
        assert [path.split("/")[-1] for path in found] == [file_digest(file), key_digest(KEY)]
        assert damage(cache) == found
    else:
        with pytest.raises(DataLossError):
            cache.download(hit, site.home)
        assert not (site.home / "plan.so").exists()
        assert cache.invalidate(hit, only_if_damaged=True)
    assert (names(cache), site.paths("blobs")) == (["bystander"], [blob_path(bystander.file)])
    cache.publish(KEY, [file])
    bystander.check(cache)


def test_an_entry_is_evicted_while_it_is_read(fleet, site):
    cache, file = fleet.cache("--max-size=65MB").client, site.file(64_000_000)
    cache.publish(KEY, [file])
    cache.publish({"name": "newer"}, [site.file(600_000)])
    bystander = Bystander(site, cache)
    no_read_ahead = [("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(cache.address, no_read_ahead) as channel:
        chunks = CacheServiceStub(channel).ReadBlob(pb.ReadBlobRequest(digest=file_digest(file)))
        received = hashlib.sha256(next(chunks).data)
        cache.publish({"name": "pressure"}, [site.file(600_000)])
        assert names(cache) == ["bystander", "pressure", "victim"]
        assert cache.remove(key_digest(KEY)).removed
        assert blob_path(file) in site.paths("blobs")
        for chunk in chunks:
            received.update(chunk.data)
    assert received.hexdigest() == file_digest(file)
    bystander.check(cache)
    assert blob_path(file) not in site.paths("blobs")


def test_a_blob_or_an_entry_is_larger_than_the_whole_cache(fleet, site):
    cache, finished = fleet.cache("--max-size=100kB").client, threading.Event()
    bystander = Bystander(site, cache)

    def only_the_first_message():
        yield pb.WriteBlobRequest(digest="0" * 64, size=100_001)
        finished.wait()

    with grpc.insecure_channel(cache.address) as channel, pytest.raises(grpc.RpcError) as caught:
        CacheServiceStub(channel).WriteBlob(only_the_first_message(), timeout=60)
    finished.set()
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    for files in ([site.file(100_000)], [site.file(99_000), site.file(2000, "more")]):
        with pytest.raises(ResourceExhaustedError, match="--max-size"):
            cache.publish(KEY, files)
    assert (cache.stats().evictions, site.paths("blobs")) == (0, [blob_path(bystander.file)])
    bystander.check(cache)
