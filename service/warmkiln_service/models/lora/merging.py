"""LoRAs merged into a copy of the weights that they touch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from warmkiln_service.models.lora.matching import Change
from warmkiln_service.models.weights import ChangedWeights, Weights


@dataclass(frozen=True)
class Patch:
    """What one LoRA does to one part. Two are equal if their contents and scales are."""

    digest: str
    scale: float
    name: str = field(compare=False)
    changes: Mapping[str, Change] = field(compare=False)


def merge(base: Weights, patches: Sequence[Patch]) -> ChangedWeights:
    """Each tensor is merged when it is asked for."""
    scaled = defaultdict(list)
    for patch in patches:
        for name, change in patch.changes.items():
            scaled[name].append((patch.scale, change))
    return ChangedWeights(base, {n: partial(_merged, changes=each) for n, each in scaled.items()})


def _merged(weight: Tensor, changes: Sequence[tuple[float, Change]]) -> Tensor:
    """Each change is worked out from the base weight, so their order does not matter.

    The sum is in fp32, and is rounded once.
    """
    result = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for scale, change in changes:
        up, down = change.up.to(result).flatten(1), change.down.to(result).flatten(1)
        if change.mid is not None:
            down = torch.einsum("abk,bi->aik", change.mid.to(result).flatten(2), down).flatten(1)
        if change.magnitude is None:
            result.flatten(1).addmm_(up, down, alpha=scale * change.factor)
        else:
            turned = weight + change.factor * (up @ down).view_as(weight)
            # The scale goes from the base to the trained weight, so that 0 is no DoRA at all.
            result += scale * (_with_lengths(turned, change.magnitude.to(result)) - weight)
    return result.to(weight.dtype)


def _with_lengths(weight: Tensor, lengths: Tensor) -> Tensor:
    # PEFT's are always for outputs, whatever their shape. LyCORIS once kept them for inputs.
    for_inputs = lengths.numel() != len(weight) or (lengths.ndim == 2 and len(lengths) == 1)
    others = [axis for axis in range(weight.ndim) if axis != for_inputs]
    norms: Tensor = torch.linalg.vector_norm(weight, dim=others, keepdim=True)
    return weight * (lengths.view_as(norms) / norms.clamp(min=1e-12))
