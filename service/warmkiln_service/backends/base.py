"""The protocol that every compiler sits behind."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from pydantic import BaseModel
from safetensors.torch import load_file
from torch import Tensor, nn

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.config.recipe import Precision, Quantization, Recipe
from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.weights import Weights
from warmkiln_service.rewrites.graph import Trace
from warmkiln_service.system.packages import missing

Tensors = Mapping[str, Tensor]
Signature = Mapping[str, tuple[int, ...]]  # the shape of each fp32 input, by name
Runner = Callable[[Tensors], Tensors]  # a bound engine, or eager PyTorch

# An output with this prefix saves work if it is passed back with the same step-invariant inputs.
MEMO = "memo/"

PlanT = TypeVar("PlanT")


@dataclass(frozen=True)
class ShapeRange:
    """The sizes that a profile's engine takes."""

    least: Signature
    most: Signature
    traced: Signature  # between them, and general: what it is exported at

    @staticmethod
    def from_json(listed: Mapping[str, Mapping[str, list[int]]]) -> "ShapeRange":
        return ShapeRange(**{name: signature_from_json(each) for name, each in listed.items()})


def signature_from_json(listed: Mapping[str, list[int]]) -> Signature:
    return {name: tuple(size) for name, size in listed.items()}


@dataclass(frozen=True)
class BuildSpec:
    """A component at one shape. The module is on the meta device: it has no weights."""

    module: nn.Module
    run: Callable[[nn.Module, Tensors], Tensors]
    signature: Signature
    recipe: Recipe = field(default_factory=Recipe)
    exact: tuple[str, ...] = ()  # inputs that a narrower type would round: timesteps, token ids
    repeated: tuple[str, ...] = ()  # inputs whose second half of rows repeats the first
    invariant_inputs: tuple[str, ...] = ()  # inputs that stay the same through a request
    shape_range: ShapeRange | None = None  # with one, `signature` is the size to be fastest at
    weights_file: Path | None = None  # for a baked recipe
    # A block's weights and inputs have these types, and its results keep their own.
    dtypes: Mapping[str, torch.dtype] | None = None
    trace: Trace | None = None  # of code that only another process has, in place of the module

    def real_weights(self) -> Weights:
        assert self.weights_file, "only a baked recipe's build is given weights"
        tensors = load_file(self.weights_file)
        return Weights(self.module, {name: Stored.of(each) for name, each in tensors.items()})


@dataclass(frozen=True)
class Shared:
    """Files of a plan that are also cached by themselves, for other builds to start from."""

    name: str
    fields: Mapping[str, str]
    files: tuple[str, ...]
    is_graph: bool = False  # it is of one component at one shape; otherwise every build adds to it


@dataclass(frozen=True)
class BackendCapabilities:
    """What the service must know of a backend's ways."""

    precisions: tuple[Precision, ...] = ("fp32", "bf16", "fp16")
    # If it runs on other hardware than the server's device: those that are fast there.
    fast_elsewhere: tuple[Precision, ...] = ()
    starts_cold: bool = False  # an engine's first call is slow, so no request should make it
    traces_in_server: bool = False  # and holds up other requests
    copies_weights: bool = False
    builds_with_weights: bool = False  # made-up ones, of the real sizes
    frees_sizes: bool = False  # it builds block plans, and VAE plans for any size
    unpacks: bool = False  # its plans widen packed weights
    multiplies_int8: bool = False  # so a file of rotated int8 need not be widened
    shared: tuple[Shared, ...] = ()


class BakedInError(Exception):
    """This plan cannot take other weights."""


def refuse_quantization(
    backend: str, recipe: Recipe, known: tuple[Quantization, ...] = (), library: str = ""
) -> None:
    """Unless it is among those that are `known`, and any library that they need is there."""
    if not recipe.quantization:
        return
    if recipe.quantization not in known:
        raise FailedPreconditionError(
            f"quantize has {recipe.quantization}, which {backend} lacks here: inductor has "
            "int8_dynamic, fp8 and on a CPU int8_weights, and openvino has int8_weights and "
            "int4_weights"
        )
    if library and (unavailable := missing(library, library)):
        raise FailedPreconditionError(f"quantize needs {library}, and {unavailable}")


@dataclass(frozen=True)
class Availability:
    """Each field says what is in the way and how to fix it, or is empty."""

    cannot_build: str = ""
    cannot_load: str = ""

    @staticmethod
    def neither(reason: str) -> "Availability":
        return Availability(reason, reason)


class Options(BaseModel, frozen=True):
    """A backend's part of `backend_options`."""

    def for_key(self, leave_out: set[str] | None = None) -> str:
        return json.dumps(self.model_dump(exclude=leave_out), sort_keys=True)


class Backend(Protocol[PlanT]):
    @property
    def name(self) -> str: ...

    @property
    def options(self) -> Options: ...

    @property
    def capabilities(self) -> BackendCapabilities: ...

    def adapt(self, recipe: Recipe, component: str) -> Recipe:
        """As this backend would follow it. Raises if it cannot."""

    def availability(self) -> Availability: ...

    def fingerprint(self) -> Mapping[str, str]:
        """Key fields for all that the backend puts into a plan. Must not need a compiler."""

    def build(self, build_spec: BuildSpec, folder: Path, scratch: Path) -> None:
        """Write the plan's files to `folder`. Runs in a process of its own."""

    def load(self, folder: Path) -> PlanT: ...

    def bind(self, plan: PlanT, weights: Weights) -> Runner:
        """A new callable; others that are bound to the same plan are not changed."""


class BackendClass(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def options_class(self) -> type[Options]: ...

    def __call__(self, device: torch.device, options: Any) -> Backend[Any]: ...
