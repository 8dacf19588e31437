"""A block may branch in Python on a size, and a plan holds only the branch that was traced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from warmkiln_service.backends.blocks.forms import Form, unflatten


class _Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.functions: list[object] = []

    def __torch_function__(
        self, function: Any, types: object, given: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*given, **keywords or {})
        if type(result) is tuple or isinstance(result, Tensor):
            self.functions.append(function)
        return result


def operators_of(
    block: nn.Module, form: Form, sizes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]
) -> list[object]:
    """Those that a block on the meta device calls, in order, for inputs of these sizes."""
    pairs = zip(sizes, dtypes, strict=True)
    given = unflatten(form, (torch.empty(size, dtype=t, device="meta") for size, t in pairs))
    recording = _Recording()
    with recording:
        block(*given[0], **given[1])
    return recording.functions
