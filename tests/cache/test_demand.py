"""The cache's counts of demand."""

import hashlib
import math
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.servers import eventually
from warmkiln import InvalidArgumentError, cli
from warmkiln.manifests import key_digest
from warmkiln.v1.cache_pb2 import Demand, DemandRecord
from warmkiln_cache import maintenance
from warmkiln_cache.demand_table import MAX_BYTES, MAX_KINDS, DemandTable

DAY, PLAN = 24 * 3600, {"name": "plan"}
on_disk = pytest.mark.parametrize("site", ["disk"], indirect=True)


def kind(width, model="demo", **more):
    return {"model": model, "shape": {"width": width, "height": 64, "batch_size": 1}, **more}


def counts(demand):
    return [(each.kind.shape.width, round(each.hits), round(each.misses)) for each in demand]


def stored(record):
    return hashlib.sha256(data := record.SerializeToString()).digest() + data


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 9))), st.integers(0, 20))
def test_counts_add_up_however_they_are_split(reports, cut):
    demand = [Demand(kind=kind(width), hits=hits) for width, hits in reports]
    listed = DemandTable(demand[:cut]).then(DemandTable(demand[cut:])).messages()
    totals = {width: sum(n for w, n in reports if w == width) for width, _ in reports}
    assert {each.kind.shape.width: each.hits for each in listed} == totals
    assert [each.hits for each in listed] == sorted(totals.values(), reverse=True)


def test_a_sweep_pushes_out_no_kind_that_came_twice_and_a_new_one_still_gets_in():
    table = DemandTable(Demand(kind=kind(width, "real"), hits=2) for width in range(1000))
    for width in range(20_000):
        table.extend([Demand(kind=kind(width), misses=1)])
        if width > 10_000 and width % 400 == 0:
            table.extend([Demand(kind=kind(1, "new"), hits=1)])
        assert len(table) <= MAX_KINDS
    new, *real = table.messages()[:1001]
    assert (new.kind.model, new.hits) == ("new", 24)
    assert {each.kind.model for each in real} == {"real"}


def test_long_names_cannot_make_the_record_too_large():
    table = DemandTable(Demand(kind=kind(w, "x" * 4000), hits=w) for w in range(1, 1000))
    assert DemandRecord(demand=table.messages()).ByteSize() <= MAX_BYTES
    assert table.messages()[0].hits == 999


def test_counts_decay_and_then_go():
    table = DemandTable([Demand(kind=kind(8), hits=8, unbuilt_misses=8, wanted_plans=[bytes(32)])])
    assert table.then(DemandTable(), 7200).messages()[0].unbuilt_misses == 2
    (older,) = table.then(DemandTable(), 4 * DAY).messages()
    assert (older.hits, older.unbuilt_misses, older.wanted_plans) == (2, 0, [])
    assert not table.then(DemandTable(), 60 * DAY)


@on_disk
def test_it_outlasts_a_restart_and_says_what_is_cached(site):
    plans = [bytes.fromhex(key_digest(PLAN))]
    wanted = Demand(kind=kind(8), misses=2, unbuilt_misses=2, plans=plans, wanted_plans=plans)
    with site.cache() as cache:
        cache.report_demand([wanted, Demand(kind=kind(16), hits=5)])
    with site.cache() as cache:
        cache.report_demand([wanted])
        assert counts(cache.demand()) == [(16, 5, 0), (8, 0, 4)]
        (missed,) = cache.demand(wanted_only=True)
        assert (round(missed.unbuilt_misses), missed.wanted_plans) == (4, plans)
        assert not cache.demand()[1].cached
        cache.publish(PLAN, [])
        assert (cache.demand(wanted_only=True), cache.demand()[1].cached) == ([], True)


@pytest.mark.parametrize("site", ["s3"], indirect=True)
@pytest.mark.slow
def test_servers_on_one_bucket_add_to_one_record(site, monkeypatch):
    monkeypatch.setattr(maintenance, "_DEMAND_SECONDS", 0.01)
    with site.cache("first") as first, site.cache("second") as second:
        for cache in (first, second) * 20:
            cache.report_demand([Demand(kind=kind(8), hits=1)])
        eventually(lambda: counts(first.demand()) == counts(second.demand()) == [(8, 40, 0)], 30)


@on_disk
@pytest.mark.parametrize("damage", [lambda d: d[:-1], lambda d: d[::-1], lambda d: b""])
def test_a_damaged_record_is_dropped_and_costs_no_entry(site, damage):
    with site.cache() as cache:
        hit = cache.publish(PLAN, [site.file(100)])
        cache.report_demand([Demand(kind=kind(8), hits=1)])
    site.objects.put("demand", damage(site.read("demand")))
    with site.cache() as cache:
        assert (cache.demand(), cache.lookup(PLAN)) == ([], hit)
        cache.report_demand([Demand(kind=kind(16), hits=1)])
    with site.cache() as cache:
        assert counts(cache.demand()) == [(16, 1, 0)]


@on_disk
def test_a_later_releases_record_is_left_as_it_is(site):
    with site.cache() as cache:
        site.objects.put("demand", later := stored(DemandRecord(format_version=2)))
        cache.report_demand([Demand(kind=kind(8), hits=1)])
        assert counts(cache.demand()) == [(8, 1, 0)]
    assert site.read("demand") == later


@on_disk
def test_a_bad_report_is_refused_whole_by_its_field(site):
    bad = [
        *(("hits", each) for each in (math.nan, math.inf, -1, 1e7)),
        *(("plans", each) for each in ([b"short"], [bytes(32)] * 17)),
        ("kind", kind(8, "x" * 5000)),
    ]
    with site.cache() as cache:
        for name, value in bad:
            with pytest.raises(InvalidArgumentError) as caught:
                cache.report_demand([Demand(kind=kind(8), hits=1), Demand(**{name: value})])
            assert caught.value.field == f"demand[1].{name}"
        assert cache.demand() == []


@on_disk
def test_the_command_prints_shares_and_a_warm_up_list(site, capsys):
    name = 'my "mix"\x1b[2J'
    with site.cache() as cache:
        assert cli.main(["shapes", f"--cache={cache.address}", "--toml"]) == 1
        cache.publish(PLAN, [])
        usual = Demand(kind=kind(8), hits=27, misses=3, plans=[bytes.fromhex(key_digest(PLAN))])
        other = Demand(kind=kind(16, name, task="inpaint", controlnets=["depth"]), misses=10)
        cache.report_demand([other, usual])
        assert cli.main(["shapes", f"--cache={cache.address}"]) == 0
    _, first, second = (" ".join(each.split()) for each in capsys.readouterr().out.splitlines())
    assert first == "demo 8x64, batch 1 30.0 75.0% 90% yes"
    assert second == f"{name!r} 16x64, batch 1 inpaint, ControlNet depth 10.0 25.0% 0% no"
    assert cli.main(["shapes", f"--data-dir={site.data_dir}", "--toml", f"--model={name}"]) == 0
    written = tomllib.loads(capsys.readouterr().out)
    assert written == {
        "warmup": [{"kinds": [kind(16, name, task="inpaint", controlnets=["depth"])]}]
    }
