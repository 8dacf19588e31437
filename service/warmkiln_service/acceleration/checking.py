"""Compares a plan with eager PyTorch, on a call that the script really made."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from warmkiln.errors import BuildFailedError
from warmkiln_service.acceleration.live_weights import LiveWeights, sampled_digest
from warmkiln_service.acceleration.plans import CallPlan
from warmkiln_service.acceleration.specs import CallSpec
from warmkiln_service.backends.base import Tensors
from warmkiln_service.backends.blocks import lora_inputs, named
from warmkiln_service.backends.calls.running import run_call
from warmkiln_service.engines.loading.rounding import RoundedToTf32
from warmkiln_service.engines.loading.tolerance import checked_error
from warmkiln_service.models.add_ons.lora.factors import RANK_MULTIPLE
from warmkiln_service.models.module_copies import filled


@dataclass
class SeenCall:
    inputs: list[Tensor]
    weights: Mapping[str, Tensor]

    def keep(self, is_offloaded: bool) -> None:
        """For a check after the call has ended. Offloaded weights must not be held on the GPU."""
        self.inputs = [each.detach().to("cpu", copy=True) for each in self.inputs]
        self.weights = {
            name: each.detach().cpu() if is_offloaded else each.detach()
            for name, each in self.weights.items()
        }


class _Widening(TorchFunctionMode):
    """Swaps each blank for its weight as it is used, so that no whole copy in fp32 is made."""

    def __init__(self, weights: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._weights = weights  # by their blanks' ids

    def __torch_function__(
        self, function: Any, types: object, given: Any = (), keywords: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") != "__get__" or function.__self__.__name__ in _VIEWS:
            given, keywords = tree_map_only(Tensor, self._real, (given, keywords))
        return function(*given, **keywords or {})

    def _real(self, tensor: Tensor) -> Tensor:
        return self._weights[id(tensor)].to(tensor) if id(tensor) in self._weights else tensor


_VIEWS = "data", "T", "mT"  # the properties of a tensor that have its values


@torch.no_grad()
def relative_error(spec: CallSpec, plan: CallPlan, sample: SeenCall) -> float:
    """Raises BuildFailedError. The script runs meanwhile, and may fuse a LoRA into the weights."""
    if spec.device.type != "cpu":
        torch.accelerator.synchronize(spec.device)
    while True:
        before = sampled_digest(sample.weights)
        try:
            trials = _inputs_for(spec, plan, sample)
            return max((_error(spec, plan, sample, each) for each in trials), default=math.nan)
        except BuildFailedError:
            if sampled_digest(sample.weights) == before:
                raise


def _inputs_for(spec: CallSpec, plan: CallPlan, sample: SeenCall) -> Iterator[Tensors]:
    """The call as it was seen, and with its free sides halved, if the plan takes that."""
    whole = [each.to(spec.device) for each in sample.inputs]
    bounds = zip(whole, plan.terms.least, plan.terms.most, strict=True)
    halved = [
        each[tuple(map(_half, each.shape, least, most))] if each.ndim else each
        for each, least, most in bounds
    ]
    trials = {tuple(tuple(each.shape) for each in own): own for own in (whole, halved)}
    for rank, (sizes, inputs) in enumerate(trials.items(), 1):
        if plan.takes(sizes):
            yield named(inputs) | (_factors(spec, rank) if spec.takes_factors else {})


def _half(side: int, least: int, most: int) -> slice:
    return slice(side // 2 if least != most and side >= 4 else side)


def _factors(spec: CallSpec, multiple: int) -> dict[str, Tensor]:
    noise = torch.Generator().manual_seed(0)
    examples = lora_inputs.example(spec.call.module, multiple * RANK_MULTIPLE).items()
    return {
        name: (torch.randn(t.shape, generator=noise) if t.is_meta else t).to(spec.device, t.dtype)
        for name, t in examples
    }


def _error(spec: CallSpec, plan: CallPlan, sample: SeenCall, inputs: Tensors) -> float:
    def on_engine() -> Tensors:
        weights = {name: each.to(spec.device) for name, each in sample.weights.items()}
        return _in_fp32(plan.run(LiveWeights(weights, {}), inputs))

    def with_its_rounding() -> Tensors:
        with RoundedToTf32() if spec.recipe.precision == "fp32" else nullcontext():
            return _in_eager(spec, sample, inputs, widens=False)

    rounds = spec.recipe.precision != "fp32" or spec.device.type == "cuda"
    expected = _in_eager(spec, sample, inputs, widens=True)
    return checked_error(str(spec), expected, on_engine, with_its_rounding if rounds else None)


def _in_eager(spec: CallSpec, sample: SeenCall, inputs: Tensors, widens: bool) -> Tensors:
    def dtype_of(tensor: Tensor) -> torch.dtype:
        is_narrow = tensor.dtype in (torch.bfloat16, torch.float16)
        return torch.float32 if widens and is_narrow else tensor.dtype

    zero = partial(torch.zeros, (), device=spec.device)
    blanks = {
        n: zero(dtype=dtype_of(each)).expand(each.shape) for n, each in sample.weights.items()
    }
    given = {name: each.to(dtype_of(each)) for name, each in inputs.items()}
    with _Widening({id(blanks[name]): each for name, each in sample.weights.items()}):
        return _in_fp32(run_call(spec.call.form, filled(spec.call.module, blanks), given)[1])


def _in_fp32(tensors: list[Tensor]) -> Tensors:
    return named([each.float() for each in tensors])
