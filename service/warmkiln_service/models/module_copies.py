"""Quick copies of a module, so that the one that is shared never changes."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from warmkiln_service.models.precision import named_tensors


def with_children(module: nn.Module, **children: Any) -> Any:
    """It shares all the others."""
    changed = copy.copy(module)
    changed.__dict__["_modules"] = module._modules | children
    return changed


def copied(meta_module: nn.Module) -> nn.Module:
    """Its layers are its own, and its tensors are shared."""
    return filled(meta_module, named_tensors(meta_module))


def filled(meta_module: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """deepcopy would take a third of a second for a UNet."""
    given: dict[int, Any] = {id(each): tensors[n] for n, each in named_tensors(meta_module).items()}
    copies = {original: copy.copy(original) for original in meta_module.modules()}
    for original, materialized in copies.items():
        for name, held in vars(original).items():
            if type(held) in (dict, OrderedDict, set):  # its children, tensors and hooks
                vars(materialized)[name] = held.copy()
        for table in (materialized._parameters, materialized._buffers):
            table.update(
                {name: given[id(each)] for name, each in table.items() if each is not None}
            )
        materialized._modules.update(
            {n: copies[m] for n, m in original._modules.items() if m is not None}
        )
    return copies[meta_module]
