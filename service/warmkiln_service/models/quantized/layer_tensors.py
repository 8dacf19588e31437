"""One weight of a file, with the tensors that lie beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warmkiln.errors import quoted
from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.quantized.formats import type_name
from warmkiln_service.models.quantized.refusals import UnusableError


@dataclass(frozen=True)
class LayerTensors:
    """What is taken leaves `left`, which is the rest of the file. Nothing is read."""

    start: str  # of the names
    weight: Stored
    left: dict[str, Stored]

    def has(self, ending: str) -> bool:
        return self.start + ending in self.left

    def take(self, ending: str) -> Stored:
        if not self.has(ending):
            raise UnusableError(f"is {form_of(self.weight)} with no {quoted(ending)}")
        return self.left.pop(self.start + ending)

    def take_as(self, ending: str, shape: Sequence[int], *dtypes: torch.dtype) -> Stored:
        found = self.take(ending)
        if found.shape != tuple(shape) or found.dtype not in dtypes:
            raise UnusableError(
                f"has a {quoted(ending)} of {form_of(found)}, "
                f"where {type_name(dtypes[0])} {list(shape)} belongs"
            )
        return found

    def row_scales(self, ending: str) -> Stored:
        """From one number, or one for each row. They have as many sides as the weight."""
        scale = self.take(ending)
        (rows, *rest) = self.weight.shape
        count = scale.shape.numel()
        is_wide = scale.dtype.is_floating_point
        if not is_wide or not (count == 1 or count == rows == scale.shape[0]):
            raise UnusableError(
                f"is {form_of(self.weight)} with a {quoted(ending)} of {form_of(scale)}, "
                "where one number or one for each row belongs"
            )
        shape = [rows, *[1] * len(rest)]
        return derived(shape, torch.float32, lambda: scale.read().float().flatten().expand(rows))


def derived(shape: Sequence[int], dtype: torch.dtype, make: Callable[[], Tensor]) -> Stored:
    """It is worked out whenever it is read."""
    return Stored(torch.Size(shape), dtype, lambda: make().reshape(*shape).contiguous())


def form_of(stored: Stored) -> str:
    return f"{type_name(stored.dtype)} {list(stored.shape)}"
