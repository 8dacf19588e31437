"""Moves tensors to a GPU without waiting for it.

An ordinary copy in either direction waits until the GPU has done all that it was given.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from warmkiln_service.models.weights import CPU


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def without_waiting(device: torch.device) -> AbstractContextManager[object]:
    """For diffusers' own code on this thread."""
    return nullcontext() if device.type == "cpu" else _VectorsOnHost(device)


class _VectorsOnHost(TorchFunctionMode):
    """Schedulers send timesteps and sigmas to the device, and then search and index them there.

    Here a number or a vector stays on the host until it meets a tensor of the device. All else is
    uploaded at once.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, function: Any, types: object, given: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        places = {each.device.type for each in _tensors_in((*given, *keywords.values()))}
        if self._device.type in places:
            if "cpu" in places:
                kept = given[: _changes_its_first(function)]
                given = *kept, *map(self._uploaded, given[len(kept) :])
                keywords = {name: self._uploaded(each) for name, each in keywords.items()}
        elif self._sends(function, given, keywords):
            made = function(
                *map(self._on_host, given), **{n: self._on_host(v) for n, v in keywords.items()}
            )
            return upload(made, self._device) if made.ndim > 1 else made
        return function(*given, **keywords)

    def _sends(self, function: Any, given: Any, keywords: Any) -> bool:
        """Whether the call makes a tensor on the device, and waits to do so."""
        targets = [keywords.get("device")]
        if function is Tensor.to:
            targets += given[1:2]
        return any(map(self._is_the_device, targets)) and not keywords.get("non_blocking")

    def _is_the_device(self, value: object) -> bool:
        return isinstance(value, torch.device) and value == self._device

    def _on_host(self, value: object) -> object:
        return CPU if self._is_the_device(value) else value

    def _uploaded(self, value: object) -> object:
        """A kernel takes a single number as it is, unless that is in a list to be joined."""
        if type(value) in (list, tuple):
            assert isinstance(value, list | tuple)
            return type(value)(upload(v, self._device) if torch.is_tensor(v) else v for v in value)
        return upload(value, self._device) if isinstance(value, Tensor) and value.ndim else value


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for each in values:
        if isinstance(each, Tensor):
            yield each
        elif type(each) in (list, tuple):
            yield from _tensors_in(each)


def _changes_its_first(function: Any) -> bool:
    """The change would be made to the uploaded copy, and lost."""
    name: str = function.__name__
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
