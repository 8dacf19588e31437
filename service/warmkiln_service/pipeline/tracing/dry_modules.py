"""Modules that have no weights and do almost no arithmetic, whose results have the right shapes.

The meta device alone would not do: masks and positions must be real, as pipelines branch on them.
"""

import copy
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from warmkiln_service.backends.blocks.forms import flatten, is_record
from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.architecture import architecture_of, without_weights
from warmkiln_service.models.module_copies import filled
from warmkiln_service.models.parts import Part
from warmkiln_service.models.precision import is_of_a_packed_layer, named_tensors, working_dtypes

_HEAVY = F.linear, F.conv2d, F.conv3d, F.embedding, F.scaled_dot_product_attention


class SkippingArithmetic(TorchFunctionMode):
    """On this thread, layers that read large weights give zeros."""

    def __torch_function__(
        self, function: Any, types: object, given: Any = (), keywords: Any = None
    ) -> Any:
        if function not in _HEAVY or not given or given[0].is_meta:
            return function(*given, **keywords or {})
        arguments, named = tree_map_only(Tensor, on_meta, (given, keywords or {}))
        return zeros_like(function(*arguments, **named))


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def dry_module(part: Part, precision: Precision) -> Any:
    """On the CPU. Call it under `SkippingArithmetic`."""
    meta_module = part.value
    if not part.weights:  # its library has replaced its layers by quantised ones
        meta_module = without_weights(type(part.value), architecture_of(part.value))
    dtypes = working_dtypes(meta_module, precision)
    blanks = {
        name: torch.zeros((), dtype=dtypes[name]).expand(each.shape)
        for name, each in named_tensors(meta_module).items()
    }
    blanks |= {name: on_meta(each) for name, each in blanks.items() if is_of_a_packed_layer(name)}
    module = filled(meta_module, blanks)
    results = dict[Hashable, Any]()
    # Such a helper may keep tables on the device that it last ran on.
    vars(module).update({n: copy.copy(each) for n, each in vars(module).items() if is_record(each)})
    for layers in (each for each in module.modules() if isinstance(each, nn.ModuleList)):
        for layer in (each for each in layers if next(each.children(), None) is not None):
            sizes = type(layer), *(each.shape for each in layer.parameters())
            layer.forward = partial(_once, results, sizes, layer.forward)
    if hasattr(module, "generate"):
        vars(module)["generate"] = _generated
    return module


def _once(
    results: dict[Hashable, Any],
    layer: Hashable,
    forward: Callable[..., Any],
    *arguments: object,
    **keywords: object,
) -> Any:
    """Of a stack of like layers, only the first runs."""
    form, tensors = flatten((arguments, keywords))
    if (key := (layer, form, *(each.shape for each in tensors))) not in results:
        results[key] = forward(*arguments, **keywords)
    return results[key]


def _generated(input_ids: Tensor, max_new_tokens: int = 1, **options: object) -> Tensor:
    return F.pad(input_ids, (0, max_new_tokens))
