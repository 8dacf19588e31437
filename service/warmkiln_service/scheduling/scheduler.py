"""Runs requests' calls on the device thread, alone or in batches, as `policy` decides."""

import itertools
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache

from warmkiln_service.config.callers import ANYONE, Caller
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.clock import Clock, TimedStage
from warmkiln_service.scheduling.batching import DenoiserStep, StepInvariantInputs, run_together
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.scheduling.policy import (
    Candidate,
    LatencyEstimate,
    ScheduledBatch,
    Standing,
    due_caller,
    next_fair_batch,
    owed_after,
)
from warmkiln_service.scheduling.run_ahead import InFlight, Launch, Marker
from warmkiln_service.scheduling.shares import VirtualTimes

log = logging.getLogger(__name__)

T = TypeVar("T")
_GRACE_SECONDS = 0.03  # for a request between steps, where it needs about a millisecond
_TIMED_ENGINES = 4096
_UNTIMED = LatencyEstimate()


class _Share(NamedTuple):
    """One request's part in a call."""

    request: int
    caller: Caller
    part: float


@dataclass
class PendingCall:
    stage: TimedStage
    work: Callable[[], object]
    reply: SimpleQueue[tuple[Any] | BaseException] = field(default_factory=SimpleQueue)
    step: DenoiserStep | None = None


@dataclass(eq=False)
class RequestState:
    """A running request's state in the step scheduler."""

    clock: Clock
    caller: Caller = ANYONE
    device_seconds: float = 0  # whole once it has finished
    steps_left: int = 0
    cancelled: threading.Event = field(default_factory=threading.Event)
    is_at_last_step: bool = False  # of a pass
    shared: Counter[tuple[Call, str, int]] = field(default_factory=Counter)  # engine key, size
    pending: PendingCall | None = None
    last_step: DenoiserStep | None = None
    batch_keys: frozenset[Hashable] = frozenset()  # of its steps so far: DeepCache alternates two
    step_seconds: float = 0
    expected_until: float = 0
    answered_at: float = 0
    invariant_inputs: StepInvariantInputs = field(default_factory=StepInvariantInputs)
    # Each with this request's share of it.
    launches: list[tuple[TimedStage, Launch, float]] = field(default_factory=list)

    def finish(self) -> None:
        """Waits for the device to do all of its calls, and gives their time to their stages."""
        self.clock.enter("queue")
        worked = defaultdict[TimedStage, float](float)
        for stage, launch, share in self.launches:
            worked[stage] += (seconds := launch.seconds())
            self.device_seconds += share * seconds
        self.clock.count_device_time(worked)


class StepScheduler:
    def __init__(self, device_thread: DeviceThread, on_step: Callable[[int], None]) -> None:
        """`on_step` is told how many requests each denoiser call served."""
        self.times = VirtualTimes()
        self._device_thread = device_thread
        self._on_step = on_step
        self._changed = threading.Condition()
        self._states: dict[int, RequestState] = {}  # the oldest first
        self._numbers = itertools.count()
        self._is_posted = False
        # Only the device's thread uses the rest.
        self._latencies: LRUCache[Hashable, LatencyEstimate] = LRUCache(_TIMED_ENGINES)
        self._owed = defaultdict[str, float](float)  # by caller
        self._in_flight = InFlight()

    @contextmanager
    def running(self, state: RequestState) -> Iterator[None]:
        with self._changed:
            self._states[number := next(self._numbers)] = state
        try:
            yield
        finally:
            with self._changed:
                del self._states[number]
                state.last_step = None  # it holds the step's tensors
                self._changed.notify()
            state.finish()

    def call(
        self,
        state: RequestState,
        stage: TimedStage,
        work: Callable[[], T],
        step: DenoiserStep | None = None,
    ) -> T:
        """Waits for the launch. A denoiser's `step` may be run in a batch, in place of `work`."""
        pending = PendingCall(stage, work, step=step)
        state.clock.enter("queue")
        with self._changed:
            state.pending = pending
            if step:
                state.last_step = step
                state.batch_keys = state.batch_keys | {step.runner.batch_key}
            self._changed.notify()
            self._post_next_batch()
        outcome = pending.reply.get()
        state.clock.enter(stage)
        if isinstance(outcome, BaseException):
            raise outcome
        result: T = outcome[0]
        return result

    def _post_next_batch(self) -> None:
        """One at a time, so that a check of a new engine waits for no more than one."""
        if not self._is_posted and any(each.pending for each in self._states.values()):
            self._device_thread.post(self._run_next_batch)
            self._is_posted = True

    def _run_next_batch(self) -> None:
        try:
            self._run_batch()
        except Exception as error:  # or else every request would wait for ever
            log.exception("the step scheduler failed")
            with self._changed:
                for state in self._states.values():
                    self._answer(state, error)
        with self._changed:
            self._is_posted = False
            self._post_next_batch()

    def _run_batch(self) -> None:
        self._in_flight.make_room()
        with self._changed:
            batch = self._choose()
            # In one order, so that what was joined for a batch's last step can be kept.
            states = {number: self._states[number] for number in sorted(batch.requests)}
            oldest = {each.caller.name: n for n, each in reversed(self._states.items())}
        with_oldest = {name for name, number in oldest.items() if number in states}
        if not (batch.size and self._together(states, batch, with_oldest)):
            for number, state in states.items():
                self._alone(number, state, with_oldest)
        self._in_flight.collect()

    def _choose(self) -> ScheduledBatch:
        while True:
            now = time.perf_counter()
            callers = {each.caller.name: each.caller for each in self._states.values()}
            back_by = {}
            candidates = []
            for number, state in self._states.items():
                # Or else another caller would get a turn between any two of its calls.
                grace = state.answered_at + _GRACE_SECONDS if len(callers) > 1 else 0
                back_by[number] = max(state.expected_until, grace)
                if state.cancelled.is_set():
                    self._answer(state, CancelledError())
                elif state.pending or now < back_by[number]:
                    candidate = self._candidate(number, state, now)
                    candidates.append(replace(candidate, caller=state.caller.name))
            if not any(each.is_waiting for each in candidates):
                return ScheduledBatch(())
            standings = {name: Standing(self.times[name], c.weight) for name, c in callers.items()}
            due = due_caller(candidates, standings)
            if batch := next_fair_batch(candidates, self._owed[due], standings):
                return batch
            away = (back_by[each.request] for each in candidates if not each.is_waiting)
            self._changed.wait(min(away) - now)
            self.times.charge(due, callers[due].weight, time.perf_counter() - now)

    def _candidate(self, number: int, state: RequestState, now: float) -> Candidate:
        pending = state.pending
        step = state.last_step
        is_waiting = pending is not None
        left = state.steps_left * state.step_seconds
        if step is None or len(self._states) == 1 or (pending and pending.stage != "denoise"):
            return Candidate(number, is_waiting, left)
        if pending and not pending.step:
            return Candidate(
                number, is_waiting, left, images=step.images, bound_for=state.batch_keys
            )

        def seconds(size: int) -> float | None:
            return self._latencies.get(_latency_key(step, size), _UNTIMED).seconds(now)

        together = {size: seconds(size) for size in step.runner.batch_engines or ()}
        bound_for = frozenset() if pending else state.batch_keys
        return Candidate(
            request=number,
            is_waiting=is_waiting,
            seconds_left=left,
            alone=seconds(0),
            batch_key=step.runner.batch_key,
            images=step.images,
            together=together,
            bound_for=bound_for,
            pads=step.runner.is_one_graph,
        )

    def _alone(self, number: int, state: RequestState, with_oldest: Collection[str]) -> None:
        pending = state.pending
        assert pending
        state.clock.enter(pending.stage)
        shares = [_Share(number, state.caller, 1)]
        started = time.perf_counter()
        try:
            result, launch = self._launch(pending.work)
        except BaseException as error:  # noqa: BLE001 - the request's thread raises it
            state.device_seconds += (seconds := time.perf_counter() - started)
            self._record(shares, None, with_oldest, seconds)
            self._answer(state, error)
            return
        latency = pending.step and _latency_key(pending.step, 0)
        if pending.stage == "upscale":  # or it would seem to have no work left, and always go first
            latency = pending.stage
        self._in_flight.add(launch, partial(self._record, shares, latency, with_oldest))
        if pending.step:
            self._on_step(1)
        state.launches.append((pending.stage, launch, 1))
        self._answer(state, (result,))

    def _together(
        self,
        states: Mapping[int, RequestState],
        batch: ScheduledBatch,
        with_oldest: Collection[str],
    ) -> bool:
        """False if it failed. Then each call is made alone, so that only the one at fault fails."""
        lead = states[batch.requests[0]].last_step
        size = batch.size
        members = list(states.values())
        assert lead and lead.runner.batch_engines
        engine = lead.runner.batch_engines[size]
        latency = _latency_key(lead, size)
        steps = [each.last_step for each in members if each.last_step]
        for each in members:
            each.clock.enter("denoise")
        try:
            work = partial(run_together, steps, size, engine.run, members[0].invariant_inputs)
            results, launch = self._launch(work)
        except Exception as error:  # noqa: BLE001 - a request that it is due to meets it again
            log.warning("a batch of %d failed, so its calls run one by one: %s", size, error)
            slow = 2 * size * max(each.step_seconds for each in members)
            self._latencies[latency] = LatencyEstimate((slow, slow), time.perf_counter())
            for each in members:
                each.clock.enter("queue")
            return False
        images = sum(each.images for each in steps)
        shares = [
            _Share(number, state.caller, step.images / images)
            for (number, state), step in zip(states.items(), steps, strict=True)
        ]
        self._in_flight.add(launch, partial(self._record, shares, latency, with_oldest))
        self._on_step(len(members))
        for state, step, result in zip(members, steps, results, strict=True):
            state.shared[step.call, engine.key, size] += 1
            state.launches.append(("denoise", launch, step.images / images))
            self._answer(state, (result,))
        return True

    def _launch(self, work: Callable[[], T]) -> tuple[T, Launch]:
        start = Marker(self._device_thread.device)
        result = work()
        return result, Launch(start, Marker(self._device_thread.device))

    def _record(
        self,
        shares: Sequence[_Share],
        latency: Hashable,
        with_oldest: Collection[str],
        seconds: float,
    ) -> None:
        """A call that the device has done. Only a step or a tile has a latency estimate.

        `with_oldest` are the callers whose oldest request it served.
        """
        for _, caller, share in shares:
            self.times.charge(caller.name, caller.weight, share * seconds)
        for name in {each.caller.name for each in shares}:
            self._owed[name] = owed_after(self._owed[name], seconds, name in with_oldest)
        if latency:
            self._latencies[latency] = self._latencies.get(latency, _UNTIMED).after(
                seconds, time.perf_counter()
            )
            for state in filter(None, (self._states.get(each.request) for each in shares)):
                state.step_seconds = seconds / len(shares)

    def _answer(self, state: RequestState, outcome: tuple[Any] | BaseException) -> None:
        if pending := state.pending:
            comes_back = pending.stage == "denoise" and not (pending.step and state.is_at_last_step)
            state.expected_until = time.perf_counter() + _GRACE_SECONDS if comes_back else 0
            state.answered_at = time.perf_counter()
            state.pending = None
            state.clock.enter("queue")
            pending.reply.put(outcome)


def _latency_key(step: DenoiserStep, size: int) -> Hashable:
    runner = step.runner
    if size and runner.batch_engines:
        return runner.batch_engines[size].key, runner.batch_key, size
    return runner.name, runner.batch_key, step.images
