"""How long builds that only Generate asked for may take, so that a sweep of sizes ends."""

import time
from collections import deque
from collections.abc import Callable

from warmkiln.errors import ResourceExhaustedError

_HOUR = 3600


class BuildBudgetSpentError(ResourceExhaustedError):
    """The engine is still missing, and has not failed."""


class BuildBudget:
    def __init__(self, seconds_an_hour: float, now: Callable[[], float] = time.monotonic) -> None:
        self._limit = seconds_an_hour
        self._now = now
        self._builds = deque[tuple[float, float]]()  # when each ended, and its seconds

    def spend(self, seconds: float) -> None:
        self._builds.append((self._now(), seconds))

    def check(self) -> None:
        now = self._now()
        spent = 0.0
        while self._builds and self._builds[0][0] <= now - _HOUR:
            self._builds.popleft()
        for ended, seconds in reversed(self._builds):
            if (spent := spent + seconds) >= self._limit:
                raise BuildBudgetSpentError(
                    f"misses have had {self._limit:g} s of builds in the last hour, the "
                    "miss_build_seconds_per_hour: call Compile, or try again later",
                    retry_after=ended + _HOUR - now,
                )
