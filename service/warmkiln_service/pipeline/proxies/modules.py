"""Proxy modules: what a pipeline gets in place of each heavy module."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

_CALLED = "forward", "encode", "decode"
# Times, positions and finished pictures, which a narrower type would round.
_EXACT = re.compile(r"timestep|rotary|freqs|ids$|coords$|^images$")


class Proxy(nn.Module):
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

    def cache_context(self, *arguments: object, **keywords: object) -> nullcontext[None]:
        """It tells diffusers' own step caches which branch runs, and a module here has none."""
        return nullcontext()

    def _reset_stateful_cache(self) -> None:
        pass


@functools.cache
def _class_for(base: type, kind: type) -> type[Proxy]:
    bases = (kind,) if issubclass(kind, base) else (base, kind)
    return type(kind.__name__, bases, {"__module__": kind.__module__})


def proxy_module(
    module: nn.Module,
    device: torch.device,
    base: type = Proxy,
    /,
    **methods: Callable[..., object],
) -> nn.Module:
    """Looks like `module`, and has these in place of its methods."""
    kind: type = type(module)
    double = _class_for(base, kind)(module, device)
    double.__dict__.update(methods)
    return double


def as_if_fp32(module: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """For a pipeline that calls `module` itself, so that its latents and noise stay in fp32."""
    if dtype == torch.float32:
        return module
    methods = {n: _narrowing(getattr(module, n), dtype) for n in _CALLED if hasattr(module, n)}
    double = proxy_module(module, device, **methods)
    double._modules = module._modules  # some pipelines look through the layers
    return double


def _narrowing(method: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    names = inspect.signature(method).parameters

    def narrowed(name: str, given: object) -> Any:
        # A vector is a time or a scale for each row, which a model embeds in fp32.
        return given if _EXACT.search(name) else floats_as(dtype, given, fewest_sides=2)

    @functools.wraps(method)
    def call(*arguments: object, **keywords: object) -> Any:
        given = map(narrowed, itertools.chain(names, itertools.repeat("")), arguments)
        result = method(*given, **{name: narrowed(name, each) for name, each in keywords.items()})
        return floats_as(torch.float32, result)

    return call


def floats_as(dtype: torch.dtype, held: object, fewest_sides: int = 0) -> Any:
    def cast(each: torch.Tensor) -> torch.Tensor:
        return each.to(dtype) if each.is_floating_point() and each.ndim >= fewest_sides else each

    return tree_map_only(torch.Tensor, cast, held)
