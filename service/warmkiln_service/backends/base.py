"""The protocol that every compiler sits behind."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from warmkiln_service.models.weights import Weights
from warmkiln_service.recipe import Recipe, Target

Tensors = Mapping[str, Tensor]
Signature = Mapping[str, tuple[int, ...]]  # the shape of each fp32 input, by name
Runner = Callable[[Tensors], Tensors]  # a bound engine, or eager PyTorch

# An output with this prefix saves work if it is passed back while the lasting inputs are the same.
MEMO = "memo/"

PlanT = TypeVar("PlanT")


@dataclass(frozen=True)
class Blueprint:
    """A component at one shape. The module is on the meta device: it has no weights."""

    module: nn.Module
    run: Callable[[nn.Module, Tensors], Tensors]
    signature: Signature
    recipe: Recipe = field(default_factory=Recipe)
    exact: tuple[str, ...] = ()  # inputs that a narrower type would round: timesteps, token ids
    repeated: tuple[str, ...] = ()  # inputs whose second half of rows repeats the first
    lasting: tuple[str, ...] = ()  # inputs that stay the same through a request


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
    def target(self) -> Target:
        """Says which rewrites suit it."""

    @property
    def starts_cold(self) -> bool:
        """Whether an engine's first call is slow, so that no request should make it."""

    def availability(self) -> Availability: ...

    def fingerprint(self) -> Mapping[str, str]:
        """Key fields for all that the backend puts into a plan. Must not need a compiler."""

    def build(self, blueprint: Blueprint, folder: Path, scratch: Path) -> None:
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
