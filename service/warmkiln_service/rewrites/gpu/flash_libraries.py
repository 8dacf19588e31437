"""FlashAttention 3 and 4, where they are installed. A plan calls them through this operator."""

from collections.abc import Callable
from importlib import import_module
from types import MappingProxyType

import torch
from torch import Tensor

from warmkiln_service.system.packages import version_of

# By release: its package, and its module.
_LIBRARIES = MappingProxyType(
    {4: ("flash-attn-4", "flash_attn.cute"), 3: ("flash-attn-3", "flash_attn_interface")}
)


def installed() -> dict[int, str]:
    """The version of each, by its release."""
    versions = {release: version_of(package) for release, (package, _) in _LIBRARIES.items()}
    return {release: each for release, each in versions.items() if each}


@torch.library.custom_op("warmkiln::library_attention", mutates_args=())
def library_attention(
    query: Tensor, key: Tensor, values: Tensor, release: int, scale: float
) -> Tensor:
    """Each is [batch, tokens, heads, size]."""
    attend: Callable[..., Tensor | tuple[Tensor, ...]] = import_module(
        _LIBRARIES[release][1]
    ).flash_attn_func
    found = attend(query, key, values, softmax_scale=scale)
    return (found if isinstance(found, Tensor) else found[0]).contiguous()


@library_attention.register_fake
def _(query: Tensor, key: Tensor, values: Tensor, release: int, scale: float) -> Tensor:
    return query.new_empty(*query.shape[:3], values.shape[3])


LIBRARY_ATTENTION = torch.ops.warmkiln.library_attention.default
