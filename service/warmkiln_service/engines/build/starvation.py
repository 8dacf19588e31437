"""Notices a build that wants the processor, and at its low priority does not get it."""

import time
from contextlib import suppress

import psutil

_WINDOW_SECONDS, _SAMPLE_SECONDS = 5, 0.25
_LEAST_SHARE = 0.25  # of one core. Beside busy threads of usual priority, a build gets 0.1.


class StarvationMeter:
    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._sampled_at = time.monotonic()
        self._runnable_seconds = 0.0
        self._cpu_before = self._sample()[1]

    def is_starved(self) -> bool:
        """Call it often. Time in which the build waits for a disk or a GPU does not count."""
        if (elapsed := time.monotonic() - self._sampled_at) < _SAMPLE_SECONDS:
            return False
        self._sampled_at += elapsed
        is_runnable, cpu = self._sample()
        if is_runnable:
            self._runnable_seconds += elapsed
        if self._runnable_seconds < _WINDOW_SECONDS:
            return False
        share = (cpu - self._cpu_before) / self._runnable_seconds
        self._runnable_seconds = 0
        self._cpu_before = cpu
        return 0 <= share < _LEAST_SHARE  # it is negative if a process left the tree

    def raise_priority(self) -> bool:
        """To this process's own. False without the privilege."""
        usual = psutil.Process().nice()
        try:
            for each in self._tree():
                with suppress(psutil.NoSuchProcess):
                    for thread in each.threads():  # on Linux each has a priority of its own
                        psutil.Process(thread.id).nice(usual)
        except psutil.AccessDenied:
            return False
        return True

    def _tree(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def _sample(self) -> tuple[bool, float]:
        is_runnable = False
        cpu = 0.0
        for each in self._tree():
            with suppress(psutil.NoSuchProcess):
                is_runnable |= each.status() == psutil.STATUS_RUNNING
                cpu += sum(each.cpu_times()[:4])  # with its children that have ended
        return is_runnable, cpu
