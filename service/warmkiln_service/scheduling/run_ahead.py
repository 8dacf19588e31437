"""Lets the host launch work ahead of a GPU, and learn later how it went. A CPU is never behind."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from warmkiln.errors import FailedPreconditionError

log = logging.getLogger(__name__)

# One runs while the next waits. With more, a cancelled or short request would wait for them all.
_MOST_IN_FLIGHT = 2


class Marker:
    """The point that the device's queue of work has been filled to."""

    def __init__(self, device: torch.device) -> None:
        self._at = time.perf_counter()
        self._event = None
        if device.type != "cpu":
            library = torch.get_device_module(device)
            self._event = library.Event(enable_timing=True)
            self._event.record(library.current_stream(device))

    @property
    def is_reached(self) -> bool:
        return self._event is None or bool(self._event.query())

    def wait(self) -> None:
        if self._event and not self.is_reached:
            self._event.synchronize()

    def seconds_since(self, start: "Marker") -> float:
        """By the device's clock. It waits for this one."""
        self.wait()
        return (
            float(start._event.elapsed_time(self._event) / 1000)
            if start._event
            else self._at - start._at
        )


@dataclass(frozen=True)
class Launch:
    """One call's work, between two markers."""

    start: Marker
    end: Marker

    def seconds(self) -> float:
        return self.end.seconds_since(self.start)


class InFlight:
    """The calls that were launched, and that the device is not yet known to have done."""

    def __init__(self) -> None:
        self._launches: deque[tuple[Launch, Callable[[float], None]]] = deque()

    def add(self, launch: Launch, on_done: Callable[[float], None]) -> None:
        """`on_done` is given the device's seconds."""
        self._launches.append((launch, on_done))

    def make_room(self) -> None:
        """Waits until one more may be launched."""
        self.collect(_MOST_IN_FLIGHT)

    def collect(self, fewer_than: float = math.inf) -> None:
        """Reports those that are done, and waits only while too many are not."""
        launches = self._launches
        try:
            while launches and (len(launches) >= fewer_than or launches[0][0].end.is_reached):
                launch, on_done = launches.popleft()
                on_done(launch.seconds())
        except RuntimeError as error:  # the next call meets it too, and its request is told
            log.error("the device failed: %s", error)
            launches.clear()


class FiniteChecks:
    """Looks for NaN in a request's results, which would give a black image and no word of why."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Marker, Tensor, str]] = deque()

    def add(self, result: Tensor, subject: str) -> None:
        """Raises for this result or an earlier one, as soon as the device has looked at it."""
        is_finite = result.isfinite().all().to("cpu", non_blocking=True)
        self._pending.append((Marker(result.device), is_finite, subject))
        while self._pending and self._pending[0][0].is_reached:
            self._check_oldest()

    def finish(self) -> None:
        while self._pending:
            self._check_oldest()

    def _check_oldest(self) -> None:
        marker, is_finite, subject = self._pending.popleft()
        marker.wait()
        if not is_finite:
            raise FailedPreconditionError(
                f"{subject} gave NaN or infinity: try another scheduler or guidance_scale, "
                "a wider precision, or check the weights"
            )
