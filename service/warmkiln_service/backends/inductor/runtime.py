"""Run a compiled plan through AOTInductor's C interface.

torch's own loader holds the GIL while a plan runs, which would stop the event loop for a whole
step, and it probes for a compiler. ctypes does neither.
"""

import _ctypes
import ctypes
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

LIBRARY_FILE = "plan.so"
_LAST_EXCEPTION = "torch_exception_get_what_without_backtrace"


class PlanLibrary:
    def __init__(self, path: Path, device: torch.device) -> None:
        self._code = ctypes.CDLL(str(path))
        self._device = device
        self._container = ctypes.c_void_p()
        created = self._code.AOTInductorModelContainerCreateWithDevice(
            ctypes.byref(self._container), ctypes.c_size_t(1), str(device).encode(), None
        )
        self._check(created)
        self._run = self._code.AOTInductorModelContainerRun
        if device.type != "cpu":  # that one waits on an event, which a CUDA graph cannot record
            self._run = self._code.AOTInductorModelContainerRunSingleThreaded
        weakref.finalize(self, _unload, self._code, self._container).atexit = False

    def run(self, tensors: Sequence[Tensor], output_count: int) -> list[Tensor]:
        handles = to_handles(tensors)  # the plan takes these over
        outputs = (ctypes.c_void_p * output_count)()
        status = self._run(
            self._container,
            (ctypes.c_void_p * len(handles))(*handles),
            ctypes.c_size_t(len(handles)),
            outputs,
            ctypes.c_size_t(output_count),
            ctypes.c_void_p(self._stream()),
            None,
        )
        self._check(status)
        return _results_of(list(outputs))

    def _stream(self) -> int:
        if self._device.type == "cuda":
            return int(torch.cuda.current_stream(self._device).cuda_stream)
        if self._device.type == "xpu":
            return int(torch.xpu.current_stream(self._device).sycl_queue)
        return 0

    def _check(self, status: int) -> None:
        if status:
            message = ctypes.c_char_p()
            if hasattr(self._code, "AOTInductorGetLastError"):  # older ones only print it
                self._code.AOTInductorGetLastError(ctypes.byref(message))
            text = message.value or b"the plan failed"
            raise RuntimeError((self._cause_of(text) + text).decode(errors="replace"))

    def _cause_of(self, failure: bytes) -> bytes:
        """A plan names only the call of torch that failed. torch keeps why, for each thread."""
        if b"aoti_torch_" not in failure or not hasattr(self._code, _LAST_EXCEPTION):
            return b""
        last_exception = self._code[_LAST_EXCEPTION]
        last_exception.restype = ctypes.c_char_p
        return bytes(last_exception()) + b": "


def _results_of(handles: list[int]) -> list[Tensor]:
    """Equal results come as one handle, which must be freed only once."""
    taken: dict[int, Tensor] = {}
    results = []
    for handle in handles:
        if handle in taken:
            results.append(taken[handle].clone())
        else:
            taken[handle] = from_handle(ctypes.c_void_p(handle))
            results.append(taken[handle])
    return results


def _unload(code: ctypes.CDLL, container: ctypes.c_void_p) -> None:
    code.AOTInductorModelContainerDelete(container)
    _ctypes.dlclose(code._handle)


def to_handles(tensors: Sequence[Tensor]) -> list[int]:
    # Indexing makes a private function object; the attribute is shared by the whole process.
    unwrap = ctypes.pythonapi["PyCapsule_GetPointer"]
    unwrap.restype = ctypes.c_void_p
    unwrap.argtypes = [ctypes.py_object, ctypes.c_char_p]
    capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(list(tensors))
    return [unwrap(capsule, None) for capsule in capsules]


def from_handle(handle: ctypes.c_void_p) -> Tensor:
    wrap = ctypes.pythonapi["PyCapsule_New"]
    wrap.restype = ctypes.py_object
    wrap.argtypes = [ctypes.c_void_p] * 3
    # Only the form that takes a list frees the handle. The other would leak every result.
    return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs([wrap(handle, None, None)])[0]
