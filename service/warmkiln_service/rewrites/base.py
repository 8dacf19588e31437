"""A rewrite swaps a layer for an exact, cheaper one, and lays out its weight to suit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

Layout = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Site:
    """A layer, and the pictures that pass through it at the shape being built."""

    layer: nn.Module
    input_size: tuple[int, ...]
    output_size: tuple[int, ...]


@dataclass(frozen=True)
class Replacement:
    """A new layer. Its parameters keep the names that they have in the checkpoint."""

    layer: nn.Module
    layouts: Mapping[str, str]  # parameter -> layout, for those not used as they are stored


@dataclass(frozen=True)
class Rewrite:
    name: str
    replace: Callable[[Site], Replacement | None]
    layouts: Mapping[str, Layout]
