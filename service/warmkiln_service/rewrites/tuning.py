"""Chooses between ways to run a layer by timing them on this machine."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

Candidates = Mapping[str, Callable[[], object]]

PYTORCH = "pytorch"  # the candidate that leaves a layer as it is
_ROUNDS = 5
_GPU_CALLS = 4
_MARGIN = 1.05  # timings are noisy: by this much a candidate must beat those listed before it
_HOPELESS = 1.5


@dataclass(frozen=True)
class Choice:
    chosen: str
    seconds: Mapping[str, float]


class Tuner:
    """Times one thread's CPU time, which other work on the machine disturbs least."""

    def __init__(self, run_kernel: Callable[..., Tensor] | None = None) -> None:
        self.run_kernel = run_kernel or (lambda kernel, *arguments: kernel(*arguments))
        self.choices: dict[str, Choice] = {}

    def fastest(self, sample: str, candidates: Callable[[], Candidates]) -> str:
        """`sample` describes the work. Layers that have the same one share a measurement."""
        if sample not in self.choices:
            seconds = self._measure(candidates())
            chosen = next(iter(seconds))
            for name in seconds:
                if seconds[name] * _MARGIN < seconds[chosen]:
                    chosen = name
            self.choices[sample] = Choice(chosen, seconds)
        return self.choices[sample].chosen

    def _measure(self, candidates: Candidates) -> dict[str, float]:
        seconds, threads = dict.fromkeys(candidates, float("inf")), torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            for number in range(_ROUNDS):
                for name, run in candidates.items():
                    # A first call may prepare code, so each gets a second.
                    if number < 2 or seconds[name] < _HOPELESS * min(seconds.values()):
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
        return {name: self._seconds(run) for name, run in candidates.items()}

    def _seconds(self, run: Callable[[], object]) -> float:
        def several() -> None:
            for _ in range(_GPU_CALLS):
                run()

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


def noise(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return (torch.rand(size, generator=torch.Generator()) - 0.5).to(dtype)
