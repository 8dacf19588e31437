"""Hints: what a transformer's ControlNet gives, to be added to the results of its blocks."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from warmkiln_service.backends.base import Tensors

HINT = "hint/"
# The transformers' own arguments for them.
BLOCKS, SINGLE_BLOCKS = "controlnet_block_samples", "controlnet_single_block_samples"


def named_hints(argument: str, numbered: Iterable[tuple[int, Tensor]]) -> dict[str, Tensor]:
    return {f"{HINT}{argument}/{at}": each for at, each in numbered}


def hints_among(tensors: Tensors) -> dict[str, Tensor]:
    return {name: each for name, each in tensors.items() if name.startswith(HINT)}


def as_arguments(inputs: Tensors) -> dict[str, Any]:
    """Each argument's hints become one table, by their numbers."""
    arguments: dict[str, Any] = {}
    for name, each in inputs.items():
        if name.startswith(HINT):
            _, argument, at = name.split("/")
            arguments.setdefault(argument, {})[int(at)] = each
        else:
            arguments[name] = each
    return arguments


def with_output(hints: Tensors) -> Tensors:
    """A result must not be returned twice, and the output is what is checked for NaN."""
    *_, last = hints.values()
    return {"output": last.mean(1), **hints}
