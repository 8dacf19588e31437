"""A device that computes on the CPU, keeps CUDA's rules, and notes all that would make CUDA wait.

torch lets a process add one device for good, so it has a process of its own: see `process`.
"""

import multiprocessing
import time
import traceback
import weakref
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "simulated"
MEMORY = 80 << 30
# The host needs their result: as a number, as a size, or to see whether they failed.
_READ_BACK = {
    *("_local_scalar_dense", "is_nonzero", "item", "equal", "allclose", "nonzero"),
    *("masked_select", "_unique2", "unique_consecutive", "_linalg_check_errors"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FACTORIES = (
    *("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step"),
    *("linspace", "logspace", "full", "zeros", "ones", "scalar_tensor", "eye", "eye.m"),
)


@contextmanager
def process():
    """Gives a function that runs a task there, with the device as its first argument."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start) as executor:
        yield lambda task, *arguments: executor.submit(_run, task, *arguments).result()


def _start():
    from warmkiln_service.quiet import quiet_libraries

    quiet_libraries()
    from warmkiln_service.backends.onnxruntime import providers
    from warmkiln_service.serving import replica

    gpu = SimulatedGpu()
    replica.choose_device = lambda name: gpu.device
    providers.provider_for = lambda device, options: providers.CPU


def _run(task, *arguments):
    gpu = getattr(torch, NAME)
    gpu.log.clear()
    gpu.lag = 0.0
    return task(gpu, *arguments)


class SimulatedGpu:
    """It is torch's module for the device, as `torch.cuda` is for that one."""

    def __init__(self):
        self.log = []  # "wait: WHAT at WHERE", and whatever a test adds
        self.lag = 0.0  # the seconds that `work` takes on the device, and none on the host
        self.works = 0
        self._free_at = 0.0
        self._pinned = set()
        _setup_privateuseone_for_python_backend(NAME, self)
        self.device = torch.device(NAME, 0)
        self._kernels = torch.library.Library("aten", "IMPL")
        for name in _FACTORIES:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            self._kernels.impl(name, _factory(operator), "PrivateUse1")
        self._kernels.impl("_copy_from", self._copy_in, "PrivateUse1")
        self._kernels.impl("_local_scalar_dense", self._number_in, "PrivateUse1")
        torch.Tensor.pin_memory = lambda tensor: self._pin(tensor.clone())
        torch.accelerator.set_device_index = lambda device: None
        torch.accelerator.empty_cache = lambda: None

    def work(self):
        self.works += 1
        self._free_at = max(self._free_at, time.perf_counter()) + self.lag

    def backlog(self):
        """The seconds of work that the device has been given and has not done."""
        return max(0.0, self._free_at - time.perf_counter())

    def wait(self, what):
        frames = traceback.extract_stack()
        where = next(f for f in reversed(frames) if "/torch/" not in f.filename and not _own(f))
        self.log.append(f"wait: {what} at {Path(where.filename).name}:{where.name}")
        time.sleep(self.backlog())

    def copied(self, source, target, non_blocking):
        if isinstance(source, OnDevice) == isinstance(target, OnDevice):
            return
        if isinstance(source, OnDevice):
            if not non_blocking:
                self.wait("a copy to the host")
        elif not (non_blocking and source.untyped_storage().data_ptr() in self._pinned):
            self.wait("a copy from unpinned memory")

    def _copy_in(self, source, target, non_blocking=False):
        self.copied(source, target, non_blocking)
        _host(target).copy_(_host(source))
        return target

    def _number_in(self, tensor):
        self.wait("_local_scalar_dense")
        return tensor.held.item()

    def _pin(self, tensor):
        storage = tensor.untyped_storage()
        self._pinned.add(address := storage.data_ptr())
        weakref.finalize(storage, self._pinned.discard, address)
        return tensor

    # What torch and warmkiln ask of a device's module.
    def Event(self, enable_timing=False):
        return _Event(self)

    def current_stream(self, device=None):
        return SimpleNamespace(synchronize=lambda: self.wait("a stream's end"))

    def mem_get_info(self, device):
        return MEMORY, MEMORY

    def get_device_properties(self, index):
        return SimpleNamespace(total_memory=MEMORY)

    def get_device_name(self, device):
        return NAME

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        pass


class _Event:
    def __init__(self, gpu):
        self._gpu, self._at, self._work = gpu, 0.0, 0

    def record(self, stream=None):
        self._at, self._work = time.perf_counter() + self._gpu.backlog(), self._gpu.works

    def query(self):
        return time.perf_counter() >= self._at

    def synchronize(self):
        if self._work == self._gpu.works:  # with nothing queued behind it, the device goes idle
            self._gpu.log.append("wait: the newest event")
        time.sleep(max(0.0, self._at - time.perf_counter()))

    def elapsed_time(self, end):
        assert end.query(), "CUDA cannot time an event that has not happened"
        return 1000 * (end._at - self._at)


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        made = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=torch.device(NAME, 0),
        )
        made.held = values
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        gpu, name, keywords = getattr(torch, NAME), operator._opname, keywords or {}
        tensors = [each for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each)]
        on_host = [each for each in tensors if not isinstance(each, OnDevice)]
        if name == "copy_":
            gpu.copied(arguments[1], arguments[0], arguments[2:] == (True,))
        elif name in _READ_BACK:
            gpu.wait(name)
        elif name in _INDEXING:
            indices = [each for each in arguments[1] if each is not None]
            if not isinstance(arguments[0], OnDevice):
                if any(each.ndim for each in indices):
                    raise RuntimeError("indices should be on the same device as the tensor")
                gpu.wait("an index from the device")
            elif any(not isinstance(i, OnDevice) or i.dtype == torch.bool for i in indices):
                gpu.wait("an index from the host, or a mask")
        elif any(each.ndim for each in on_host) or (on_host and name in ("cat", "stack")):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        lifetimes = keywords.get("device", gpu.device).type == NAME
        if name == "_to_copy" and not lifetimes and not keywords.get("non_blocking"):
            gpu.wait("a copy to the host")
        given = {id(_host(each)): each for each in tensors}
        plain = {key: each for key, each in keywords.items() if key != "pin_memory"}
        result = operator(*tree_map(_host, arguments), **tree_map(_host, plain))

        def placed(each):
            if not torch.is_tensor(each) or not lifetimes:
                return each
            is_given = id(each) in given and operator._schema.is_mutable
            return given[id(each)] if is_given else OnDevice(each)

        return tree_map(placed, result)


def _host(each):
    if isinstance(each, torch.device) and each.type == NAME:
        return torch.device("cpu")
    return each.held if isinstance(each, OnDevice) else each


def _factory(operator):
    def make(*arguments, **keywords):
        keywords = tree_map(_host, keywords) | {"pin_memory": False}
        return OnDevice(operator(*arguments, **keywords))

    return make


def _own(frame):
    return frame.filename == __file__
