"""Chooses between ways to run a layer by timing them on this machine."""

import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

Candidates = Mapping[str, Callable[[], object]]

PYTORCH = "pytorch"  # the candidate that leaves a layer as it is
_ROUNDS = 4
_GPU_CALLS = 4
_MARGIN = 1.05  # timings are noisy: by this much a candidate must beat those listed before it
_HOPELESS = 1.5
_CALLS_AT_A_SIZE = 1000  # a request or two, which must make up for a stall


@dataclass(frozen=True)
class Choice:
    chosen: str
    seconds: Mapping[str, float]


class Tuner:
    """Times one thread's CPU time, which other work on the machine disturbs least."""

    def __init__(self, run_kernel: Callable[..., Tensor] | None = None) -> None:
        self.run_kernel = run_kernel or (lambda kernel, *arguments: kernel(*arguments))
        self.choices: dict[str, Choice] = {}

    def fastest(
        self,
        sample: str,
        candidates: Callable[[], Candidates],
        at_a_new_size: Callable[[], Candidates] | None = None,
    ) -> str:
        """`sample` describes the work. Layers that have the same one share a measurement.

        `at_a_new_size` is for a plan with free sizes: a kernel may stall at each that it meets.
        """
        if sample not in self.choices:
            seconds = self._measure(_that_run(candidates()))
            if at_a_new_size:
                stalls = _stalls({n: run for n, run in at_a_new_size().items() if n in seconds})
                seconds = {n: seconds[n] + each / _CALLS_AT_A_SIZE for n, each in stalls.items()}
            chosen = next(iter(seconds), PYTORCH)
            for name in seconds:
                if seconds[name] * _MARGIN < seconds[chosen]:
                    chosen = name
            self.choices[sample] = Choice(chosen, seconds)
        return self.choices[sample].chosen

    def _measure(self, candidates: Candidates) -> dict[str, float]:
        seconds = dict.fromkeys(candidates, float("inf"))
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            for number in range(_ROUNDS):
                for name, run in candidates.items():
                    if not number or seconds[name] < _HOPELESS * min(seconds.values()):
                        started = time.thread_time()
                        run()
                        seconds[name] = min(seconds[name], time.thread_time() - started)
        finally:
            torch.set_num_threads(threads)
        return seconds


class GpuTuner(Tuner):
    """Times the kernels alone, as a recording runs them: launching a small one takes longer."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def _measure(self, candidates: Candidates) -> dict[str, float]:
        seconds = {}
        for name, run in candidates.items():
            with _dropping_out(name):  # it may run, and yet not be recorded
                seconds[name] = self._seconds(run)
        return seconds

    def _seconds(self, run: Callable[[], object]) -> float:
        def several() -> None:
            for _ in range(_GPU_CALLS):
                run()

        timed: Callable[[], None] = several
        if self._device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                several()
            timed = graph.replay
        events = [torch.Event(self._device, enable_timing=True) for _ in range(2 * _ROUNDS + 1)]
        for event in events:
            timed()
            event.record()
        torch.accelerator.synchronize(self._device)
        return min(a.elapsed_time(b) for a, b in pairwise(events)) / 1000 / _GPU_CALLS


@contextmanager
def _dropping_out(name: str) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise  # another machine would have room, and the whole fleet gets this choice
    except Exception as error:  # noqa: BLE001 - a library's kernel may fail in any way
        print(f"the candidate {name} drops out: {type(error).__name__}: {error}", flush=True)


def _that_run(candidates: Candidates) -> Candidates:
    """A first call may also prepare code, so it is never timed."""
    working = {}
    for name, run in candidates.items():
        with _dropping_out(name):
            run()
            working[name] = run
    return working


def _stalls(candidates: Candidates) -> dict[str, float]:
    """How much longer the host takes for a first call of each than for a second."""
    stalls = {}
    for name, run in candidates.items():
        with _dropping_out(name):
            first, second = timeit.repeat(run, number=1, repeat=2, timer=time.perf_counter)
            stalls[name] = max(0, first - second)
    return stalls


def noise(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return (torch.rand(size, generator=torch.Generator()) - 0.5).to(dtype)
