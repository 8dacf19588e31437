"""A deserialized engine, which holds one model's weights at a time, on the device thread."""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warmkiln_service.backends.binding import weight_for
from warmkiln_service.backends.interface import Interface
from warmkiln_service.backends.onnx import output_names, weight_slots
from warmkiln_service.backends.tensorrt.library import ENGINE_FILE, TensorRtLibrary
from warmkiln_service.models.weights import Weights

_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16", "int64": "INT64"}
_ALIGNMENT = 256  # of every address that TensorRT is given


class TensorRtEngine:
    def __init__(self, library: TensorRtLibrary, folder: Path, device: torch.device) -> None:
        self.interface = Interface.read(folder)
        self._library = library
        self._device = device
        self._must = library.must
        self._slots = weight_slots(self.interface)
        self._owners: dict[str, weakref.ref[Weights]] = {}  # of what the engine holds now
        self._fitted: weakref.ref[Weights] | None = None
        self._context: Any = None
        with torch.cuda.device(device):
            self._stream = torch.cuda.Stream(device)  # on the default one it would synchronise
            self._runtime = library.must("start", library.api.Runtime(library.logger))
            plan = (folder / ENGINE_FILE).read_bytes()
            self._engine = library.must("load", self._runtime.deserialize_cuda_engine(plan))

    def run_with(self, weights: Weights, names: Sequence[str], inputs: Sequence[Tensor]) -> Any:
        if self._fitted is None or self._fitted() is not weights:
            with torch.cuda.device(self._device), torch.cuda.nvtx.range("warmkiln refit"):
                self._refit(weights)
        return self.run(names, inputs)

    def run(self, names: Sequence[str], inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.cuda.device(self._device), torch.cuda.nvtx.range("warmkiln engine"):
            context = self._context = self._context or self._new_context()
            held = [_aligned(each) for each in inputs]
            for name, each in zip(names, held, strict=True):
                self._must(f"take {name}", context.set_input_shape(name, tuple(each.shape)))
                self._must(f"take {name}", context.set_tensor_address(name, each.data_ptr()))
            outputs = []
            for name in output_names(self.interface):
                size = tuple(context.get_tensor_shape(name))
                outputs.append(output := torch.empty(size, device=self._device))
                self._must(f"give {name}", context.set_tensor_address(name, output.data_ptr()))
            # Torch's allocator hands the same block to every engine, and to eager between them.
            needed = self._engine.device_memory_size_v2
            scratch = torch.empty(needed, dtype=torch.uint8, device=self._device)
            context.set_device_memory(scratch.data_ptr(), needed)
            self._in_order("run", context.execute_async_v3)
            return outputs

    def _new_context(self) -> Any:
        ours = self._library.api.ExecutionContextAllocationStrategy.USER_MANAGED
        return self._must("make a context", self._engine.create_execution_context(ours))

    def _refit(self, weights: Weights) -> None:
        """Only what differs: the layers of the new LoRAs, and those that the last ones touched."""
        api = self._library.api
        refitter = api.Refitter(self._engine, self._library.logger)
        held = []
        owners = {name: weights.owner(slot.source.name) for name, slot in self._slots.items()}

        def refit(name: str) -> None:
            slot = self._must(f"be given {name}", self._slots.get(name))
            # On the host, or else the GPU would hold all of them twice until the refit ends.
            held.append(tensor := weight_for(slot, weights).cpu())
            kind = getattr(api.DataType, _TYPES[slot.dtype])
            values = api.Weights(kind, tensor.data_ptr(), tensor.numel())
            taken = refitter.set_named_weights(name, values, api.TensorLocation.HOST)
            self._must(f"take {name}", taken)

        # If this fails, some may have been refitted, so the next time all are.
        before = self._owners
        self._owners = {}
        self._fitted = None
        for name in refitter.get_all_weights():
            if name not in before or before[name]() is not owners[name]:
                refit(name)
        for name in refitter.get_missing_weights():  # those that were folded in with the others
            refit(name)
        self._in_order("refit", refitter.refit_cuda_engine_async)
        self._stream.synchronize()
        self._owners = {name: weakref.ref(owner) for name, owner in owners.items()}
        self._fitted = weakref.ref(weights)

    def _in_order(self, task: str, enqueue: Any) -> None:
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            self._must(task, enqueue(self._stream.cuda_stream))
        finally:
            usual.wait_stream(self._stream)


def _aligned(tensor: Tensor) -> Tensor:
    """A view, such as one of a scheduler's timesteps, can start anywhere."""
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
