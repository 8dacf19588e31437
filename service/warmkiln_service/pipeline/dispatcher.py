"""Gives requests their turns on the device's thread, alone or in batches, as `turns` decides."""

import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

from cachetools import LRUCache

from warmkiln_service.pipeline.batches import Lasting, Step, run_together
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.clock import Clock, Stage
from warmkiln_service.pipeline.device_thread import DeviceThread
from warmkiln_service.pipeline.turns import Contender, Pace, Turn, next_turn, owed_after

log = logging.getLogger(__name__)

T = TypeVar("T")
_PATIENCE_SECONDS = 0.03  # for a request between steps, where it needs about a millisecond
_TIMED_ENGINES = 4096
_UNTIMED = Pace()


@dataclass
class _Ticket:
    stage: Stage
    work: Callable[[], object]
    reply: SimpleQueue[tuple[Any] | BaseException] = field(default_factory=SimpleQueue)
    step: Step | None = None


@dataclass(eq=False)
class Seat:
    """A running request's place with the dispatcher."""

    clock: Clock
    steps_left: int = 0
    cancelled: threading.Event = field(default_factory=threading.Event)
    is_at_last_step: bool = False  # of a pass
    shared: Counter[tuple[Call, str, int]] = field(default_factory=Counter)  # engine key, size
    ticket: _Ticket | None = None
    last_step: Step | None = None
    kins: frozenset[Hashable] = frozenset()  # of its steps so far: DeepCache alternates two
    step_seconds: float = 0
    expected_until: float = 0
    lasting: Lasting = field(default_factory=Lasting)


class Dispatcher:
    def __init__(self, executor: DeviceThread, on_step: Callable[[int], None]) -> None:
        """`on_step` is told how many requests each denoiser call served."""
        self._executor, self._on_step = executor, on_step
        self._changed = threading.Condition()
        self._seats: dict[int, Seat] = {}  # the oldest first
        self._numbers = itertools.count()
        self._has_a_turn = False
        # Only the device's thread uses the rest.
        self._paces: LRUCache[Hashable, Pace] = LRUCache(_TIMED_ENGINES)
        self._owed = 0.0

    @contextmanager
    def seated(self, seat: Seat) -> Iterator[None]:
        with self._changed:
            self._seats[number := next(self._numbers)] = seat
        try:
            yield
        finally:
            with self._changed:
                del self._seats[number]
                seat.last_step = None  # its runner refers to the seat
                self._changed.notify()

    def call(self, seat: Seat, stage: Stage, work: Callable[[], T], step: Step | None = None) -> T:
        """Waits for the result. A denoiser's `step` may be run in a batch, in place of `work`."""
        ticket = _Ticket(stage, work, step=step)
        seat.clock.enter("queue")
        with self._changed:
            seat.ticket = ticket
            if step:
                seat.last_step, seat.kins = step, seat.kins | {step.runner.kin}
            self._changed.notify()
            self._ask_for_a_turn()
        outcome = ticket.reply.get()
        seat.clock.enter(stage)
        if isinstance(outcome, BaseException):
            raise outcome
        result: T = outcome[0]
        return result

    def _ask_for_a_turn(self) -> None:
        """One at a time, so that a check of a new engine waits for no more than one."""
        if not self._has_a_turn and any(each.ticket for each in self._seats.values()):
            self._executor.post(self._take_turn)
            self._has_a_turn = True

    def _take_turn(self) -> None:
        with self._changed:
            turn, oldest = self._choose(), next(iter(self._seats), None)
            seats = [self._seats[number] for number in turn.requests]
        started = time.perf_counter()
        if not (turn.size and self._together(seats, turn.size)):
            for each in seats:
                self._alone(each)
        self._owed = owed_after(self._owed, time.perf_counter() - started, oldest in turn.requests)
        with self._changed:
            self._has_a_turn = False
            self._ask_for_a_turn()

    def _choose(self) -> Turn:
        while True:
            now, contenders = time.perf_counter(), []
            for number, seat in self._seats.items():
                if seat.cancelled.is_set():
                    self._answer(seat, CancelledError())
                elif seat.ticket or now < seat.expected_until:
                    contenders.append(self._contender(number, seat, now))
            if not any(each.is_waiting for each in contenders):
                return Turn(())
            if turn := next_turn(contenders, self._owed):
                return turn
            away = (self._seats[each.request] for each in contenders if not each.is_waiting)
            self._changed.wait(min(each.expected_until for each in away) - now)

    def _contender(self, number: int, seat: Seat, now: float) -> Contender:
        ticket, step = seat.ticket, seat.last_step
        is_waiting, left = ticket is not None, seat.steps_left * seat.step_seconds
        if step is None or len(self._seats) == 1 or (ticket and ticket.stage != "denoise"):
            return Contender(number, is_waiting, left)
        if ticket and not ticket.step:
            return Contender(number, is_waiting, left, images=step.images, bound_for=seat.kins)

        def seconds(size: int) -> float | None:
            return self._paces.get(_pace_key(step, size), _UNTIMED).seconds(now)

        together = {size: seconds(size) for size in step.runner.wider or ()}
        bound_for = frozenset() if ticket else seat.kins
        return Contender(
            number, is_waiting, left, seconds(0), step.runner.kin, step.images, together, bound_for
        )

    def _alone(self, seat: Seat) -> None:
        ticket = seat.ticket
        assert ticket
        seat.clock.enter(ticket.stage)
        started = time.perf_counter()
        outcome: tuple[Any] | BaseException
        try:
            outcome = (ticket.work(),)
        except BaseException as error:  # noqa: BLE001 - the request's thread raises it
            outcome = error
        else:
            if ticket.step:
                seat.step_seconds = self._record(ticket.step, 0, started)
                self._on_step(1)
        self._answer(seat, outcome)

    def _together(self, seats: Sequence[Seat], size: int) -> bool:
        """False if it failed. Then each call is made alone, so that only the one at fault fails."""
        lead = seats[0].last_step
        assert lead and lead.runner.wider
        engine, started = lead.runner.wider[size], time.perf_counter()
        with self._changed:  # in one order, so that what was joined for the last step can be kept
            members = [each for each in self._seats.values() if each in seats]
        steps = [each.last_step for each in members if each.last_step]
        for each in members:
            each.clock.enter("denoise")
        try:
            results = run_together(steps, size, engine.run, members[0].lasting)
        except Exception as error:  # noqa: BLE001 - a request that it is due to meets it again
            log.warning("a batch of %d failed, so its calls run one by one: %s", size, error)
            slow = 2 * size * max(each.step_seconds for each in members)
            self._paces[_pace_key(lead, size)] = Pace((slow, slow), started)
            for each in members:
                each.clock.enter("queue")
            return False
        seconds = self._record(lead, size, started)
        self._on_step(len(members))
        for seat, step, result in zip(members, steps, results, strict=True):
            seat.shared[step.call, engine.key, size] += 1
            seat.step_seconds = seconds / len(members)
            self._answer(seat, (result,))
        return True

    def _record(self, step: Step, size: int, started: float) -> float:
        key, now = _pace_key(step, size), time.perf_counter()
        self._paces[key] = self._paces.get(key, _UNTIMED).after(now - started, now)
        return now - started

    def _answer(self, seat: Seat, outcome: tuple[Any] | BaseException) -> None:
        if ticket := seat.ticket:
            comes_back = ticket.stage == "denoise" and not (ticket.step and seat.is_at_last_step)
            seat.expected_until = time.perf_counter() + _PATIENCE_SECONDS if comes_back else 0
            seat.ticket = None
            seat.clock.enter("queue")
            ticket.reply.put(outcome)


def _pace_key(step: Step, size: int) -> Hashable:
    runner = step.runner
    if size and runner.wider:
        return runner.wider[size].key, runner.kin, size
    return runner.name, runner.kin, step.images
