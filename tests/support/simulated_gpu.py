"""A device that computes on the CPU, and may lag behind the host. The null driver does neither.

torch lets a process add one device for good, so it has a process of its own: see `process`.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "simulated"
MEMORY = 80 << 30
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
    from warmkiln_service.system.quiet import quiet_libraries

    quiet_libraries()
    from warmkiln_service.backends.onnxruntime import providers
    from warmkiln_service.engines import setup

    gpu = SimulatedGpu()
    setup.choose_device = lambda name: gpu.device
    providers.provider_for = lambda device, options: providers.CPU


def _run(task, *arguments):
    gpu = getattr(torch, NAME)
    gpu.idle_waits = 0
    gpu.lag = 0.0
    return task(gpu, *arguments)


class SimulatedGpu:
    """It is torch's module for the device, as `torch.cuda` is for that one."""

    def __init__(self):
        self.idle_waits = 0  # for an event with no work behind it
        self.lag = 0.0  # the seconds that `work` takes on the device, and none on the host
        self.works = 0
        self._free_at = 0.0
        _setup_privateuseone_for_python_backend(NAME, self)
        self.device = torch.device(NAME, 0)
        self._kernels = torch.library.Library("aten", "IMPL")
        for name in _FACTORIES:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            self._kernels.impl(name, _factory(operator), "PrivateUse1")
        self._kernels.impl("_copy_from", self._copy_in, "PrivateUse1")
        self._kernels.impl("_local_scalar_dense", self._number_in, "PrivateUse1")
        torch.Tensor.pin_memory = torch.Tensor.clone
        torch.accelerator.set_device_index = lambda device: None
        torch.accelerator.empty_cache = lambda: None

    def work(self):
        self.works += 1
        self._free_at = max(self._free_at, time.perf_counter()) + self.lag

    def backlog(self):
        """The seconds of work that the device has been given and has not done."""
        return max(0.0, self._free_at - time.perf_counter())

    def _copy_in(self, source, target, non_blocking=False):
        _host(target).copy_(_host(source))
        return target

    def _number_in(self, tensor):
        return tensor.held.item()

    # What torch and warmkiln ask of a device's module.
    def Event(self, enable_timing=False):
        return _Event(self)

    def current_stream(self, device=None):
        return SimpleNamespace(synchronize=lambda: time.sleep(self.backlog()))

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
        self._gpu.idle_waits += self._work == self._gpu.works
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
        gpu, keywords = getattr(torch, NAME), keywords or {}
        tensors = [each for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each)]
        stays = keywords.get("device", gpu.device).type == NAME
        given = {id(_host(each)): each for each in tensors}
        plain = {key: each for key, each in keywords.items() if key != "pin_memory"}
        result = operator(*tree_map(_host, arguments), **tree_map(_host, plain))

        def placed(each):
            if not torch.is_tensor(each) or not stays:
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
