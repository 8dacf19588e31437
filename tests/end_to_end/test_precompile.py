"""The deploy gate's verdicts. deploy/test_gate.py runs it with the real compiler."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import write_fine_tune
from tests.support.pictures import outcomes
from tests.support.servers import eventually, free_address

pytestmark = pytest.mark.parametrize("site", ["disk"], indirect=True)
ONE_ENGINE = "--components=denoiser"


def standings(report):
    return Counter(each["state"] for each in report["engines"])


def test_it_builds_what_the_config_warms_and_check_names_what_is_missing(fleet, tmp_path):
    cache, config = fleet.cache(), tmp_path / "warmkiln.toml"
    write_fine_tune(tmp_path / "tuned")
    config.write_text(
        'build = "never"\ntoken_file = "only-replicas-have-it"\n'
        'models = {demo = "demo", tuned = "./tuned"}\n'
        'warmup = ["demo:64x64@1+2", "tuned:64x64"]'
    )
    status, report, _ = fleet.precompile(cache.address, f"--config={config}", "--check")
    assert (status, report["ok"], standings(report)) == (1, False, {"missing": 6})
    assert not fleet.builds()

    status, report, _ = fleet.precompile(cache.address, f"--config={config}", "--pin")
    assert (status, report["ok"], standings(report)) == (0, True, {"built": 4, "rebound": 2})
    entries = list(cache.client.entries())
    assert {each.key_digest for each in entries if each.pinned} == {
        digest for each in report["engines"] for digest in each["pinned"]
    }
    assert [each.pinned for each in entries] == [True] * (6 + 4)

    cache.client.pin((gone := report["engines"][3])["key"], False)
    cache.client.remove(gone["key"])
    status, report, log = fleet.precompile(cache.address, f"--config={config}", "--check")
    assert (status, standings(report)) == (1, {"cached": 5, "missing": 1})
    assert report["engines"][3]["mismatch"] == ["batch"]
    assert gone["component"] in report["error"]
    assert report["error"] in log
    assert len(fleet.builds()) == 4

    replica = fleet.replica("new", cache.address, "--build=never")
    assert (
        outcomes(replica.draw(width=64, height=64, miss_policy="fail").engines) == ["FETCHED"] * 2
    )


def test_a_failed_build_fails_it(fleet):
    status, report, _ = fleet.precompile(fleet.cache().address, "--size=64x64", failure="no luck")
    assert (status, standings(report)) == (1, {"failed": 2})
    assert "no luck" in report["error"]


def test_an_engine_that_the_cache_does_not_take_fails_it(fleet):
    cache = fleet.cache("--max-size=64KiB")
    flags = ONE_ENGINE, "--build-lease-seconds=1"
    status, report, _ = fleet.precompile(cache.address, *flags, flavour=bytes(100_000))
    assert (status, standings(report), len(fleet.builds())) == (1, {"missing": 1}, 1)
    assert "max_size" in report["error"]


def test_a_cache_that_is_down_or_only_readable_fails_it_before_any_build(fleet, tmp_path):
    status, report, _ = fleet.precompile(free_address())
    assert (status, "cannot reach" in report["error"]) == (1, True)
    for right in ("read", "write"):
        (tmp_path / right).write_text(f"{right}-0123456789abcdef")
    cache = fleet.cache(
        *(f"--{right}-token-file={tmp_path / right}" for right in ("read", "write"))
    )
    status, report, _ = fleet.precompile(cache.address, f"--cache-token-file={tmp_path / 'read'}")
    assert (status, "write" in report["error"], fleet.builds()) == (1, True, [])


@pytest.mark.parametrize("returns", [True, False])
def test_the_cache_goes_down_during_a_build(fleet, returns):
    cache = fleet.cache(listen=(address := free_address()))
    fleet.hold("gate")
    with ThreadPoolExecutor(1) as thread:
        wait = f"--build-lease-seconds={60 if returns else 1}"
        gate = thread.submit(fleet.precompile, address, ONE_ENGINE, wait)
        try:
            eventually(fleet.builds)
            cache.kill()
        finally:
            fleet.hold()
        if returns:
            fleet.cache(listen=address)
        status, report, _ = gate.result()
    assert (status, report["ok"], len(fleet.builds())) == (int(not returns), returns, 1)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--size=65x64", "--size 65x64 of demo"),
        ("--backend=eager", "no engine would be used"),
        ("--model=photo=/no/such/folder", "photo"),
    ],
)
def test_settings_that_give_no_engines_fail_it(fleet, flag, cause):
    status, report, _ = fleet.precompile(fleet.cache().address, flag)
    assert (status, report["engines"], fleet.builds()) == (1, [], [])
    assert cause in report["error"]
