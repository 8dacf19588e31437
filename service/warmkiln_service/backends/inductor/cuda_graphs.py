"""A plan's thousands of kernel launches, recorded once and replayed as one."""

import weakref
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from warmkiln_service.backends.binding import Launch


class Recorder:
    """Recordings run one at a time, so they share a pool of scratch memory, until the last goes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        # A pool ends with its last graph, and may not be named after that.
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def record(
        self, launch: Launch, inputs: Sequence[Tensor]
    ) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
        launch(inputs)  # kernels are loaded and chosen here, which a recording may not do
        torch.cuda.empty_cache()  # or else that call's scratch memory would stay beside the pool's
        self._stream = self._stream or torch.cuda.Stream(self._device)
        graph = torch.cuda.CUDAGraph()
        other = next(iter(self._graphs), None)
        with torch.cuda.stream(self._stream):
            # In a stricter mode, other requests' threads could not use the GPU meanwhile.
            graph.capture_begin(other.pool() if other else None, capture_error_mode="relaxed")
            try:
                outputs = launch(inputs)
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return graph, outputs


class Replayed:
    """`launch`, recorded at its first call. A recording reads fixed addresses, so it copies."""

    def __init__(self, recorder: Recorder, launch: Launch, unchanging: Collection[int]) -> None:
        """The tensors at the `unchanging` places are never written to by those who pass them."""
        self._recorder = recorder
        self._launch = launch
        self._unchanging = unchanging
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: Sequence[Tensor] = []
        self._copied: dict[int, weakref.ref[Tensor]] = {}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self._graph is None:
            self._inputs = [each.clone() for each in inputs]
            self._graph, self._outputs = self._recorder.record(self._launch, self._inputs)
        stale = [
            at
            for at, each in enumerate(inputs)
            if at not in self._copied or self._copied[at]() is not each
        ]
        if stale:
            torch._foreach_copy_([self._inputs[at] for at in stale], [inputs[at] for at in stale])
        self._copied |= {at: weakref.ref(inputs[at]) for at in stale if at in self._unchanging}
        self._graph.replay()
        return [each.clone() for each in self._outputs]  # the next replay of any graph reuses them
