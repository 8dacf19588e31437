"""Layers whose weights stay packed, and are widened for each call, in eager or inside a plan."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmkiln_service.models.gguf_types import GGUF_TYPES
from warmkiln_service.models.module_copies import copied
from warmkiln_service.models.packed_tensors import widened

VALUES, SCALES = "packed", "packed_scales"
FP8_SCALES = "packed_fp8_scales"  # by this name, a graph shows which layers to multiply in fp8


class Packing(NamedTuple):
    kind: str  # a type of GGUF's or of torch's
    scales: str = ""  # the name of the parameter, if it has one


class PackedLayer(nn.Module):
    """Its `weight` has no columns. Models read only the working type from that."""

    packing: Packing
    shape: torch.Size  # of the weight
    weight: Tensor
    change: Callable[[Tensor], Tensor] | None = None  # LoRAs, to merge into the widened weight

    def widened(self, select: Callable[[Tensor], Tensor] = lambda rows: rows) -> Tensor:
        kind, name = self.packing
        scales = select(getattr(self, name)) if name else None
        wide = widened(kind, select(getattr(self, VALUES)), scales)
        return (self.change(wide) if self.change else wide).to(self.weight.dtype)


class PackedLinear(PackedLayer, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.widened(), self.bias)


class PackedConv2d(PackedLayer, nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        result: Tensor = self._conv_forward(input, self.widened(), self.bias)
        return result


class PackedEmbedding(PackedLayer, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if self.change:
            return F.embedding(input, self.widened())
        return self.widened(lambda rows: F.embedding(input, rows))


PACKED_CLASSES: Mapping[type, Any] = {
    nn.Linear: PackedLinear,
    nn.Conv2d: PackedConv2d,
    nn.Embedding: PackedEmbedding,
}


def packed_layers(module: nn.Module) -> dict[str, PackedLayer]:
    return {path: each for path, each in module.named_modules() if isinstance(each, PackedLayer)}


def with_packed_layers(module: nn.Module, packings: Mapping[str, Packing]) -> nn.Module:
    """A copy of a meta module. `packings` are by path."""
    module, tied = copied(module), dict[int, dict[str, Any]]()
    for path, (kind, scales) in packings.items():
        layer: Any = module.get_submodule(path)
        own = tied.setdefault(id(layer.weight), _parameters(layer.weight.shape, kind, scales))
        layer.__class__, layer.shape = PACKED_CLASSES[type(layer)], layer.weight.shape
        layer.packing = Packing(kind, scales)
        layer._parameters.update(own)
    return module


def _parameters(shape: torch.Size, kind: str, scales: str) -> dict[str, nn.Parameter]:
    (rows, *rest), gguf = shape, GGUF_TYPES.get(kind)
    forms = {"weight": ([rows, 0], torch.float32)}
    if gguf:
        forms[VALUES] = [rows, rest[0] // gguf.values * gguf.size], torch.uint8
    else:
        forms[VALUES] = [rows, *rest], getattr(torch, kind)
    if scales:
        forms[scales] = [rows, *[1] * len(rest)], torch.float32
    return {
        name: nn.Parameter(torch.empty(size, dtype=dtype, device="meta"), requires_grad=False)
        for name, (size, dtype) in forms.items()
    }
