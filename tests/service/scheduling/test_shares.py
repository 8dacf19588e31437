"""Places and the device's time, by weight."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmkiln_service.config.callers import Caller, CallerSettings
from warmkiln_service.scheduling.policy import Candidate, Standing, next_fair_batch
from warmkiln_service.scheduling.shares import VirtualTimes, may_take
from warmkiln_service.serving.generation.slots import Slots
from warmkiln_service.serving.generation.usage import HourlyUse

WEIGHTS = st.dictionaries(st.sampled_from("abcde"), st.floats(0.5, 8), min_size=2)


def filled(names, weights, places):
    held = Counter()
    for name in names:
        while may_take(name, held, weights, places):
            held[name] += 1
    return held


@given(WEIGHTS, st.integers(2, 400))
def test_one_caller_borrows_most_places_and_never_the_last(weights, places):
    first, *others = weights
    if weights[first] / sum(weights.values()) * places <= places - 1:
        held = filled([first], weights, places)
        assert 0.75 * places - 1 <= held[first] < places
        assert all(may_take(each, held, weights, places) for each in others)
    assert filled(weights, weights, places).total() == places


@pytest.mark.parametrize(("weights", "name"), [({}, ""), ({"a": 2}, "a")])
def test_a_caller_with_no_rival_has_every_place(weights, name):
    assert filled([name], weights, 80) == {name: 80}


def test_places_go_back_to_their_owner_as_the_borrowers_requests_end():
    weights = {"a": 1, "b": 1}
    held = filled("ab", weights, 80)
    assert held == {"a": 60, "b": 20}
    for _ in range(100):
        held["a"] -= 1
        for name in "ab":
            held[name] += may_take(name, held, weights, 80)
    assert held == {"a": 40, "b": 40}


def test_an_idle_caller_saves_nothing_up_and_keeps_its_debt():
    times = VirtualTimes()
    times.set_busy({"a"})
    times.charge("a", 1, 100)
    times.set_busy({"a", "b"})
    assert times["b"] == 100
    times.charge("b", 2, 10)
    times.set_busy({"a"})
    times.set_busy({"a", "b"})
    assert (times["a"], times["b"]) == (100, 105)


def steppers(caller, numbers, **fields):
    usual = {"alone": 1.0, "batch_key": "key", "together": {2: 1.5, 4: 2.5, 8: 4.0}}
    return [Candidate(n, caller=caller, **usual | fields) for n in numbers]


@given(WEIGHTS, st.lists(st.integers(1, 12), min_size=5, max_size=5))
def test_time_follows_the_weights_however_many_requests_each_has(weights, counts):
    numbers = iter(range(100))
    each_has = zip(weights, counts, strict=False)
    candidates = [
        c for name, n in each_has for c in steppers(name, [next(numbers) for _ in range(n)])
    ]
    used = dict.fromkeys(weights, 0.0)
    for _ in range(400):
        standings = {name: Standing(used[name] / w, w) for name, w in weights.items()}
        batch = next_fair_batch(candidates, 0, standings)
        for number in batch.requests:
            seconds = candidates[0].together.get(batch.size, 1)
            used[candidates[number].caller] += seconds / len(batch.requests)
    total = sum(used.values()) / sum(weights.values())
    assert used == pytest.approx({name: total * w for name, w in weights.items()}, rel=0.1, abs=4)


def test_a_lone_request_is_not_slowed_to_the_pace_of_anothers_batch():
    standings = {"few": Standing(0, 1), "many": Standing(0.1, 1)}
    candidates = [*steppers("many", range(8)), *steppers("few", [8])]
    assert next_fair_batch(candidates, 0, standings).requests == (8, 0)
    between_steps = [*candidates[:8], *steppers("few", [8], is_waiting=False)]
    assert next_fair_batch(between_steps, 0, standings) is None


def test_callers_with_one_request_each_share_a_batch():
    candidates = [c for n, name in enumerate("abcd") for c in steppers(name, [n])]
    assert next_fair_batch(candidates, 0, dict.fromkeys("abcd", Standing(0, 1))).size == 4


def test_one_slot_goes_round_by_weight_and_a_caller_who_left_keeps_none():
    weights, order = {"a": 3, "b": 1}, []

    async def run():
        slots = Slots(1, lambda: weights, times := VirtualTimes())

        async def request(name):
            await slots.acquire(name)
            await asyncio.sleep(0)
            order.append(name)
            times.charge(name, weights[name], 1)
            slots.release(name)

        tasks = [asyncio.create_task(request(name)) for name in "b" * 30 + "a" * 30]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.wait(tasks)
        return slots.held

    assert not asyncio.run(run())
    assert (len(order), Counter(order[:32])) == (59, {"a": 24, "b": 8})


def test_an_hours_use_is_refused_until_enough_of_it_is_an_hour_old():
    now = [0]
    use = HourlyUse(lambda: now[0])
    caller = Caller("a", CallerSettings(token_file="a", device_seconds_per_hour=10))
    for now[0], seconds in ((0, 1), (600, 4), (1200, 4)):
        use.add(caller, seconds)
    assert not use.refusal(caller)
    use.add(caller, 3)
    assert use.refusal(caller).retry_after == 3010
    now[0] += 3010
    assert not use.refusal(caller)
