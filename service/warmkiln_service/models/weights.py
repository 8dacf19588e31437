"""A component's tensors, as stored and in the layouts that engines want."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from weakref import WeakValueDictionary

from safetensors.torch import save_file
from torch import Tensor, nn

from warmkiln_service.models import paging

Names = tuple[str, ...]


class Weights:
    """Engines of every shape share one copy of each layout, which goes when the last one does."""

    def __init__(self, module: nn.Module, tensors: Mapping[str, Tensor] | None = None) -> None:
        """`tensors` are for a module that has none of its own."""
        self.module = module
        self._stored = {n: each.detach() for n, each in (tensors or named_tensors(module)).items()}
        self._laid_out: WeakValueDictionary[tuple[Names, str], Tensor] = WeakValueDictionary()
        self._lock = threading.Lock()

    def stored(self, name: str) -> Tensor:
        return self._stored[name]

    def owner(self, name: str) -> "Weights":
        """The same object wherever the tensor is the same."""
        return self

    def save(self, file: Path) -> None:
        save_file({name: each.cpu().contiguous() for name, each in self._stored.items()}, file)

    def mapped_copies(self, folder: Path) -> dict[str, Tensor]:
        return paging.mapped_copies(self._stored, folder)

    def adopt(self, copies: Mapping[str, Tensor]) -> None:
        """In place of equal tensors. Call it on the thread that runs the module."""
        own = named_tensors(self.module)
        self._stored = self._stored | dict(copies)
        for name, each in copies.items():
            own[name].data = each

    def let_go(self) -> None:
        paging.page_out(self._stored.values())

    def laid_out(self, names: Names, layout: str, transform: Callable[..., Tensor]) -> Tensor:
        with self._lock:
            tensor = self._laid_out.get((names, layout))
            if tensor is None:
                tensor = self._laid_out[names, layout] = transform(*map(self.stored, names))
            return tensor


class ChangedWeights(Weights):
    """Some tensors in place of the base's. The rest, and their layouts, are the base's own."""

    def __init__(self, base: Weights, changed: Mapping[str, Tensor]) -> None:
        super().__init__(_with_parameters(base.module, changed))
        self.size = sum(tensor.nbytes for tensor in changed.values())
        self._base = base
        self._changed = frozenset(changed)

    def owner(self, name: str) -> Weights:
        return self if name in self._changed else self._base

    def laid_out(self, names: Names, layout: str, transform: Callable[..., Tensor]) -> Tensor:
        if self._changed.isdisjoint(names):
            return self._base.laid_out(names, layout, transform)
        return super().laid_out(names, layout, transform)


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _with_parameters(module: nn.Module, changed: Mapping[str, Tensor]) -> nn.Module:
    """A copy of the module's outline, which shares every tensor but these."""
    replaced = {
        id(module.get_parameter(name)): nn.Parameter(tensor, requires_grad=False)
        for name, tensor in changed.items()
    }

    # deepcopy would take a third of a second for a UNet.
    def outline(original: nn.Module) -> nn.Module:
        twin = copy.copy(original)
        for name, held in vars(original).items():
            if type(held) in (dict, OrderedDict, set):  # its children, tensors and hooks
                vars(twin)[name] = held.copy()
        for name, parameter in original._parameters.items():
            twin._parameters[name] = replaced.get(id(parameter), parameter)
        for name, child in original._modules.items():
            twin._modules[name] = None if child is None else outline(child)
        return twin

    return outline(module)
