import hashlib
import json
import pickle
import random
import shutil
import sqlite3
import threading
from contextlib import closing

import grpc
import pytest

from tests.support.servers import cache_server, eventually, in_background
from warmkiln import (
    CacheClient,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    manifests,
)
from warmkiln.cache_client import Miss
from warmkiln.v1 import cache_pb2 as pb
from warmkiln.v1.cache_pb2_grpc import CacheServiceStub
from warmkiln_cache.server import embedded_cache

KEY = {"component": "denoiser", "height": "512", "width": "512"}
DATA = random.Random(0).randbytes(5_000_001)
DIGEST = hashlib.sha256(DATA).hexdigest()
Code = grpc.StatusCode


@pytest.fixture
def home(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "plan.so").write_bytes(DATA)
    return tmp_path / "plan.so"


@pytest.fixture
def cache(home):
    with cache_server(home) as address, CacheClient(address) as client:
        yield client


@pytest.fixture
def stub(cache):
    with grpc.insecure_channel(cache.address) as channel:
        yield CacheServiceStub(channel)


def stored(home):
    folders = ("blobs", "manifests", "staging")
    return [p for name in folders for p in (home / "cache" / name).rglob("*") if p.is_file()]


def read_back(cache, folder, key=KEY):
    folder.mkdir(exist_ok=True)
    cache.download(cache.lookup(key), folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_files_go_in_and_out_whole_and_are_stored_once(cache, plan, tmp_path):
    (empty := tmp_path / "empty").touch()
    cache.publish(KEY, [plan, empty], {"note": "é"})
    cache.publish(KEY | {"model_hash": "a"}, [plan])
    assert read_back(cache, tmp_path / "out") == {"plan.so": DATA, "empty": b""}
    assert cache.lookup(KEY).manifest.metadata == {"note": "é"}
    stats = cache.stats()
    assert (stats.entries, stats.blobs, stats.blob_bytes) == (2, 2, len(DATA))


def test_a_read_comes_in_chunks_and_resumes_from_an_offset(cache, stub, plan):
    cache.publish(KEY, [plan])
    chunks = [each.data for each in stub.ReadBlob(pb.ReadBlobRequest(digest=DIGEST, offset=7))]
    assert b"".join(chunks) == DATA[7:]
    assert max(map(len, chunks)) == 1 << 20


def test_a_miss_names_the_fields_of_the_nearest_comparable_entry(cache):
    assert cache.lookup(KEY) == Miss(())
    cache.publish(KEY | {"component": "vae_decoder"}, [])
    cache.publish(KEY | {"height": "8", "width": "8"}, [])
    cache.publish(KEY | {"height": "8", "width": "8", "model_hash": "a"}, [])
    assert cache.lookup(KEY) == Miss(("component",))
    assert cache.lookup(KEY, same_fields=["component"]) == Miss(("height", "width"))
    assert cache.lookup(KEY, present_fields=["model_hash"]).mismatch[1] == "model_hash"


def test_listing_pages_through_every_entry(cache):
    for number in range(105):
        cache.publish({"number": str(number)}, [])
    numbers = [int(entry.manifest.key.fields["number"]) for entry in cache.entries()]
    assert sorted(numbers) == list(range(105))


@pytest.mark.parametrize(
    ("digest", "size", "data", "code"),
    [
        (DIGEST, 3, b"abc", Code.DATA_LOSS),
        (hashlib.sha256(b"abc").hexdigest(), 4, b"abc", Code.DATA_LOSS),
        (hashlib.sha256(b"abc").hexdigest(), 2, b"abc", Code.DATA_LOSS),
        ("../" * 21 + "x", 3, b"abc", Code.INVALID_ARGUMENT),
        (DIGEST, -1, b"", Code.INVALID_ARGUMENT),
        (DIGEST, 1 << 50, b"", Code.INVALID_ARGUMENT),
        (DIGEST, len(DATA), DATA[: (1 << 20) + 1], Code.INVALID_ARGUMENT),
    ],
    ids=["digest", "short", "long", "path", "negative", "huge", "chunk"],
)
def test_a_bad_upload_stores_nothing(stub, home, digest, size, data, code):
    with pytest.raises(grpc.RpcError) as caught:
        stub.WriteBlob(iter([pb.WriteBlobRequest(digest=digest, size=size, data=data)]))
    assert caught.value.code() == code
    assert stored(home) == []


def test_a_cancelled_upload_stores_nothing(stub, home):
    finished = threading.Event()

    def stalled():
        yield pb.WriteBlobRequest(digest=DIGEST, size=len(DATA), data=DATA[:1000])
        finished.wait()

    upload = stub.WriteBlob.future(stalled())
    eventually(lambda: stored(home))
    upload.cancel()
    finished.set()
    eventually(lambda: not stored(home))


def sealed(key=KEY, name="plan.so", version=1):
    blobs = [pb.BlobRef(name=name, digest=DIGEST, size=len(DATA))]
    manifest = pb.Manifest(format_version=version, key=pb.CacheKey(fields=key), blobs=blobs)
    return manifests.seal(manifest)


@pytest.mark.parametrize(
    ("manifest", "code"),
    [
        (sealed(), Code.FAILED_PRECONDITION),
        (sealed(name="../plan.so"), Code.INVALID_ARGUMENT),
        (sealed(key={}), Code.INVALID_ARGUMENT),
        (sealed(key={"a": "x" * 1025}), Code.INVALID_ARGUMENT),
        (sealed(version=2), Code.INVALID_ARGUMENT),
        (pb.SealedManifest(manifest=sealed().manifest, digest=DIGEST), Code.DATA_LOSS),
    ],
    ids=["absent blob", "path", "no key", "long value", "version", "digest"],
)
def test_a_bad_commit_stores_nothing(stub, home, manifest, code):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Commit(pb.CommitRequest(manifest=manifest))
    assert caught.value.code() == code
    assert stored(home) == []


def test_the_client_refuses_a_bad_key_before_it_uploads(cache, plan, home):
    with pytest.raises(InvalidArgumentError, match="key field 'Bad Name'"):
        cache.publish({"Bad Name": "x"}, [plan])
    assert stored(home) == []


def test_the_reader_catches_a_flipped_bit_and_the_entry_can_be_healed(cache, plan, home, tmp_path):
    hit = cache.publish(KEY, [plan])
    (home / "cache/blobs" / DIGEST[:2] / DIGEST).write_bytes(bytes([DATA[0] ^ 1]) + DATA[1:])
    with pytest.raises(DataLossError, match=r"plan\.so"):
        read_back(cache, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())
    assert cache.invalidate(hit)
    cache.publish(KEY, [plan])
    assert read_back(cache, tmp_path / "out") == {"plan.so": DATA}


def test_invalidate_spares_a_newer_entry(cache):
    old, new = (cache.publish(KEY, [], {"build": name}) for name in ("old", "new"))
    assert not cache.invalidate(old)
    assert cache.lookup(KEY) == new


@pytest.mark.parametrize("content", [b"", b"\xff\xff", sealed({"a": "b"}).SerializeToString()])
def test_a_damaged_manifest_is_a_miss_until_it_is_committed_again(cache, plan, home, content):
    hit = cache.publish(KEY, [plan])
    (manifest,) = (home / "cache/manifests").glob("*/*")
    manifest.write_bytes(content)
    assert cache.lookup(KEY) == Miss(())
    assert cache.publish(KEY, [plan]) == hit == cache.lookup(KEY)


@pytest.mark.parametrize("fault", ["deleted", "garbage", "pickle"])
def test_a_restart_rebuilds_the_index(home, plan, tmp_path, fault):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with cache_server(home) as address, CacheClient(address) as cache:
        cache.publish(KEY, [plan])
    index = home / "cache/index"
    if fault == "pickle":
        with closing(sqlite3.connect(index / "cache.db")) as database, database:
            database.execute("UPDATE Cache SET mode = 4, value = ?", [pickle.dumps(Payload())])
    else:
        shutil.rmtree(index)
    if fault == "garbage":
        index.mkdir()
        (index / "cache.db").write_bytes(DATA[:9000])
    (home / "cache/staging/left-by-a-crash").touch()
    with cache_server(home) as address, CacheClient(address) as cache:
        assert read_back(cache, tmp_path / "out") == {"plan.so": DATA}
        assert cache.lookup(KEY | {"width": "8"}) == Miss(("width",))
    assert len(stored(home)) == 2
    assert not (tmp_path / "ran").exists()


def test_format_1_is_read_from_bytes_spelled_out_here(home, tmp_path):
    """If this fails, directories that are already in use would no longer open."""

    def put(folder, name, data):
        (home / "cache" / folder / name[:2]).mkdir(parents=True)
        (home / "cache" / folder / name[:2] / name).write_bytes(data)

    def digest(data):
        return hashlib.sha256(data).hexdigest()

    blob = b"\x0a\x01f\x12\x40" + digest(b"plan").encode() + b"\x18\x04"
    manifest = b"\x08\x01\x12\x09\x0a\x07\x0a\x01a\x12\x02\xc3\xa9\x1a\x47" + blob
    put("blobs", digest(b"plan"), b"plan")
    envelope = b"\x0a\x56" + manifest + b"\x12\x40" + digest(manifest).encode()
    put("manifests", digest(b'{"a":"\\u00e9"}'), envelope)
    (home / "cache/FORMAT").write_text('{"format": "warmkiln-cache", "version": 1}\n')
    with cache_server(home) as address, CacheClient(address) as cache:
        assert read_back(cache, tmp_path / "out", {"a": "é"}) == {"f": b"plan"}


@pytest.mark.parametrize(
    ("name", "message"), [("FORMAT", "format version 2.*upgrade"), ("notes.txt", "not ours")]
)
def test_a_newer_or_foreign_directory_is_refused_untouched(home, name, message):
    (home / "cache").mkdir(parents=True)
    (home / "cache" / name).write_text(json.dumps({"format": "warmkiln-cache", "version": 2}))
    with pytest.raises(FailedPreconditionError, match=message), cache_server(home):
        pass
    assert [path.name for path in (home / "cache").iterdir()] == [name]


def test_a_directory_and_a_port_have_one_owner(cache, home, tmp_path):
    with pytest.raises(FailedPreconditionError, match="another warmkiln"), cache_server(home):
        pass
    for address in (cache.address, cache.address.replace("127.0.0.1", "localhost")):
        with (
            pytest.raises(FailedPreconditionError, match=r"port is in use.*--listen"),
            cache_server(tmp_path / "other", address),
        ):
            pass


@pytest.mark.parametrize("name", ["a b%20?#é", "long" * 40], ids=len)
def test_the_embedded_socket_works_and_is_private_under_any_path(tmp_path_factory, name):
    home = tmp_path_factory.mktemp("e") / name
    with in_background(embedded_cache(home)) as address, CacheClient(address) as cache:
        assert cache.publish(KEY, []) == cache.lookup(KEY)
        assert (home / "cache/socket").stat().st_mode & 0o077 == 0
