"""Layers whose weights stay packed, and are widened for each call, in eager or inside a plan."""

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warmkiln_service.models.module_copies import copied
from warmkiln_service.models.quantized.convrot import turned
from warmkiln_service.models.quantized.formats import FORMATS, LEVELS, widened

VALUES, SCALES = "packed", "packed_scales"
BLOCK_SCALES, LEVEL_TABLE = "packed_block_scales", "packed_levels"
# By these names, a graph shows which layers can be multiplied in fp8 or in int8.
FP8_SCALES, INT8_SCALES = "packed_fp8_scales", "packed_int8_scales"
_VALUES_AT_ONCE = 1 << 19
_FEW_TOKENS = 64


class Packing(NamedTuple):
    kind: str  # one of `FORMATS`
    scales: str = ""  # the name of the parameter, if it has one
    blocks: int = 0  # in a row, if they have scales of their own
    group: int = 0  # the size of ConvRot's groups, if it has that
    full_precision: bool = False  # its file says that it must not be multiplied narrow


class PackedLayer(nn.Module):
    """Its `weight` has no columns. Models read only the working type from that."""

    packing: Packing
    shape: torch.Size  # of the weight
    weight: Tensor
    change: Callable[[Tensor], Tensor] | None = None  # LoRAs, to merge into the widened weight

    def widened(self, select: Callable[[Tensor], Tensor] = lambda rows: rows) -> Tensor:
        wide = turned(self._as_stored(select), self.packing.group)
        return (self.change(wide) if self.change else wide).to(self.weight.dtype)

    def _as_stored(self, select: Callable[[Tensor], Tensor] = lambda rows: rows) -> Tensor:
        """In fp32, and still turned if it has ConvRot."""
        held = (getattr(self, name, None) for name in (self.packing.scales, BLOCK_SCALES))
        scales, blocks = (None if each is None else select(each) for each in held)
        levels = getattr(self, LEVEL_TABLE, None)
        return widened(self.packing.kind, select(getattr(self, VALUES)), scales, blocks, levels)


class PackedLinear(PackedLayer, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.change:
            return F.linear(input, self.widened(), self.bias)
        # The product is the same, and most calls have fewer tokens than the weight has rows.
        tokens = turned(input, self.packing.group)
        if torch.compiler.is_compiling() or not getattr(self, VALUES).is_cpu:
            return F.linear(tokens, self._as_stored().to(self.weight.dtype), self.bias)
        if tokens.shape[:-1].numel() <= _FEW_TOKENS:  # then writing the matrix would be most of it
            output = torch.cat([F.linear(tokens, each) for _, each in self._pieces()], -1)
            return output if self.bias is None else output + self.bias
        matrix = self.weight.new_empty(self.shape)
        for rows, piece in self._pieces():
            matrix[rows] = piece
        return F.linear(tokens, matrix, self.bias)

    def _pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """As stored, at the working type.

        A compiler fuses the steps of widening. Without one, a CPU takes them a few rows at a
        time, so that what lies between them stays in its cache.
        """
        step = max(1, _VALUES_AT_ONCE // self.shape[1])
        for start in range(0, self.shape[0], step):
            rows = slice(start, start + step)
            yield rows, self._as_stored(itemgetter(rows)).to(self.weight.dtype)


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
    module = copied(module)
    tied = dict[int, dict[str, Any]]()
    for path, listed in packings.items():
        packing = Packing(*listed)  # a build gets it as JSON
        layer: Any = module.get_submodule(path)
        own = tied.setdefault(id(layer.weight), _parameters(layer.weight.shape, packing))
        layer.__class__ = PACKED_CLASSES[type(layer)]
        layer.shape = layer.weight.shape
        layer.packing = packing
        layer._parameters.update(own)
    return module


def _parameters(shape: torch.Size, packing: Packing) -> dict[str, nn.Parameter]:
    rows = shape[0]
    form = FORMATS[packing.kind]
    forms = {"weight": ([rows, 0], torch.float32)}
    forms[VALUES] = [*shape[:-1], form.packed_columns(shape[-1])], form.dtype
    if packing.scales:
        forms[packing.scales] = [rows, *[1] * (len(shape) - 1)], torch.float32
    if form.block_scales:
        forms[BLOCK_SCALES] = [rows, packing.blocks], form.block_scales
    if form.has_levels:
        forms[LEVEL_TABLE] = [1, LEVELS], torch.float32
    return {
        name: nn.Parameter(torch.empty(size, dtype=dtype, device="meta"), requires_grad=False)
        for name, (size, dtype) in forms.items()
    }
