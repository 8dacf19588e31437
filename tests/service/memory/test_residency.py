"""The ledger: who waits, who leaves, and who is refused."""

import pytest

from warmkiln_service.memory.eviction import Item
from warmkiln_service.memory.limits import MemoryLimits
from warmkiln_service.memory.residency import Allocation, Label, NoRoomError, Reservation, Residency


@pytest.fixture
def ledger():
    return Residency(MemoryLimits("cpu", {"cpu": 100}, 20, 70))


def allocation(name, size):
    return Allocation(Label("model", name, "weights"), frozenset([Item(name, "cpu", size)]), object)


def held(ledger, one, purpose="request", lifetime="kept", working=0):
    reservation = Reservation({one: lifetime}, purpose, working)
    assert ledger.take(reservation)
    one.value()
    return reservation


def names(ledger):
    return sorted(each.label.part for each in ledger.residents()[0])


def test_the_least_recently_used_leaves_and_is_loaded_anew(ledger):
    a, b, c = (allocation(name, 40) for name in "abc")
    for each in (a, b, a, c):
        ledger.release(held(ledger, each))
    assert (names(ledger), b.is_loaded) == (["a", "c"], False)
    del a
    assert (names(ledger), ledger.residents()[1]) == (["c"], {"cpu": 40})


def test_a_request_waits_for_another_and_later_ones_wait_behind_it(ledger):
    a, b = allocation("a", 60), allocation("b", 30)
    first = held(ledger, a, working=20)
    second, third = Reservation({b: "kept"}, "request"), Reservation({a: "kept"}, "request")
    assert [ledger.take(second), ledger.take(third)] == [False, False]
    ledger.release(held(ledger, a, "call"))  # the running request goes on meanwhile
    ledger.release(first)
    assert [ledger.take(third), ledger.take(second), ledger.take(third)] == [False, True, True]


def test_a_check_waits_for_a_build_and_a_request_does_not(ledger):
    large, small = allocation("large", 50), allocation("small", 10)
    build, check = (
        held(ledger, allocation("build", 60), "build"),
        Reservation({large: "kept"}, "check"),
    )
    assert not ledger.take(check)
    with pytest.raises(NoRoomError, match="with the rest in use"):
        ledger.take(Reservation({large: "kept"}, "request"))
    held(ledger, small)
    ledger.release(build)
    assert ledger.take(check)


@pytest.mark.parametrize("purpose", ["call", "request", "check", "build"])
def test_what_could_never_fit_is_refused_and_evicts_nothing(ledger, purpose):
    ledger.release(held(ledger, other := allocation("other", 10)))
    with pytest.raises(NoRoomError, match="for the weights of the large, and"):
        ledger.take(Reservation({allocation("large", 90): "kept"}, purpose, working=11))
    assert other.is_loaded
    assert ledger.take(Reservation({other: "kept"}, "request"))


def test_a_reservation_that_was_given_up_is_never_taken(ledger):
    ledger.release(reservation := Reservation({allocation("a", 10): "kept"}, "check"))
    assert (ledger.take(reservation), names(ledger)) == (False, [])
