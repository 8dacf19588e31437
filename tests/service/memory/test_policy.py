"""The placement and eviction policies, on devices that exist only as numbers."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError
from warmkiln_service.config.memory import BudgetSettings, OffloadSettings
from warmkiln_service.memory.blocks import Block
from warmkiln_service.memory.eviction import Item, Occupant, to_evict, usage
from warmkiln_service.memory.limits import MemoryLimits, cgroup_memory, limits_for
from warmkiln_service.memory.policy import Piece, place

STRATEGIES = "auto", "balanced", "balanced_low_0", "sequential"
NAMES = "unet", "text_encoder", "vae"


def block(path, size, staying=0, narrow=False):
    stored = size // 4 if narrow else size
    return Block((path,), {f"{path}.bias": staying}, {path: size}, size, stored)


def even(name, count, size=10):
    return Piece((name,), tuple(block(f"layers.{at}", size) for at in range(count)))


def on_gpus(*budgets, ram=1000):
    named = {f"cuda:{at}": budget for at, budget in enumerate(budgets)}
    return MemoryLimits("cuda:0", named | {"cpu": ram}, budgets[0] // 5, budgets[0] * 7 // 10)


@st.composite
def models(draw):
    sizes = st.lists(st.tuples(st.integers(4, 100), st.integers(0, 2)), min_size=1, max_size=12)
    return [
        Piece((name,), tuple(block(f"b{at}", *s, narrow) for at, s in enumerate(draw(sizes))))
        for name, narrow in zip(NAMES, draw(st.lists(st.booleans(), min_size=1)), strict=False)
    ]


@st.composite
def machines(draw):
    gpus = draw(st.lists(st.integers(50, 2000), max_size=4))
    budgets = {f"cuda:{at}": size for at, size in enumerate(gpus)}
    budgets["cpu"] = draw(st.integers(50, 2000))
    device = next(iter(budgets))
    high = draw(st.integers(0, budgets[device]))
    return MemoryLimits(device, budgets, draw(st.integers(0, high)), high)


def placed_or_refused(pieces, offloading, limits):
    try:
        placements = place(pieces, offloading, limits)
    except FailedPreconditionError:
        # Only if streaming all of it might not fit either.
        blocks = [each for piece in pieces for each in piece.blocks]
        least = sum(b.staying_size for b in blocks) + 2 * max(b.window for b in blocks)
        assert least > limits.budget
        return []
    for piece, placement in zip(pieces, placements, strict=True):
        assert tuple(placement.places) == piece.blocks
        assert {*placement.places.values()} <= {*limits.budgets, "disk"}
    in_ram = sum(each.as_stored for placement in placements for each in placement.in_ram)
    assert in_ram <= (0 if limits.device == "cpu" else limits.budgets["cpu"])
    return placements


@given(models(), machines(), st.sampled_from(STRATEGIES))
def test_a_device_map_places_each_block_once_within_every_budget(pieces, limits, strategy):
    placements = placed_or_refused(pieces, OffloadSettings(device_map=strategy), limits)
    used = sum((each.footprint for each in placements), Counter())
    used[limits.device] += max((each.window for each in placements), default=0)
    assert all(size <= limits.budgets[device] for device, size in used.items())


@given(models(), machines(), st.sampled_from(["balanced", "group", "sequential"]))
def test_an_offloaded_component_runs_within_the_budget(pieces, limits, mode):
    for each in placed_or_refused(pieces, OffloadSettings(offload=mode), limits):
        assert each.footprint.keys() == {limits.device}
        assert each.footprint[limits.device] + each.window <= limits.budget
        if {*each.places.values()} != {"disk"}:
            assert mode == "balanced"
            assert each.footprint[limits.device] + each.window <= limits.high


@pytest.mark.parametrize(
    ("strategy", "blocks", "expected"),
    [
        ("sequential", 30, {"cuda:0": 30}),
        ("balanced", 30, {"cuda:0": 11, "cuda:1": 11, "cuda:2": 8}),
        ("auto", 30, {"cuda:0": 11, "cuda:1": 11, "cuda:2": 8}),
        ("balanced_low_0", 30, {"cuda:1": 16, "cuda:2": 14}),
        ("balanced_low_0", 110, {"cuda:0": 10, "cuda:1": 50, "cuda:2": 50}),
        ("sequential", 150, {"cuda:0": 33, "cuda:1": 50, "cuda:2": 50, "disk": 17}),
    ],
)
def test_each_strategy_spreads_in_its_own_way(strategy, blocks, expected):
    limits = on_gpus(500, 500, 500, ram=100)
    (placement,) = place([even("unet", blocks)], OffloadSettings(device_map=strategy), limits)
    assert Counter(placement.places.values()) == expected
    assert len(placement.in_ram) == min(10, expected.get("disk", 0))


def test_balanced_fills_the_high_watermark_and_then_ram_and_then_the_disk():
    pieces = [even("unet", 20), even("vae", 2), even("text_encoder", 1)]
    offloading = OffloadSettings(
        offload="balanced", never_offload="vae", always_offload="text_encoder"
    )
    unet, vae, text = place(pieces, offloading, on_gpus(100, ram=50))
    assert [each.lifetime for each in (unet, vae, text)] == ["cached", "kept", "brief"]
    assert Counter(unet.places.values()) == {"cuda:0": 3, "disk": 17}  # 70, less 20 and a window
    assert (unet.prefetch, vae.in_ram, text.in_ram) == (True, frozenset(), frozenset())
    assert [unet.places[each] for each in unet.in_ram] == ["disk"] * 5


def test_a_written_map_is_followed_by_its_longest_names():
    written = {"unet": {"layers": {"0": "disk", "1": "cpu", "2": 1}}, "": "cuda"}
    unet, vae = place(
        [even("unet", 4), even("vae", 1)], OffloadSettings(device_map=written), on_gpus(99, 99)
    )
    assert list(unet.places.values()) == ["disk", "disk", "cuda:1", "cuda:0"]
    assert [each.paths for each in unet.in_ram] == [("layers.1",)]
    assert (unet.room, vae.room) == (0, 99)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("unet.layer=0", "has 'unet.layer', which is no module to place; did you mean 'unet.lay"),
        ("unet=0,unet.layers.0.inner=cpu", "unet.layers.0 cannot be split"),
        ("unet.layers.0=0", "leaves out unet.layers.1"),
        ("unet=cuda:3", "has cuda:3, which this server does not use"),
        ("unet=1", "needs .* on cuda:1, whose budget is"),
        ("unet=0,unet.head=disk", "parts unet.table and unet.head, whose weights are tied"),
    ],
)
def test_a_bad_map_is_refused(written, message):
    tied = Block(("table", "head"), {}, {"table.weight": 10}, 10, 10)
    piece = Piece(("unet",), (*even("unet", 3).blocks, tied))
    with pytest.raises(FailedPreconditionError, match=message):
        place([piece], OffloadSettings(device_map=written), on_gpus(100, 20))


ITEMS = st.frozensets(
    st.integers(0, 15).map(lambda n: Item(n, "cpu" if n % 3 == 0 else "cuda:0", 1 + 7 * n)),
    max_size=5,
)
OCCUPANTS = st.builds(Occupant, ITEMS, st.sampled_from(["kept", "cached"]), st.booleans())


@given(
    st.lists(OCCUPANTS, max_size=8), ITEMS, st.integers(0, 100), st.integers(0, 600), st.booleans()
)
def test_room_is_made_whenever_it_can_be_and_never_from_what_is_held(
    occupants, coming, working, budget, watermarks
):
    limits = on_gpus(budget, ram=200)

    def fits(staying):
        used = usage([coming, *(each.items for each in staying)])
        return used["cuda:0"] + working <= budget and used["cpu"] <= 200

    leaving = to_evict(occupants, coming, limits, working, watermarks)
    assert (leaving is not None) == fits(each for each in occupants if each.is_held)
    if leaving is not None:
        assert not any(occupants[at].is_held for at in leaving)
        assert fits(each for at, each in enumerate(occupants) if at not in leaving)
        assert watermarks or bool(leaving) != fits(occupants)


@pytest.mark.parametrize(
    ("size", "watermarks", "leaving"),
    [(20, True, []), (21, True, [0, 2, 3]), (50, False, []), (51, False, [0])],
)
def test_past_the_high_watermark_others_leave_down_to_the_low_one(size, watermarks, leaving):
    lifetimes = "cached", "kept", "cached", "cached", "cached"
    five = [
        Occupant(frozenset([Item(at, "cuda:0", 10)]), s, False) for at, s in enumerate(lifetimes)
    ]
    coming = frozenset([Item("new", "cuda:0", size)])
    assert to_evict(five, coming, on_gpus(100), 0, watermarks) == leaving


FREE = {"cpu": 100_000, "cuda:0": 10_000, "cuda:1": 10_000, "cuda:2": 10_000}


def test_budgets_are_fractions_or_sizes():
    usual = limits_for(BudgetSettings(), "cuda:1", FREE)
    assert list(usual.budgets.items()) == [
        *(("cuda:1", 9000), ("cuda:0", 9000), ("cuda:2", 9000), ("cpu", 90_000))
    ]
    assert (usual.low, usual.high) == (1800, 6300)
    asked = {"memory_budget": "50%", "max_memory": "2=8kB,cpu=1", "high_watermark": "4kB"}
    assert limits_for(BudgetSettings(**asked, low_watermark=0), "cuda:1", FREE) == MemoryLimits(
        "cuda:1", {"cuda:1": 5000, "cuda:2": 8000, "cpu": 100_000}, 0, 4000
    )


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"low_watermark": 0.8}, "low_watermark is 7.20 kB, high_watermark 6.30 kB"),
        ({"high_watermark": "1GiB"}, "each must be at most the next"),
        ({"max_memory": "cuda:7=1GiB"}, "has cuda:7, which this server does not use"),
        ({"max_memory": "0=1GiB", "memory_budget": 0.5}, "both set cuda:0"),
    ],
)
def test_budgets_that_cannot_hold_are_refused(asked, message):
    with pytest.raises(InvalidArgumentError, match=message):
        limits_for(BudgetSettings(**asked), "cuda:0", FREE)


@pytest.mark.parametrize(
    ("membership", "files", "size"),
    [
        ("0::/", {"memory.max": "max\n"}, None),
        ("0::/pod/box", {"pod/memory.max": "4096\n", "pod/box/memory.max": "8192\n"}, 4096),
        ("0::/the/hosts/path", {"memory.max": "8192\n", "memory.high": "2048\n"}, 2048),
        ("2:cpu:/\n3:memory:/box", {"memory/memory.limit_in_bytes": "1024\n"}, 1024),
    ],
)
def test_the_tightest_cgroup_limit_is_found(tmp_path, membership, files, size):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_memory(tmp_path) == size
