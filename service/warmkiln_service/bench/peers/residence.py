"""A peer whose model does not fit in memory loads its components in turn, and is not timed then."""

import gc
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import psutil
import torch
from torch import nn

from warmkiln_hosting.allocator import return_freed_memory

T = TypeVar("T")
_USABLE_SHARE = 0.75  # of the machine's memory


class Residence:
    def __init__(self) -> None:
        self.takes_turns = False
        self.loading_seconds = 0.0
        self._held: dict[Hashable, Any] = {}
        self._leaving = ExitStack()
        self._stored: dict[nn.Module, list[torch.Tensor]] = {}

    def loaded(self, key: Hashable, load: Callable[[], AbstractContextManager[T]]) -> T:
        if key not in self._held:
            started = time.perf_counter()
            if self.takes_turns:
                self._held.clear()
                self._leaving.close()
                gc.collect()
                return_freed_memory()
            self._held[key] = self._leaving.enter_context(load())
            self.loading_seconds += time.perf_counter() - started
        found: T = self._held[key]
        return found

    def take_over(self, pipeline: Any) -> None:
        """Its large modules have their files' types, and are widened to fp32 when they are used."""
        modules = large_modules(pipeline).values()
        size = sum(4 * each.numel() for module in modules for each in module.parameters())
        self.takes_turns = size > _USABLE_SHARE * psutil.virtual_memory().total
        for module in modules:
            self._stored[module] = [each.data for each in module.parameters()]
            _empty(module)

    def widen_for_each_call(self) -> None:
        def load(module: nn.Module, *given: object) -> None:
            self.loaded(module, partial(self.widened, module))

        for module in self._stored:
            module.register_forward_pre_hook(load)

    @contextmanager
    def widened(self, module: nn.Module) -> Iterator[None]:
        for each, stored in zip(module.parameters(), self._stored[module], strict=True):
            each.data = stored.float()
        try:
            yield
        finally:
            _empty(module)


def large_modules(pipeline: Any) -> dict[str, nn.Module]:
    held = pipeline.components.items()
    return {name: each for name, each in held if isinstance(each, nn.Module) and name != "vae"}


def _empty(module: nn.Module) -> None:
    """A pipeline reads a module's type from its first weight, before it calls it."""
    for each in module.parameters():
        each.data = torch.empty(0)
