"""The hooks of torch, accelerate and diffusers: going beneath them, and running offloading's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.hooks.group_offloading import GroupOffloadingHook, LayerExecutionTrackerHook
from torch import nn
from torch.nn.modules import module as torch_module

from warmkiln_service.acceleration.refusals import EagerError

Offloading = Sequence[tuple[nn.Module, Any]]  # layers, each with its group's hook


def innermost_forward(module: nn.Module) -> Any:
    """What its hooks end by calling."""
    holder, name = _places_of_forward(module)[-1]
    return getattr(holder, name)


def replace_forward(module: nn.Module, old: Any, new: Callable[..., Any]) -> None:
    """Wherever `old` now is. The hooks around it stay, and can be removed in any order."""
    for holder, name in _places_of_forward(module):
        if getattr(holder, name) == old:
            setattr(holder, name, new)
    if "forward" in vars(module) and is_its_classes(module, module.forward):
        del module.forward


def is_its_classes(module: nn.Module, forward: Any) -> bool:
    is_bound = getattr(forward, "__self__", None) is module
    return is_bound and getattr(forward, "__func__", None) is type(module).forward


def _places_of_forward(module: nn.Module) -> list[tuple[object, str]]:
    """From the outside in."""
    places: list[tuple[object, str]] = [(module, "forward")]
    if "_old_forward" in vars(module):
        places.append((module, "_old_forward"))
    registry = vars(module).get("_diffusers_hook")
    for each in reversed(registry._fn_refs if registry else ()):
        places.append((each, "original_forward" if each.original_forward else "forward"))
    # The two libraries' hooks may be in either order, and only the innermost is a bound method.
    return sorted(places, key=lambda place: hasattr(getattr(*place), "__self__"))


def offloading_of(layer: nn.Module, path: str) -> Any:
    """An inner layer's hook for group offloading, if any. A plan would skip any other hook."""
    registry = vars(layer).get("_diffusers_hook")
    hooks = list(registry.hooks.values()) if registry else []
    if any(type(each) is LayerExecutionTrackerHook for each in hooks):
        raise EagerError("offloading is learning the order of its layers", is_quiet=True)
    is_only_offloaded = all(type(each) is GroupOffloadingHook for each in hooks)
    has_torchs = layer._forward_hooks or layer._forward_pre_hooks
    if has_torchs or "_hf_hook" in vars(layer) or not is_only_offloaded:
        raise EagerError("a layer has a hook", path)
    is_wrapped_again = hooks and not isinstance(layer.forward, partial)
    if is_wrapped_again or not is_its_classes(layer, innermost_forward(layer)):
        raise EagerError("a layer's forward was replaced", path)
    return hooks[0] if hooks else None


def check_no_global_hooks() -> None:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise EagerError("there is a hook on every module")


def is_offloaded(module: nn.Module) -> bool:
    """Whether its weights may be gone when its call has ended."""
    return any({"_hf_hook", "_diffusers_hook"} & vars(each).keys() for each in module.modules())


@contextmanager
def onloaded(offloading: Offloading) -> Iterator[None]:
    """Brings all the groups at once, through their own hooks, which also prefetch the next."""
    _check_room(offloading)
    try:
        for layer, hook in offloading:
            hook.pre_forward(layer)
        for stream in {hook.group.stream for _, hook in offloading} - {None}:
            stream.synchronize()
        yield
    finally:
        for layer, hook in offloading:
            hook.post_forward(layer, None)


def _check_room(offloading: Offloading) -> None:
    device = torch.device(offloading[0][1].group.onload_device if offloading else "cpu")
    if device.type == "cpu":
        return
    groups = {hook.group for _, hook in offloading}
    size = sum(p.nbytes for each in groups for layer in each.modules for p in layer.parameters())
    library = torch.get_device_module(device)
    unused = library.memory_reserved(device) - library.memory_allocated(device)
    # As much again, for the layouts of its weights and for its work.
    if 2 * size > library.mem_get_info(device)[0] + unused:
        raise EagerError("its plan needs all its offloaded groups at once, and they do not fit")
