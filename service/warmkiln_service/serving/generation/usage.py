"""What requests cost, and each caller's limit on that. It runs on the event loop."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from warmkiln.errors import ResourceExhaustedError
from warmkiln_service.config.callers import Caller

Outcome = Literal["served", "failed", "cancelled"]
_HOUR = 3600
_STEP_SECONDS = 10  # of the record, so that it stays short


@dataclass
class Usage:
    """One request's. If its caller leaves, it is whole only after `settled`."""

    caller: Caller
    model: str = ""
    device_seconds: float = 0
    output_pixels: int = 0
    on_the_device: asyncio.Event | None = field(default=None, repr=False)  # set when it has left

    @property
    def figures(self) -> dict[str, float]:
        """For a log line."""
        return {
            "device_seconds": round(self.device_seconds, 4),
            "output_pixels": self.output_pixels,
        }

    async def settled(self) -> None:
        if self.on_the_device:
            await self.on_the_device.wait()


class HourlyUse:
    """Each caller's device seconds in the last hour, on this replica."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._spent = defaultdict[str, deque[tuple[float, float]]](deque)  # until when, and what

    def add(self, caller: Caller, seconds: float) -> None:
        spent = self._recent(caller)
        until = (self._now() // _STEP_SECONDS + 1) * _STEP_SECONDS + _HOUR
        if spent and spent[-1][0] == until:
            seconds += spent.pop()[1]
        spent.append((until, seconds))

    def refusal(self, caller: Caller) -> ResourceExhaustedError | None:
        if not (limit := caller.settings and caller.settings.device_seconds_per_hour):
            return None
        newer = 0.0
        for until, seconds in reversed(self._recent(caller)):
            if (newer := newer + seconds) >= limit:
                wait = until - self._now()
                return ResourceExhaustedError(
                    f"{caller.name} has used its device_seconds_per_hour of {limit:g} on this "
                    f"replica: try again in {wait:.0f} s",
                    retry_after=wait,
                )
        return None

    def _recent(self, caller: Caller) -> deque[tuple[float, float]]:
        spent = self._spent[caller.name]
        while spent and spent[0][0] <= self._now():
            spent.popleft()
        return spent
