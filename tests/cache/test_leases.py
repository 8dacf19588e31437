import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.support.servers import eventually
from warmkiln import AbortedError, CacheClient, InvalidArgumentError, UnavailableError
from warmkiln.cache_client import Miss
from warmkiln.manifests import key_digest
from warmkiln.v1.cache_pb2 import Lease
from warmkiln_cache import servicer

KEY = {"name": "plan"}


@pytest.fixture
def pair(site, monkeypatch):
    """Two clients. On S3 each has a server of its own."""
    monkeypatch.setattr(servicer, "HEARTBEAT_SECONDS", 3600)  # so only a wake-up ends a wait
    with ExitStack() as stack:
        first = stack.enter_context(site.cache())
        yield first, stack.enter_context(site.cache("second")) if site.on_s3 else first


def ask(cache, holder="me", **options):
    with closing(cache.acquire_build(KEY, holder, **options)) as events:
        return next(events)


def test_of_many_who_ask_at_once_one_gets_the_lease(pair):
    with ThreadPoolExecutor(16) as callers:
        answers = list(callers.map(lambda n: ask(pair[n % 2], str(n)), range(16)))
    (winner,) = (str(n) for n, answer in enumerate(answers) if answer.HasField("lease"))
    assert [answer.waiting.holder for answer in answers].count(winner) == 15
    assert pair[1].lookup(KEY).build.holder == winner
    assert pair[1].stats().misses == {"building": 1}


@pytest.mark.timeout(120)
@pytest.mark.parametrize("ending", ["published", "lease", "failed"])
def test_a_waiter_is_woken(pair, ending):
    first, second = pair
    lease = ask(first, lease_seconds=600).lease
    events = second.acquire_build(KEY, "waiter")
    assert next(events).waiting.holder == "me"
    if ending == "published":
        first.publish(KEY, [], lease=lease)
    else:
        first.release_build(lease, "no" if ending == "failed" else "")
    assert list(events)[-1].WhichOneof("event") == ending


def test_a_lease_that_ran_out_can_do_nothing(pair):
    first, second = pair
    old = ask(first, lease_seconds=1).lease
    new = list(second.acquire_build(KEY, "next"))[-1].lease
    assert new.token > old.token
    for stale in (lambda: first.publish(KEY, [], lease=old), lambda: first.renew_build(old)):
        with pytest.raises(AbortedError, match="lease has ended"):
            stale()
    first.release_build(old, "too late")
    assert (first.lookup(KEY).build.holder, first.lookup(KEY).build.failure) == ("next", "")
    assert second.publish(KEY, [], lease=new) == first.lookup(KEY)


def test_renewing_extends_a_lease_and_a_restart_keeps_it(site):
    with site.cache() as cache:
        lease = ask(cache, lease_seconds=600).lease
        ends_by = time.time() + 600

        def is_extended():  # the clock is read first, so a slow lookup can only say no
            cache.renew_build(lease)
            return time.time() + cache.lookup(KEY).build.remaining_seconds > ends_by

        eventually(is_extended, 30)
    with site.cache() as cache:
        assert ask(cache, "other").waiting.holder == "me"
        cache.publish(KEY, [], lease=lease)


def test_a_failure_is_remembered_for_its_time_or_until_it_is_removed(pair):
    first, second = pair
    first.release_build(ask(first).lease, "out of luck")
    assert ask(second).failed.failure == second.stats().builds[0].failure == "out of luck"
    assert second.remove(key_digest(KEY)).forgot_failure
    first.release_build(ask(first).lease, "again", retry_seconds=1)
    eventually(lambda: ask(second).HasField("lease"))


def test_a_failure_can_be_for_one_purpose_only(pair):
    first, second = pair
    first.release_build(ask(first, purpose="a").lease, "bad weights", only_for_purpose=True)
    assert ask(second, purpose="a").HasField("failed")
    assert ask(second, purpose="b").HasField("lease")


def test_an_entry_that_the_caller_cannot_use_counts_as_absent(pair):
    hit = pair[0].publish(KEY, [])
    assert ask(pair[1]).published == hit.digest
    assert ask(pair[1], unwanted_digest=hit.digest, watch_only=True).idle
    assert ask(pair[1], unwanted_digest=hit.digest).HasField("lease")


def test_a_damaged_lease_counts_as_ended_and_its_holder_is_fenced(pair, site):
    old = ask(pair[0]).lease
    site.objects.put(site.paths("leases")[0], b"{")
    assert ask(pair[1]).lease.token > old.token
    with pytest.raises(AbortedError):
        pair[0].publish(KEY, [], lease=old)


def test_a_server_that_stops_tells_its_waiters(site):
    with site.cache() as cache:
        ask(cache)
        waiter = CacheClient(cache.address)
        next(events := waiter.acquire_build(KEY, "waiter"))
    with pytest.raises(UnavailableError, match="stopping"):
        list(events)


@pytest.mark.parametrize("site", ["disk"], indirect=True)
@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda cache: next(cache.acquire_build({"../a": ""}, "me")), "key"),
        (lambda cache: ask(cache, ""), "holder"),
        (lambda cache: ask(cache, purpose="x" * 257), "purpose"),
        (lambda cache: ask(cache, lease_seconds=601), "lease_seconds"),
        (lambda cache: ask(cache, lease_seconds=-1), "lease_seconds"),
        (lambda cache: ask(cache, unwanted_digest="x"), "unwanted_digest"),
        (lambda cache: cache.renew_build(Lease(key_digest="../x")), "lease.key_digest"),
        (lambda cache: cache.publish(KEY, [], lease=Lease()), "lease.key_digest"),
        (lambda cache: cache.release_build(Lease(key_digest="0" * 64), "x" * 4097), "failure"),
        (lambda cache: cache.lookup(KEY, build_key_digest="../x"), "build_key_digest"),
        (lambda cache: cache.pin("../FORMAT"), "key_digest"),
        (lambda cache: cache.remove("../FORMAT"), "key_digest"),
        (lambda cache: list(cache.entries("../")), "key_digest_prefix"),
    ],
)
def test_a_bad_request_names_its_field_and_writes_nothing(site, call, field):
    with site.cache() as cache:
        with pytest.raises(InvalidArgumentError) as caught:
            call(cache)
        assert caught.value.field == field
        assert cache.lookup(KEY) == Miss(())
    assert site.paths("leases") == site.paths("pins") == site.paths("manifests") == []
