"""What a fleet of replica and cache processes survives, on disk and on S3."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support.marks import slow_but
from tests.support.pictures import outcomes, states
from tests.support.servers import eventually, free_address
from tests.support.sites import Bystander
from warmkiln import EngineMissError, cli, signatures
from warmkiln.v1.cache_pb2 import SealedManifest

pytestmark = pytest.mark.parametrize(
    "site", ["disk", pytest.param("s3", marks=pytest.mark.slow)], indirect=True
)
ONE_ENGINE = "--components=denoiser"
SHORT_LEASE = "--build-lease-seconds=2"


@pytest.fixture
def caches(fleet, site):
    """Two addresses. On S3 they are two servers."""
    first = fleet.cache()
    second = fleet.cache(name="second") if site.on_s3 else first
    bystander = Bystander(site, first.client)
    yield first, second
    bystander.check(second.client)


def state(replica):
    return "".join(states(replica.client.list_engines()))


def digests(cache):
    entries = cache.client.entries()
    return {
        blob.digest
        for e in entries
        if "component" in e.manifest.key.fields
        for blob in e.manifest.blobs
    }


def test_eight_replicas_miss_one_key_at_once(fleet, caches):
    names = [f"replica{number}" for number in range(8)]
    fleet.hold(*names)
    with ThreadPoolExecutor(8) as callers:
        addresses = [cache.address for cache in caches] * 4
        patient = ["--cache-timeout-seconds=60"] * 8  # ten processes share the test's cores
        replicas = list(callers.map(fleet.replica, names, addresses, [ONE_ENGINE] * 8, patient))
        calls = [callers.submit(replica.draw) for replica in replicas]
        try:
            eventually(lambda: sorted(map(state, replicas)) == ["BUILDING"] + ["WAITING"] * 7)
        finally:
            fleet.hold()
        results = [call.result() for call in calls]
    assert sorted(outcomes(each.engines)[0] for each in results) == ["BUILT"] + ["FETCHED"] * 7
    assert len(fleet.builds()) == len({each.files[0] for each in results}) == 1


@pytest.fixture
def alternatives(fleet, caches):
    """One replica that is building, and one that waits for it."""
    fleet.hold("first")
    first = fleet.replica("first", caches[0].address, ONE_ENGINE, SHORT_LEASE, flavour=b"first")
    second = fleet.replica("second", caches[1].address, ONE_ENGINE)
    for replica, wanted in ((first, "BUILDING"), (second, "WAITING")):
        assert outcomes(replica.draw(miss_policy="eager").engines) == ["EAGER"]
        eventually(lambda replica=replica, wanted=wanted: state(replica) == wanted)
    return first, second


def test_the_builder_is_killed(fleet, alternatives):
    first, second = alternatives
    first.kill()
    assert outcomes(second.draw().engines) == ["BUILT"]
    assert fleet.builds() == [("first", "denoiser"), ("second", "denoiser")]


def test_the_builder_is_paused_past_its_lease(fleet, caches, alternatives):
    first, second = alternatives
    first.pause()
    assert outcomes(second.draw().engines) == ["BUILT"]
    published = digests(caches[0])
    fleet.hold()
    first.resume()
    eventually(lambda: state(first) == "LOADED")
    assert "the cache refused a build, because its lease had ended" in first.log.read_text()
    assert digests(caches[0]) == published
    assert outcomes(first.draw().engines) == ["LOADED"]


@pytest.mark.parametrize("fault", slow_but(["flipped", "truncated", "does not load"], "flipped"))
@pytest.mark.slow
def test_a_bad_plan_is_rebuilt_once(fleet, site, caches, fault):
    old = {"content": b"another format"} if fault == "does not load" else {}
    fleet.replica("first", caches[0].address, ONE_ENGINE, **old).draw()
    (digest,) = digests(caches[0])
    data = site.read(path := f"blobs/{digest[:2]}/{digest}")
    site.objects.put(path, {"flipped": data[:-1] + b"!", "truncated": data[:-1]}.get(fault, data))
    second, third = (fleet.replica(name, caches[1].address, ONE_ENGINE) for name in "23")
    seen = [outcomes(replica.draw().engines) for replica in (second, second, third)]
    assert seen == [["BUILT"], ["LOADED"], ["FETCHED"]]
    assert len(fleet.builds()) == 2


@pytest.mark.parametrize(
    "fault", slow_but(["unsigned", "a stranger's", "another key's"], "a stranger's")
)
def test_a_forged_entry_is_never_loaded(fleet, site, caches, fault):
    assert cli.main(["cache", "keygen", str(site.home / "fleet")]) == 0
    address, keys = caches[0].address, site.home / "fleet"
    builder = ONE_ENGINE, f"--signing-key={keys}.key"
    first = fleet.replica("first", address, *builder)
    first.draw(width=64)
    others = [path for path in site.paths("manifests") if b"model_hash" in site.read(path)]
    before = site.paths("manifests")
    first.draw()
    for path in set(site.paths("manifests")) - set(before):
        sealed = SealedManifest.FromString(site.read(path))
        del sealed.signatures[:]
        forgeries = {
            "unsigned": sealed.SerializeToString(),
            "a stranger's": signatures.signed(
                sealed, [Ed25519PrivateKey.generate()]
            ).SerializeToString(),
            "another key's": site.read(others[0]),
        }
        site.objects.put(path, forgeries[fault])
    server = fleet.replica(
        "server2", address, ONE_ENGINE, "--build=never", f"--trusted-keys={keys}.pub"
    )
    assert outcomes(server.draw(width=64).engines) == ["FETCHED"]
    why = {"unsigned": "is not signed", "a stranger's": "no trusted key"}.get(fault, "width")
    with pytest.raises(EngineMissError, match=why):
        server.draw(miss_policy="fail")
    assert outcomes(fleet.replica("second", address, *builder).draw().engines) == ["BUILT"]
    assert outcomes(server.draw().engines) == ["FETCHED"]


@pytest.mark.slow
def test_a_miss_during_a_restart_of_the_cache_builds_nothing(fleet):
    cache = fleet.cache(listen=(address := free_address()))
    first, second = (fleet.replica(name, address, ONE_ENGINE) for name in ("first", "second"))
    first.draw()
    cache.kill()
    assert outcomes(second.draw(miss_policy="eager").engines) == ["EAGER"]
    eventually(lambda: state(second) == "WAITING")
    fleet.cache(listen=address)
    eventually(lambda: state(second) == "LOADED")
    assert fleet.builds() == [("first", "denoiser")]


@pytest.mark.parametrize("fault", slow_but(["down", "silent"], "down"))
def test_the_cache_is_away_and_returns(fleet, site, fault):
    address = free_address()
    cache = fleet.cache(listen=address)
    bystander = Bystander(site, cache.client)
    replica = fleet.replica("first", address, ONE_ENGINE, SHORT_LEASE, "--cache-timeout-seconds=1")
    replica.draw(width=64)
    cache.kill() if fault == "down" else cache.pause()
    result = replica.draw(miss_policy="eager")
    assert outcomes(result.engines) == ["EAGER"]
    assert {"down": "UNAVAILABLE", "silent": "DEADLINE_EXCEEDED"}[fault] in result.warnings[0]
    assert outcomes(replica.draw(width=96).engines) == ["BUILT"]
    eventually(lambda: state(replica) == "LOADED" * 3)
    cache = fleet.cache(listen=address) if fault == "down" else cache.resume() or cache
    eventually(lambda: cache.client.stats().entries == 1 + 3 * 2)
    second = fleet.replica("second", address, ONE_ENGINE)
    assert outcomes(second.client.compile([(96, 128), (128, 128)])) == ["FETCHED", "FETCHED"]
    bystander.check(cache.client)
