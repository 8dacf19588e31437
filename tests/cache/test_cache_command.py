import json

import pytest

from tests.support.sites import blob_path, names
from warmkiln import UntrustedEntryError, cli
from warmkiln.cache_client import Hit
from warmkiln.manifests import key_digest
from warmkiln_cache.settings import ConnectionSettings

pytestmark = pytest.mark.parametrize("site", ["disk"], indirect=True)
A, B = (key_digest({"name": name}) for name in "ab")


@pytest.fixture
def cache(site, monkeypatch):
    with site.cache() as client:
        monkeypatch.setenv("WARMKILN_CACHE", client.address)
        yield client


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        assert cli.main(["cache", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return command


def test_entries_are_pinned_and_removed_by_the_start_of_their_key(cache, run):
    for name in "ab":
        cache.publish({"name": name}, [])
    assert run("pin", A[:12].upper()) == f"pinned {A[:12]}\n"
    assert [each["key_digest"] for each in json.loads(run("list", "--pinned", "--json"))] == [A]
    assert "unpin it first" in run("remove", A, status=1)
    assert "no key starts with 0000" in run("remove", B[:6], "0000", status=1)
    assert names(cache) == ["a", "b"]
    run("unpin", A[:4])
    run("remove", A[:4], B)
    assert names(cache) == []


def test_stats_show_use_and_builds_with_their_text_as_text(cache, run):
    cache.publish({"name": "\x1b[2J"}, [], {"build_seconds": "600"})
    cache.publish({"name": "b"}, [])
    for name in ("\x1b[2J", "a"):
        cache.lookup({"name": name})
    cache.release_build(next(cache.acquire_build({"name": "a"}, "kiln\x1b")).lease, "no\x07\nlog")
    text = run("stats")
    assert "1 hits, which saved 10 min of compiling\n1 misses: differs 1\n" in text
    assert f"{A[:12]}: failed on kiln\\x1b, and is held back for 10 min: no\\x07\n" in text
    assert "\\x1b[2J" in run("list")
    assert run("remove", A[:12]) == f"forgot the failed build of {A[:12]}\n"


def test_verify_works_on_a_directory_that_nobody_serves(site, run):
    with site.cache() as cache:
        cache.publish({"name": "a"}, [file := site.file(10)])
        cache.publish({"name": "b"}, [site.file(10)])
    site.objects.put(blob_path(file), bytes(10))
    site.objects.put(f"manifests/00/{'0' * 64}", b"rubbish")
    site.objects.put("blobs/00/notes.txt", b"not ours")
    where = f"--data-dir={site.data_dir}"
    assert "5 blobs and manifests checked, 3 damaged\n" in run(
        "verify", where, "--dry-run", status=1
    )
    assert "3 damaged and removed" in run("verify", where)
    assert run("verify", where, "--dry-run") == "2 blobs and manifests checked, 0 damaged\n"
    assert site.read("blobs/00/notes.txt") == b"not ours"
    assert "has no cache/FORMAT" in run("stats", f"--data-dir={site.home}/typo", status=1)
    assert not (site.home / "typo").exists()


def test_a_key_is_rotated_with_no_rebuild_and_no_forgery_is_adopted(site, cache, run):
    old, new = site.home / "old", site.home / "new"
    for name in (old, new):
        run("keygen", name)
    assert old.with_suffix(".key").stat().st_mode & 0o077 == 0
    assert "left alone" in run("keygen", old, status=1)
    builder = ConnectionSettings(signing_key=f"{old}.key").connect(cache.address, 10)
    server = ConnectionSettings(trusted_keys=f"{new}.pub").connect(cache.address, 10)
    builder.publish({"name": "a"}, [site.file(10)])
    cache.publish({"name": "b"}, [])
    with pytest.raises(UntrustedEntryError):
        server.lookup({"name": "a"})
    text = run("sign", f"--signing-key={new}.key", f"--trusted-keys={old}.pub")
    assert "1 entries signed, 1 left" in text
    assert all(isinstance(each.lookup({"name": "a"}), Hit) for each in (builder, server))
    with pytest.raises(UntrustedEntryError):
        server.lookup({"name": "b"})
