import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.servers import eventually
from tests.support.sites import blob_path, names
from warmkiln import AbortedError, InvalidArgumentError, ResourceExhaustedError, manifests
from warmkiln.v1.cache_pb2 import Lease
from warmkiln_cache import index, maintenance
from warmkiln_cache.settings import CacheSettings
from warmkiln_hosting import settings


def fill(site, cache, wanted, size=3000):
    for name in wanted:
        cache.publish({"name": name}, [site.file(size)])


def test_the_least_recently_used_goes_and_a_restart_remembers_which(site):
    with site.cache(max_size=10_000) as cache:
        fill(site, cache, "abc")
        cache.lookup({"name": "a"})
        cache.lookup({"name": "b"}, peek=True)
    with site.cache(max_size=10_000) as cache:
        fill(site, cache, "d")
        assert (names(cache), cache.stats().evictions) == (["a", "c", "d"], 1)
        cache.pin(manifests.key_digest({"name": "c"}))
    with site.cache(max_size=7000) as cache:
        assert names(cache) == ["c", "d"]
        with pytest.raises(ResourceExhaustedError, match="unpin"):
            fill(site, cache, "e", 4000)
        assert names(cache) == ["c", "d"]


def test_a_plan_stays_while_an_engine_keeps_its_blobs_in_use(site):
    with site.cache(max_size=7000) as cache:
        cache.publish({"name": "plan"}, [shared := site.file(3000)])
        fill(site, cache, ["other"])
        cache.publish({"name": "engine"}, [shared])
        fill(site, cache, ["new"])
        assert names(cache) == ["engine", "new", "plan"]


def test_a_blob_that_was_evicted_to_make_room_for_its_neighbour_is_sent_again(site):
    with site.cache(max_size=10_000) as cache:
        cache.publish({"name": "old"}, [shared := site.file(3000)])
        fill(site, cache, "ab")
        cache.publish({"name": "new"}, [shared, site.file(3000, "more")])
        assert names(cache) == ["b", "new"]


def test_a_blob_that_no_manifest_comes_for_is_removed(site, monkeypatch):
    monkeypatch.setattr(maintenance, "_TIDY_SECONDS", 0.1)
    with site.cache() as cache:
        cache.publish({"name": "a"}, [kept := site.file(10)])
        monkeypatch.setattr(index, "GRACE_SECONDS", 2)
        with pytest.raises(AbortedError):
            cache.publish({"name": "b"}, [site.file(10)], lease=Lease(key_digest="0" * 64))
        assert cache.stats().bytes_written == 20
        eventually(lambda: site.paths("blobs") == [blob_path(kept)])


def test_the_counts_say_how_the_cache_was_used_and_outlast_a_restart(site):
    with site.cache() as cache:
        cache.lookup({"name": "a"})
        hit = cache.publish({"name": "a"}, [file := site.file(100)], {"build_seconds": "90.5"})
        for seconds in ("nan", "-5", "soon"):
            cache.publish({"name": "odd"}, [], {"build_seconds": seconds})
            cache.lookup({"name": "odd"})
        cache.download(cache.lookup({"name": "a"}), site.home)
        cache.lookup({"name": "a"}, peek=True)
        cache.lookup({"name": "a", "width": "8"})
        cache.lookup({"name": "a", "width": "8"}, follow_up=True)
        site.objects.delete(blob_path(file))
        assert cache.lookup({"name": "a"}) != hit
    with site.cache() as cache:
        stats = cache.stats()
    assert (stats.hits, stats.compile_seconds_saved) == (4, 90.5)
    assert (stats.bytes_read, stats.bytes_written) == (100, 100)
    assert stats.misses == {"absent": 1, "differs": 1, "damaged": 1}
    assert stats.mismatches == {"width": 1}


def setting(name, text):
    return getattr(settings.resolve(CacheSettings, {name: (text, "the flag")}), name)


UNITS = {"kB": 10**3, "KiB": 2**10, "Mi": 2**20, "m": 10**6, "GB": 10**9, "gib": 2**30, "T": 10**12}


@given(st.integers(2, 4096), st.sampled_from(["", " "]), st.sampled_from(list(UNITS)))
def test_a_size_is_read_as_people_write_it(number, capacity, unit):
    assert setting("max_size", f"{number}.5{capacity}{unit}") == (2 * number + 1) * UNITS[unit] // 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            ("max_size", text)
            for text in ("20", "0", "-1GB", "1,5GB", "lots", "9" * 19 + "TB", True)
        ),
        *(("store", text) for text in ("/data", "s3://", "s3://a b", "s3://ab/../c", "s3://ab//c")),
    ],
)
def test_a_bad_setting_says_what_is_wanted(name, text):
    with pytest.raises(InvalidArgumentError, match=r"the flag: .*(20GiB|s3://BUCKET)"):
        setting(name, text)


def test_evicting_an_entry_does_not_count_a_blob_that_the_newcomer_keeps(site):
    with site.cache(max_size=7000) as cache:
        cache.publish({"name": "old"}, [shared := site.file(3000)])
        fill(site, cache, ["other"])
        cache.publish({"name": "new", **dict.fromkeys("ab", "x" * 900)}, [shared])
        assert "other" not in names(cache)
        assert cache.stats().stored_bytes <= 7000
