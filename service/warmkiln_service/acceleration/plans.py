"""A loaded plan as a script calls it, whether a script or a server built it."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warmkiln_service.acceleration.specs import CallSpec
from warmkiln_service.backends.base import Backend, Tensors
from warmkiln_service.backends.blocks import named
from warmkiln_service.backends.blocks.branches import operators_of
from warmkiln_service.backends.blocks.forms import Form
from warmkiln_service.backends.calls.contract import Contract, Sizes, free_sides_of, is_within
from warmkiln_service.backends.calls.running import run_call
from warmkiln_service.backends.interface import Interface, Slot
from warmkiln_service.models.precision import named_tensors
from warmkiln_service.models.weights import Weights

_REMEMBERED_SIZES = 4096


class CallPlan:
    def __init__(self, spec: CallSpec, backend: Backend[Any], folder: Path) -> None:
        self._device = spec.device
        self._backend = backend
        self._loaded = backend.load(folder)
        self._lock = threading.Lock()  # a plan has one set of working buffers
        interface = Interface.read(folder)
        self.terms = _ServersTerms(spec, interface) if spec.servers_kind else Contract.read(folder)
        self.takes = lru_cache(_REMEMBERED_SIZES)(self.terms.takes)

    def run(self, weights: Weights, inputs: Tensors) -> list[Tensor]:
        is_on_a_gpu = self._device.type != "cpu"
        place = torch.accelerator.device_index(self._device.index) if is_on_a_gpu else nullcontext()
        with self._lock, place:
            return list(self._backend.bind(self._loaded, weights)(inputs).values())


class _ServersTerms:
    """A server's block plan has no contract: it was made for the calls of the server's pipeline."""

    def __init__(self, spec: CallSpec, interface: Interface) -> None:
        self._call = call = spec.call
        slots = {each.source.name: each for each in interface.inputs}
        # The plan has no slot for a tensor that it does not read.
        self._read = [at for at in range(len(call.sizes)) if str(at) in slots]
        own = [slots[str(at)] for at in self._read]
        self._traced: Sizes = tuple(each.shape for each in own)
        self._least: Sizes = tuple(each.least for each in own)
        self._most: Sizes = tuple(each.most for each in own)
        self._has_its_types = _has_types_of(interface, named_tensors(call.module))
        self._unread = {at: size for at, size in enumerate(call.sizes) if at not in self._read}

    def takes(self, sizes: Sizes) -> bool:
        read = tuple(sizes[at] for at in self._read)
        if not (self._has_its_types and is_within(read, self._least, self._most)):
            return False
        # Sides that were traced as equal are one symbol, so neither may be broadcast now.
        traced, given = (free_sides_of(e, self._least, self._most) for e in (self._traced, read))
        if len(set(zip(traced, given, strict=True))) != len(set(traced)):
            return False
        return self._operators(sizes) == self._traced_operators and self._outcome[1]

    @property
    def least(self) -> Sizes:
        return self._with_unread(self._least)

    @property
    def most(self) -> Sizes:
        return self._with_unread(self._most)

    @property
    def results(self) -> Form:
        return self._outcome[0]

    @cached_property
    def _outcome(self) -> tuple[Form, bool]:
        """The form of its result, and whether it left its arguments alone."""
        call = self._call
        pairs = zip(call.sizes, call.dtypes, strict=True)
        inputs = named([torch.empty(size, dtype=dtype, device="meta") for size, dtype in pairs])
        form = run_call(call.form, call.module, inputs)[0]
        return form, form[2] == ("plain", None)

    @cached_property
    def _traced_operators(self) -> list[object] | None:
        return self._operators(self._with_unread(self._traced)) or None

    def _with_unread(self, read: Sizes) -> Sizes:
        sizes = dict(zip(self._read, read, strict=True)) | self._unread
        return tuple(size for _, size in sorted(sizes.items()))

    def _operators(self, sizes: Sizes) -> list[object]:
        """Empty if the block cannot be called so."""
        call = self._call
        try:
            return operators_of(call.module, call.form, sizes, call.dtypes)
        except (RuntimeError, ValueError):
            return []


def _has_types_of(interface: Interface, weights: Mapping[str, Tensor]) -> bool:
    """A model that was cast with `.to()` has none of the layers that a server keeps in fp32."""
    slots: list[Slot] = [each for each in interface.arguments if each.source.kind == "weight"]
    return all(weights[each.source.name].dtype == each.torch_dtype for each in slots)
