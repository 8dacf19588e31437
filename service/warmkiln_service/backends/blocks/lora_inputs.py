"""A block plan's variant that takes each linear layer's LoRA factors as inputs, at any rank."""

from collections.abc import Mapping

from torch import Tensor, nn

from warmkiln_service.backends.base import ShapeRange, Signature, Tensors
from warmkiln_service.models.add_ons.lora.factors import (
    MAX_RANK,
    RANK_MULTIPLE,
    Factors,
    LayerFactors,
    linear_layers,
)

_START = "lora/"
_TRACED_RANK = 2 * RANK_MULTIPLE


def as_inputs(factors: Factors) -> dict[str, Tensor]:
    return {
        f"{_START}{path}/{piece}": tensor
        for path, each in factors.items()
        for piece, tensor in each._asdict().items()
    }


def factors_in(inputs: Tensors) -> Factors:
    paths = dict.fromkeys(name.split("/")[1] for name in inputs if name.startswith(_START))
    return {
        path: LayerFactors(*(inputs[f"{_START}{path}/{piece}"] for piece in LayerFactors._fields))
        for path in paths
    }


def with_factors(shape_range: ShapeRange, block: nn.Module) -> ShapeRange:
    def sizes(own: Signature, rank: int) -> Signature:
        more = as_inputs(_on_meta(block, rank))
        return {**own, **{name: tuple(each.shape) for name, each in more.items()}}

    least = sizes(shape_range.least, RANK_MULTIPLE)
    most = sizes(shape_range.most, MAX_RANK)
    return ShapeRange(least, most, sizes(shape_range.traced, _TRACED_RANK))


def example(block: nn.Module, rank: int) -> Tensors:
    """With noise for the factors, these gains change a layer by about half."""
    factors = dict(_on_meta(block, rank))
    for path, each in factors.items():
        gain = (4 * each.down.numel()) ** -0.5
        factors[path] = each._replace(gains=each.gains.new_full([rank], gain, device="cpu"))
    return as_inputs(factors)


def _on_meta(block: nn.Module, rank: int) -> Mapping[str, LayerFactors]:
    return {p: LayerFactors.blank(each, rank, "meta") for p, each in linear_layers(block).items()}
