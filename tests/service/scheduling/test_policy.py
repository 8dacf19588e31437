"""The step scheduler, with no model and no clock."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmkiln_service.scheduling.policy import (
    Candidate,
    LatencyEstimate,
    ScheduledBatch,
    next_batch,
    owed_after,
)

ENGINES = {2: 1.5, 4: 2.0}


def steppers(count, together=ENGINES, **fields):
    return [
        Candidate(n, alone=1.0, batch_key="a", together=together, **fields) for n in range(count)
    ]


@pytest.mark.parametrize(
    ("count", "together", "expected"),
    [
        (1, ENGINES, ScheduledBatch((0,))),
        (2, ENGINES, ScheduledBatch((0, 1), 2)),
        (3, ENGINES, ScheduledBatch((0, 1, 2), 4)),  # padded: 2.0 for three beats 1.5 for two
        (3, {2: 1.2, 4: 2.0}, ScheduledBatch((0, 1), 2)),
        (6, ENGINES, ScheduledBatch((0, 1, 2, 3), 4)),
        (4, {}, ScheduledBatch((0,))),
        (4, {2: 2.0, 4: 3.9}, ScheduledBatch((0,))),  # loaded, and not faster
        (4, {2: 1.2, 4: None}, ScheduledBatch((0, 1, 2, 3), 4)),  # tried, to time it
        (2, {8: None}, ScheduledBatch((0,))),  # but not when it would be mostly padding
    ],
)
def test_a_batch_runs_only_on_a_loaded_engine_that_is_faster(count, together, expected):
    assert next_batch(steppers(count, together), 0) == expected


def test_an_engine_that_takes_every_size_is_never_padded():
    together = {2: 1.5, 3: 2.0, 4: None}
    assert next_batch(steppers(3, together), 0).size == 4
    assert next_batch(steppers(3, together, pads=False), 0).size == 3


def test_a_call_is_timed_alone_before_a_batch_is_compared_with_it():
    assert next_batch([replace(each, alone=None) for each in steppers(4)], 0) == ScheduledBatch(
        (0,)
    )


def test_requests_of_several_images_fill_a_batch_and_never_overfill_it():
    first, second, third = steppers(3, {4: 2.0})
    candidates = [replace(first, images=2, alone=1.5), replace(second, images=3), third]
    assert next_batch(candidates, 0) == ScheduledBatch((0, 2), 4)


def test_it_waits_for_a_request_between_steps_only_if_that_gains():
    first, second = steppers(2)
    away = replace(second, is_waiting=False)
    assert next_batch([first, away], 0) is None
    assert next_batch([first, replace(away, batch_key="b")], 0) == ScheduledBatch((0,))
    assert next_batch([replace(first, together={2: 2.0}), away], 0) == ScheduledBatch((0,))
    long, short = replace(first, seconds_left=100), replace(away, batch_key="b", alone=0.01)
    assert next_batch([long, short], 0) is None
    assert next_batch([long, short], 1) == ScheduledBatch((0,))


def test_a_controlnet_goes_first_only_if_its_request_can_then_join_a_faster_batch():
    (first,) = steppers(1)
    behind = Candidate(1, bound_for=frozenset("a"))
    assert next_batch([first, behind], 0) == ScheduledBatch((1,))
    assert next_batch([first, replace(behind, bound_for=frozenset("b"))], 0) == ScheduledBatch((0,))
    assert next_batch([replace(first, together={2: 2.0}), behind], 0) == ScheduledBatch((0,))


@pytest.mark.parametrize("cycle", ["-a", "--a", "ab", "abb", "-a-b", "-a-b-b"])
def test_requests_out_of_phase_fall_into_step(cycle):
    """A dash is a ControlNet's call, and the letters are DeepCache's full and shallow steps."""
    batch_keys = frozenset(cycle) - {"-"}

    def candidate(n, at, is_away):
        if is_away:
            last = (cycle + cycle[: at % len(cycle)]).rstrip("-")[-1]
            return Candidate(
                n, False, alone=1.0, batch_key=last, together=ENGINES, bound_for=batch_keys
            )
        if (call := cycle[at % len(cycle)]) == "-":
            return Candidate(n, bound_for=batch_keys)
        return Candidate(n, alone=1.0, batch_key=call, together=ENGINES)

    for lag in range(len(cycle)):
        places, away, owed, is_shared = [0, lag], set(), 0.0, []
        while len(is_shared) < 30:
            candidates = [candidate(n, at, n in away) for n, at in enumerate(places)]
            if len(away) == 2 or not (batch := next_batch(candidates, owed)):
                away.clear()
                continue
            if candidates[batch.requests[0]].batch_key:
                is_shared.append(bool(batch.size))
            places = [at + (n in batch.requests) for n, at in enumerate(places)]
            away, owed = set(batch.requests), owed_after(owed, 1.0, 0 in batch.requests)
        assert all(is_shared[10:]), lag


def finish_times(requests):
    """Each is (arrival, steps, seconds a step)."""
    now, owed, done, finished = 0.0, 0.0, Counter(), {}
    while len(finished) < len(requests):
        running = [
            Candidate(n, seconds_left=(steps - done[n]) * seconds, alone=seconds)
            for n, (arrival, steps, seconds) in enumerate(requests)
            if arrival <= now and n not in finished
        ]
        (chosen,) = next_batch(running, owed).requests
        _, steps, seconds = requests[chosen]
        now, owed = now + seconds, owed_after(owed, seconds, chosen == running[0].request)
        done[chosen] += 1
        if done[chosen] == steps:
            finished[chosen] = now
    return finished


def test_a_short_request_waits_for_one_long_step_at_most():
    assert finish_times([(0, 50, 4.0), (0, 50, 4.0), (101, 20, 0.01)])[2] <= 101 + 4 + 0.2


def test_a_long_request_gets_half_of_the_time_however_many_short_ones_come():
    assert finish_times([(0, 50, 1.0), *((at, 4, 0.25) for at in range(300))])[0] <= 101


def test_equal_requests_finish_in_their_order_and_not_all_at_the_end():
    assert finish_times([(0, 10, 1.0)] * 3) == {0: 10, 1: 20, 2: 30}


SECONDS = st.none() | st.floats(0.001, 10)
CANDIDATE = st.builds(
    Candidate,
    request=st.integers(0, 20),
    is_waiting=st.booleans(),
    seconds_left=st.floats(0, 100),
    alone=SECONDS,
    batch_key=st.sampled_from([None, "a", "b"]),
    images=st.integers(1, 3),
    together=st.dictionaries(st.integers(2, 8), SECONDS),
    bound_for=st.frozensets(st.sampled_from("ab")),
)


@given(st.lists(CANDIDATE, min_size=1, unique_by=lambda each: each.request), st.floats(-5, 5))
def test_any_turn_can_be_run(candidates, owed):
    candidates[0] = replace(candidates[0], is_waiting=True)
    if (batch := next_batch(candidates, owed)) is None:
        assert not all(each.is_waiting for each in candidates), "nobody is there to wait for"
        return
    leader, *others = members = [c for n in batch.requests for c in candidates if c.request == n]
    assert all(each.is_waiting for each in members)
    assert bool(others) == bool(batch.size)
    if others:
        assert {each.batch_key for each in members} in ({"a"}, {"b"})
        assert sum(each.images for each in members) <= batch.size
        assert batch.size in leader.together


def test_a_latency_estimate_ignores_a_cold_call_and_is_timed_again_later():
    cold = LatencyEstimate().after(5.0, 0)
    warm = cold.after(0.01, 1)
    assert (cold.seconds(1), warm.seconds(2), warm.seconds(100)) == (None, 0.01, None)
