"""Compilers. To add one, write it to the protocol in base.py and list it in BACKENDS."""

from collections.abc import Mapping
from itertools import islice
from types import MappingProxyType
from typing import Any

import torch
from pydantic import ValidationError

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted, suggestion
from warmkiln_hosting.settings import problem_in
from warmkiln_service.backends.base import Backend, BackendClass
from warmkiln_service.backends.inductor import InductorBackend
from warmkiln_service.backends.onnxruntime import OnnxRuntimeBackend
from warmkiln_service.backends.openvino import OpenVinoBackend
from warmkiln_service.backends.tensorrt import TensorRtBackend
from warmkiln_service.backends.torch_compile import TorchCompileBackend

EAGER, FASTEST = "eager", "fastest"
OptionTables = Mapping[str, Mapping[str, Any]]  # by backend
_CLASSES: tuple[BackendClass, ...] = (
    InductorBackend,
    TensorRtBackend,
    OpenVinoBackend,
    OnnxRuntimeBackend,
    TorchCompileBackend,
)
# `auto` takes the first that can load plans here.
BACKENDS: Mapping[str, BackendClass] = MappingProxyType({each.name: each for each in _CLASSES})


def open_backends(device: torch.device, tables: OptionTables) -> dict[str, Backend[Any]]:
    """Every one, whether or not it can run here. None is imported or started yet."""
    for name in tables.keys() - BACKENDS.keys():
        advice = suggestion(name, BACKENDS)
        raise _bad_option(f"has the unknown backend {quoted(name)}; {advice}")
    return {name: _open(kind, device, tables.get(name, {})) for name, kind in BACKENDS.items()}


def choose_backend(name: str, backends: Mapping[str, Backend[Any]]) -> list[Backend[Any]] | str:
    """The one to use, or those that `fastest` tries; or the reason why everything runs eager."""
    if name == EAGER:
        return "this server runs with --backend eager"
    if name in ("auto", FASTEST):
        loading = (each for each in backends.values() if not each.availability().cannot_load)
        usable = (each for each in loading if not each.capabilities.traces_in_server)
        first = next(iter(backends.values()))
        return (
            list(islice(usable, None if name == FASTEST else 1)) or first.availability().cannot_load
        )
    check_backend_name(name)
    found = backends[name].availability()
    if found.cannot_load and found.cannot_build:
        raise FailedPreconditionError(found.cannot_load)
    return [backends[name]]


def check_backend_name(name: str) -> None:
    if name not in (known := ["auto", FASTEST, EAGER, *BACKENDS]):
        advice = suggestion(name, known)
        raise InvalidArgumentError(f"unknown backend {quoted(name)}; {advice}", field="backend")


def _open(kind: BackendClass, device: torch.device, table: Mapping[str, Any]) -> Backend[Any]:
    known = kind.options_class.model_fields
    for key in table.keys() - known.keys():
        raise _bad_option(f"has {quoted(key)}, which {kind.name} lacks; {suggestion(key, known)}")
    try:
        return kind(device, kind.options_class.model_validate(table))
    except ValidationError as error:
        place = ".".join(map(str, (kind.name, *error.errors()[0]["loc"][:1])))
        raise _bad_option(f"has a bad {place}: {problem_in(error)}") from None


def _bad_option(problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"backend_options {problem}", field="backend_options")
