"""The chooser on flat records, with no model, cache or server."""

import itertools
import random
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmkiln_service.engines.choosing import chooser
from warmkiln_service.engines.choosing.records import (
    Comparison,
    Facts,
    Loras,
    Need,
    Rules,
    Variant,
)
from warmkiln_service.pipeline.shape import WIDEST_PROFILE, Profile, Shape

AFTER = 3  # exact_after_requests


def shape(side, batch=1, frames=0):
    return Shape(side, side, batch, True, 77, frames=frames)


def exact(name, side=64, batch=1, work="unet", backend="a", **more):
    point = shape(side, batch)
    precision = "bf16" if more.get("is_narrow") else "fp32"
    shapes = Profile(point, point, point)
    return Variant(name, (work, backend, precision), backend, precision, shapes, **more)


def ranged(name, least, best, most, batch=1, **more):
    shapes = Profile(shape(least), shape(best), shape(most, batch))
    return replace(exact(name, **more), shapes=shapes)


def free(name, **more):
    return replace(exact(name, work=name, **more), shapes=WIDEST_PROFILE)


UNET = (exact("exact"),)
PRECISIONS = exact("fp32"), exact("bf16", is_narrow=True)
BACKENDS = exact("on a"), exact("on b", backend="b")
BLOCKS = free("plain"), free("factors", takes_factors=True)
VAE = free("any"), exact("one size", work="vae")
PROFILES = ranged("32:48:96", 32, 48, 96), ranged("32:96:96", 32, 96, 96), ranged("far", 8, 16, 32)
ROOM = frozenset(["fp32"])


@dataclass
class World:
    """It answers the chooser's questions, and notes them."""

    loaded: tuple = ()
    cached: tuple = ()  # these are the names of engines
    winners: tuple = ()
    unbuildable: tuple = ()
    earlier: int = 0
    may_build: bool = True
    asked: list = field(default_factory=list)

    def decide(self, *needs):
        rules = Rules(self.may_build, AFTER)
        return self._answering(lambda facts: chooser.for_request(needs, facts, rules), needs)

    def prepare(self, need):
        return self._answering(lambda facts: chooser.ahead_of_requests(need, facts), [need])

    def _answering(self, ask, needs):
        own = {each.engine: each for need in needs for each in need.variants}
        known = {each.engine: each for each in PROFILES} | own
        loaded = [known[each] if isinstance(each, str) else each for each in self.loaded]
        cached, winners = {}, {}
        facts = Facts(loaded, cached, winners, self.unbuildable, dict.fromkeys(own, self.earlier))
        while isinstance(answer := ask(facts), Variant | Comparison):
            if isinstance(answer, Variant):
                assert answer.engine not in cached
                cached[answer.engine] = answer.engine in self.cached
                self.asked.append(answer.engine)
            else:
                assert answer not in winners
                won = (each for each in answer.variants if each.engine in self.winners)
                winners[answer] = next(won, None)
        return answer


def summary(decision):
    """What runs now, or else what is missed; then what is built or timed behind."""
    now = decision.use.engine if decision.use else f"miss {decision.variant.engine}"
    behind = [f"build {each.engine}" for each in decision.build]
    return ", ".join([now, *behind, *(f"time {each.field}" for each in decision.time)])


@pytest.mark.parametrize(
    ("variants", "world", "expected"),
    [
        (UNET, World(), "miss exact"),
        (UNET, World(cached=["exact"]), "exact"),
        (UNET, World(loaded=["32:48:96"], cached=["exact"]), "exact"),
        (UNET, World(loaded=["32:96:96", "32:48:96", "far"]), "32:48:96"),
        (UNET, World(loaded=["far"]), "miss exact"),
        (UNET, World(loaded=[ranged("other weights", 32, 64, 96, work="other")]), "miss exact"),
        (UNET, World(loaded=["32:48:96"], earlier=AFTER - 2), "32:48:96"),
        (UNET, World(loaded=["32:48:96"], earlier=AFTER - 1), "32:48:96, build exact"),
        (UNET, World(loaded=["32:48:96"], earlier=9, may_build=False), "32:48:96"),
        (VAE, World(), "miss any"),
        (VAE, World(loaded=["any"], cached=["one size"]), "any"),
        (VAE, World(loaded=["any"], earlier=AFTER - 1), "any, build one size"),
        (VAE, World(loaded=["any", "one size"], earlier=9), "one size"),
        (PRECISIONS, World(), "miss fp32, time precision"),
        (PRECISIONS, World(loaded=["bf16"], cached=["fp32"], may_build=False), "fp32"),
        (PRECISIONS, World(unbuildable=["fp32"]), "miss fp32"),
        (PRECISIONS, World(winners=["fp32"], loaded=["bf16"]), "miss fp32"),
        (PRECISIONS, World(winners=["bf16"], cached=["fp32"]), "miss bf16"),
        (PRECISIONS, World(winners=["bf16"], loaded=["fp32"]), "fp32, build bf16"),
        (PRECISIONS, World(winners=["bf16"], loaded=["fp32"], may_build=False), "fp32"),
        (PRECISIONS, World(winners=["bf16"], loaded=["fp32"], cached=["bf16"]), "bf16"),
        (PRECISIONS, World(winners=["bf16"], loaded=["32:48:96"]), "miss bf16"),
        (BACKENDS, World(), "miss on a, time backend"),
        (BACKENDS, World(unbuildable=["on a"]), "miss on b, time backend"),
        (BACKENDS, World(loaded=["on b"]), "on b, time backend"),
        (BACKENDS, World(loaded=["on b"], may_build=False), "on b"),
        (BACKENDS, World(loaded=["32:48:96"]), "32:48:96"),
        (BACKENDS, World(winners=["on b"], loaded=["on a"], cached=["on b"]), "on b"),
        (BACKENDS, World(winners=["on b"], cached=["on a"]), "miss on b"),
        (BLOCKS, World(loaded=["factors"]), "miss plain"),
    ],
)
def test_one_call(variants, world, expected):
    (decision,) = world.decide(Need(variants, shape(64)))
    assert summary(decision) == expected


@pytest.mark.parametrize(
    ("loras", "world", "expected"),
    [
        (Loras(room_at=ROOM), World(loaded=["plain"], cached=["factors"]), "factors"),
        (Loras(room_at=ROOM), World(loaded=["plain"]), "plain"),
        (Loras(), World(loaded=["plain"]), "plain, build factors"),
        (Loras(), World(loaded=["plain"], may_build=False), "plain"),
        (Loras(room_at=ROOM, requests=AFTER - 1), World(loaded=["plain", "factors"]), "factors"),
        (Loras(room_at=ROOM, requests=AFTER), World(loaded=["plain", "factors"]), "plain"),
        (Loras(requests=AFTER), World(loaded=["plain", "factors"]), "factors"),
        (Loras(can_merge=False), World(loaded=["plain"]), "miss factors"),
        (Loras(can_be_factors=False), World(loaded=["factors"]), "miss plain"),
    ],
)
def test_loras(loras, world, expected):
    (decision,) = world.decide(Need(BLOCKS, shape(64), loras=loras))
    assert summary(decision) == expected


def test_a_profile_that_serves_both_passes_comes_before_nearer_ones():
    loaded = ranged("small", 32, 32, 48), ranged("large", 56, 64, 64), ranged("wide", 24, 96, 96)
    first, second = (Need((exact(f"at {side}", side),), shape(side)) for side in (32, 64))
    alone = [summary(*World(loaded).decide(each)) for each in (first, second)]
    assert alone == ["small", "large"]
    assert list(map(summary, World(loaded).decide(first, second))) == ["wide", "wide"]


def test_a_profile_must_take_the_tensors_and_the_frames_too():
    world = World([replace(PROFILES[0], sides=(range(1, 3), range(4, 13)))])
    assert summary(*world.decide(Need(UNET, shape(64), sides=(2, 12)))) == "32:48:96"
    assert summary(*world.decide(Need(UNET, shape(64), sides=(2, 13)))) == "miss exact"
    assert summary(*world.decide(Need(UNET, shape(64, frames=9), sides=(2, 12)))) == "miss exact"


BOTH = *BACKENDS, *(exact(f"bf16 on {each}", backend=each, is_narrow=True) for each in "ab")


@pytest.mark.parametrize(
    ("variants", "loras", "winners", "possible", "undecided"),
    [
        (UNET, None, [], ["exact"], None),
        (VAE, None, [], ["any"], None),
        (BLOCKS, None, [], ["plain"], None),
        (BLOCKS, Loras(can_merge=False), [], ["factors"], None),
        (UNET, Loras(can_merge=False), [], ["exact"], None),
        (BOTH, None, [], ["on a", "on b", "bf16 on a", "bf16 on b"], "precision"),
        (BOTH, None, ["on b"], ["on b", "bf16 on a", "bf16 on b"], "precision"),
        (BOTH[:3], None, ["bf16 on a"], ["bf16 on a"], None),
        (BACKENDS, None, [], ["on a", "on b"], "backend"),
        (BACKENDS, None, ["on b"], ["on b"], None),
    ],
)
def test_ahead_of_requests(variants, loras, winners, possible, undecided):
    world = World(winners=winners)
    prepared = world.prepare(Need(variants, shape(64), loras=loras))
    assert [each.engine for each in prepared.possible] == possible
    assert prepared.variant is prepared.possible[0]
    assert (prepared.undecided and prepared.undecided.field) == undecided
    assert prepared.exact is (VAE[1] if variants is VAE else None)
    assert world.asked == []


@pytest.mark.parametrize(
    ("own", "loaded", "has_loras", "expected"),
    [
        (UNET, [exact("two", batch=2), exact("other size", 96, 2)], False, {2: "two"}),
        (UNET, [exact("other weights", batch=2, work="other")], False, {}),
        (UNET, [exact("3", batch=3), ranged("r", 32, 64, 96, 4)], False, {2: "r", 3: "3", 4: "r"}),
        (UNET, [exact("two", batch=2, copies_weights=True)], False, {2: "two"}),
        (UNET, [exact("two", batch=2, copies_weights=True)], True, {}),
        (BLOCKS[:1], BLOCKS, False, dict.fromkeys((2, 3, 4), "plain")),
        (BLOCKS[1:], BLOCKS[:1], True, {}),
    ],
)
def test_batches(own, loaded, has_loras, expected):
    chosen = chooser.for_batches(own, shape(64), loaded, has_loras, 4)
    assert {size: each.engine for size, each in chosen.items()} == expected


@st.composite
def situations(draw):
    """A request of one or two passes, on any mix of what a planner gives, in any state."""
    kind = draw(st.sampled_from(["unet", "blocks", "vae"]))
    backends = draw(st.sampled_from(["a", "ab"]))
    precisions = draw(st.sampled_from([[False], [False, True]]))
    any_loras = st.builds(
        Loras, st.booleans(), st.booleans(), st.sampled_from([ROOM, frozenset()]), st.integers(0, 4)
    )
    loras = draw(st.none() | any_loras)

    def forms(side, backend, is_narrow):
        how = {"backend": backend, "is_narrow": is_narrow}
        own = exact(f"{backend} {is_narrow} {side}", side, **how)
        if backend != "a" or kind == "unet":
            return [own]
        factored = free(f"factors {is_narrow}", takes_factors=True, **how)
        return [free(f"any {is_narrow}", **how), factored if kind == "blocks" else own]

    def need(side):
        pairs = itertools.product(precisions, backends)
        variants = (each for narrow, backend in pairs for each in forms(side, backend, narrow))
        return Need(tuple(variants), shape(side), part="denoiser", loras=loras)

    needs = list(map(need, draw(st.sampled_from([[64], [32, 64], [64, 128]]))))
    own = sorted({each.engine for need in needs for each in need.variants})
    some = st.lists(st.sampled_from(own), unique=True)
    profiles = st.lists(st.sampled_from([each.engine for each in PROFILES]), unique=True)
    world = World(
        loaded=draw(some) + draw(profiles),
        cached=draw(some),
        winners=draw(some),
        unbuildable=draw(some),
        earlier=draw(st.integers(0, AFTER)),
        may_build=draw(st.booleans()),
    )
    if kind == "blocks" and len(precisions) > 1:  # one timing holds for all of a component's shapes
        world.winners = [each for each in world.winners if each != "any True"] + ["any False"]
    return needs, world


@settings(max_examples=300)
@given(situations())
def test_a_decision_can_be_carried_out(situation):
    needs, world = situation
    for need, decision in zip(needs, world.decide(*needs), strict=True):
        ready = {*world.loaded, *world.cached}
        assert decision.variant in need.variants
        if use := decision.use:
            assert use.engine in ready
            assert use.shapes.covers(need.shape)
            assert use.work in {each.work for each in need.variants}
            assert use.takes_factors == decision.variant.takes_factors
            assert use.precision == decision.variant.precision
        else:
            assert decision.variant.engine not in ready
        assert all(e in need.variants and e.engine not in world.loaded for e in decision.build)
        assert world.may_build or not (decision.build or decision.time)
    assert not {*world.asked} & {*world.loaded}


@settings(max_examples=300)
@given(situations())
def test_all_passes_run_their_loras_in_one_way_that_can_hold_them(situation):
    needs, world = situation
    (takes_factors,) = {each.variant.takes_factors for each in world.decide(*needs)}
    loras = needs[0].loras
    if not (loras and loras.can_be_factors and any(e.takes_factors for e in needs[0].variants)):
        assert not takes_factors
    elif not loras.can_merge:
        assert takes_factors


@settings(max_examples=200)
@given(situations(), st.integers())
def test_the_order_in_which_engines_were_loaded_makes_no_difference(situation, seed):
    needs, world = situation
    shuffled = replace(world, loaded=random.Random(seed).sample(world.loaded, len(world.loaded)))
    assert list(map(summary, world.decide(*needs))) == list(map(summary, shuffled.decide(*needs)))


@settings(max_examples=200)
@given(situations())
def test_a_request_uses_what_was_prepared_for_it_and_starts_nothing(situation):
    needs, world = situation
    need = replace(needs[0], loras=None)
    world = World(winners=world.winners)
    while comparison := world.prepare(need).undecided:
        world.winners = [*world.winners, comparison.variants[-1].engine]
    engine = world.prepare(need).variant.engine
    (decision,) = World(cached=[engine], winners=world.winners).decide(need)
    assert summary(decision) == engine
