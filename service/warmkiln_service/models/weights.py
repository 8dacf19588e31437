"""A component's tensors, as stored and in the layouts that engines want."""

import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

from torch import Tensor, nn


class Weights:
    """Engines of every shape share one copy of each layout, which goes when the last one does."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._stored = {name: tensor.detach() for name, tensor in named_tensors(module).items()}
        self._laid_out: WeakValueDictionary[tuple[str, str], Tensor] = WeakValueDictionary()
        self._lock = threading.Lock()

    def stored(self, name: str) -> Tensor:
        return self._stored[name]

    def laid_out(self, name: str, layout: str, transform: Callable[[Tensor], Tensor]) -> Tensor:
        with self._lock:
            tensor = self._laid_out.get((name, layout))
            if tensor is None:
                tensor = self._laid_out[name, layout] = transform(self._stored[name])
            return tensor


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())
