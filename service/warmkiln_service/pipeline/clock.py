"""A stopwatch that gives every moment of a request to exactly one stage."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

TimedStage = Literal[
    "queue",
    "engine_fetch",
    "compile_wait",
    "model_load",
    "bind",
    "offload",
    "text",
    "denoise",
    "decode",
    "upscale",
    "image_encoding",
]


class Clock:
    def __init__(self, stage: TimedStage) -> None:
        self.seconds: defaultdict[TimedStage, float] = defaultdict(float)
        self._reassigned: defaultdict[TimedStage, float] = defaultdict(float)
        self._stage = stage
        self._since = time.perf_counter()

    def enter(self, stage: TimedStage) -> None:
        now = time.perf_counter()
        self.seconds[self._stage] += now - self._since
        self._stage = stage
        self._since = now

    def stop(self) -> None:
        self.enter(self._stage)

    def reassign(self, seconds: float, to: TimedStage) -> None:
        """Give some of the current stage's time to another, for work timed by whoever did it."""
        self.stop()
        moved = min(seconds, self.seconds[self._stage])
        self.seconds[self._stage] -= moved
        self.seconds[to] += moved
        self._reassigned[self._stage] += moved

    def count_device_time(self, worked: Mapping[TimedStage, float]) -> None:
        """While a GPU works on a stage that the host has left, the request waits as if queued."""
        self.stop()
        for stage, seconds in worked.items():
            uncounted = seconds - self.seconds[stage] - self._reassigned[stage]
            moved = max(0, min(uncounted, self.seconds["queue"]))
            self.seconds["queue"] -= moved
            self.seconds[stage] += moved
