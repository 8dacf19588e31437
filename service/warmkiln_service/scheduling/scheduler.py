"""Gives requests their turns on the device's thread, alone or in batches, as `turns` decides."""

import itertools
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from cachetools import LRUCache

from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.clock import Clock, Stage
from warmkiln_service.scheduling.batching import Lasting, Step, run_together
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.scheduling.policy import Contender, Pace, Turn, next_turn, owed_after
from warmkiln_service.scheduling.run_ahead import InFlight, Launch, Marker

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
    launches: list[tuple[Stage, Launch]] = field(default_factory=list)

    def finish(self) -> None:
        """Waits for the device to do all of its calls, and gives their time to their stages."""
        self.clock.enter("queue")
        worked = defaultdict[Stage, float](float)
        for stage, launch in self.launches:
            worked[stage] += launch.seconds()
        self.clock.count_device_time(worked)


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
        self._in_flight = InFlight()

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
            seat.finish()

    def call(self, seat: Seat, stage: Stage, work: Callable[[], T], step: Step | None = None) -> T:
        """Waits for the launch. A denoiser's `step` may be run in a batch, in place of `work`."""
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
        self._in_flight.make_room()
        with self._changed:
            turn, oldest = self._choose(), next(iter(self._seats), None)
            # In one order, so that what was joined for a batch's last step can be kept.
            seats = {number: self._seats[number] for number in sorted(turn.requests)}
        if not (turn.size and self._together(seats, turn, oldest in seats)):
            for number, seat in seats.items():
                self._alone(number, seat, oldest in seats)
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

    def _alone(self, number: int, seat: Seat, is_oldest: bool) -> None:
        ticket = seat.ticket
        assert ticket
        seat.clock.enter(ticket.stage)
        try:
            result, launch = self._launch(ticket.work)
        except BaseException as error:  # noqa: BLE001 - the request's thread raises it
            self._answer(seat, error)
            return
        pace = ticket.step and _pace_key(ticket.step, 0)
        self._in_flight.add(launch, partial(self._record, [number], pace, is_oldest))
        if ticket.step:
            self._on_step(1)
        seat.launches.append((ticket.stage, launch))
        self._answer(seat, (result,))

    def _together(self, seats: Mapping[int, Seat], turn: Turn, has_oldest: bool) -> bool:
        """False if it failed. Then each call is made alone, so that only the one at fault fails."""
        lead, size, members = seats[turn.requests[0]].last_step, turn.size, list(seats.values())
        assert lead and lead.runner.wider
        engine, pace = lead.runner.wider[size], _pace_key(lead, size)
        steps = [each.last_step for each in members if each.last_step]
        for each in members:
            each.clock.enter("denoise")
        try:
            work = partial(run_together, steps, size, engine.run, members[0].lasting)
            results, launch = self._launch(work)
        except Exception as error:  # noqa: BLE001 - a request that it is due to meets it again
            log.warning("a batch of %d failed, so its calls run one by one: %s", size, error)
            slow = 2 * size * max(each.step_seconds for each in members)
            self._paces[pace] = Pace((slow, slow), time.perf_counter())
            for each in members:
                each.clock.enter("queue")
            return False
        self._in_flight.add(launch, partial(self._record, list(seats), pace, has_oldest))
        self._on_step(len(members))
        for seat, step, result in zip(members, steps, results, strict=True):
            seat.shared[step.call, engine.key, size] += 1
            seat.launches.append(("denoise", launch))
            self._answer(seat, (result,))
        return True

    def _launch(self, work: Callable[[], T]) -> tuple[T, Launch]:
        start, result = Marker(self._executor.device), work()
        return result, Launch(start, Marker(self._executor.device))

    def _record(
        self, requests: Sequence[int], pace: Hashable, served_the_oldest: bool, seconds: float
    ) -> None:
        """A call that the device has done. Only a denoiser's has a pace."""
        self._owed = owed_after(self._owed, seconds, served_the_oldest)
        if pace:
            self._paces[pace] = self._paces.get(pace, _UNTIMED).after(seconds, time.perf_counter())
            for seat in filter(None, map(self._seats.get, requests)):
                seat.step_seconds = seconds / len(requests)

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
