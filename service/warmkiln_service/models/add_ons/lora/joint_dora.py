"""A DoRA along the inputs of a fused layer. Each column runs through several of our layers."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from warmkiln_service.models.add_ons.lora.changes import Rescaled
from warmkiln_service.models.add_ons.lora.overlaps import Claim
from warmkiln_service.models.module_copies import filled
from warmkiln_service.models.precision import named_tensors
from warmkiln_service.models.quantized.packed_layers import PackedLayer
from warmkiln_service.models.weights import CPU, Weights


def at_lengths(claims: Sequence[Claim], lengths: Tensor, weights: Weights) -> list[Claim]:
    """`claims` are one key's, without its DoRA. The weights are read at the first merge."""
    members = [each for each in claims if each.tensor.endswith(".weight")]

    @functools.cache
    def gains() -> Tensor:
        squares = torch.stack([_turned(each, weights).square().sum(0) for each in members])
        return lengths.float().flatten() / squares.sum(0).sqrt().clamp(min=1e-12)

    return [
        replace(each, change=Rescaled(each.change, lengths.numel(), gains))
        if each.tensor.endswith(".weight")
        else each
        for each in claims
    ]


def _turned(claim: Claim, weights: Weights) -> Tensor:
    whole = _weight_at(claim.tensor.removesuffix(".weight"), weights)
    base = whole[claim.rows.start : claim.rows.stop] if claim.rows else whole
    claim.change.add_to(turned := base.clone(), base, 1.0)
    return turned


def _weight_at(path: str, weights: Weights) -> Tensor:
    layer = weights.meta_module.get_submodule(path)
    held = {name: weights.read(f"{path}.{name}", "fp32", CPU) for name in named_tensors(layer)}
    real = filled(layer, held)
    return real.widened() if isinstance(real, PackedLayer) else held["weight"]
