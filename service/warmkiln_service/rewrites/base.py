"""A rewrite swaps part of a graph for a cheaper equivalent, and may lay out a weight to suit."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from warmkiln_service.config.recipe import Quantization, Recipe, Target
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.rewrites.graph import Graph, value
from warmkiln_service.rewrites.tuning import Tuner

Layout = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Context:
    recipe: Recipe
    tuner: Tuner
    repeated: tuple[str, ...] = ()  # inputs whose second half of rows repeats the first
    invariant_inputs: tuple[str, ...] = ()  # inputs that stay the same through a request
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    conv_1x1_as_mm: bool = True

    def suits_kernels(self, *operands: Node | None) -> bool:
        """A plan's kernels take only its own precision, and a model may keep some layers wider."""
        dtype = DTYPES[self.recipe.precision]
        return all(each is None or value(each).dtype == dtype for each in operands)


@dataclass(frozen=True)
class Rewrite:
    name: str
    # Yields each node that it has an equivalent for, with that equivalent.
    find: Callable[[Graph, Context], Iterator[tuple[Node, Node]]]
    # A layout never depends on the shape or on a timing, so all of a model's engines share it.
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    uses_kernels: bool = False  # the C++ ones, which have no fp16
    enlarges_weights: bool = False
    targets: tuple[Target, ...] = ("cpu",)
    for_profiles: bool = False  # it writes no input's size into the graph
    methods: tuple[
        Quantization, ...
    ] = ()  # it is lossy, and runs only if one of these is asked for
