"""LoRAs merged into a copy of the weights that they touch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from warmkiln_service.models.lora.changes import Change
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
        change.add_to(result, weight, scale)
    return result.to(weight.dtype)
