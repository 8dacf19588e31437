"""Compilers. To add one, write it to the protocol in base.py and list it in BACKENDS."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted, suggestion
from warmkiln_service.backends.base import Backend
from warmkiln_service.backends.inductor import InductorBackend

EAGER = "eager"
# `auto` takes the first that can load plans here.
BACKENDS: Mapping[str, Callable[[torch.device], Backend[Any]]] = MappingProxyType(
    {InductorBackend.name: InductorBackend}
)


def choose_backend(name: str, device: torch.device) -> Backend[Any] | str:
    """The backend to use, or the reason why everything runs eager."""
    if name == EAGER:
        return "this server runs with --backend eager"
    if name != "auto" and name not in BACKENDS:
        known = suggestion(name, ["auto", EAGER, *BACKENDS])
        raise InvalidArgumentError(f"unknown backend {quoted(name)}; {known}", field="backend")
    obstacles = []
    for candidate in BACKENDS if name == "auto" else [name]:
        backend = BACKENDS[candidate](device)
        if not (obstacle := backend.availability().cannot_load):
            return backend
        obstacles.append(obstacle)
    if name != "auto":
        raise FailedPreconditionError(obstacles[0])
    return "; ".join(obstacles)
