"""Stand-ins: what a pipeline gets in place of each heavy module."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import nn


class _StandIn(nn.Module):
    """Has its module's class and config but no layers, so nothing done to it reaches them."""

    def __init__(self, original: nn.Module, device: torch.device) -> None:
        nn.Module.__init__(self)
        self.__dict__.update(_original=original, _device=device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_original"], name)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def device(self) -> torch.device:
        device: torch.device = self.__dict__["_device"]
        return device

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Some pipelines read a type from the first."""
        yield nn.Parameter(torch.empty(0, device=self.device), requires_grad=False)

    def to(self, *arguments: object, **keywords: object) -> Self:
        return self


@functools.cache
def _class_for(kind: type) -> type[_StandIn]:
    return type(kind.__name__, (_StandIn, kind), {"__module__": kind.__module__})


def stand_in(
    module: nn.Module, device: torch.device, **methods: Callable[..., object]
) -> nn.Module:
    """Looks like `module`, and has these in place of its methods."""
    kind: type = type(module)
    double = _class_for(kind)(module, device)
    double.__dict__.update(methods)
    return double
