"""What takes the place of a target's `forward`: its plan where that is right, or else itself."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from warmkiln_service.acceleration import adapters, hooks
from warmkiln_service.acceleration.engine_table import EngineTable
from warmkiln_service.acceleration.layers import Baseline, CodeWalks, LayerSurvey, inspected
from warmkiln_service.acceleration.live_weights import Copies, LiveWeights
from warmkiln_service.acceleration.refusals import EagerError
from warmkiln_service.acceleration.reports import Reports
from warmkiln_service.acceleration.specs import Sighting
from warmkiln_service.acceleration.targets import TargetModule
from warmkiln_service.backends.blocks import lora_inputs, named
from warmkiln_service.backends.blocks.forms import flatten, is_known, unflatten
from warmkiln_service.backends.calls.running import write_back

# Numbers that diffusers' UNets and ControlNets take as tensors too. Each value would be a plan.
_NUMBERS = "timestep", "conditioning_scale"
_LORA_OPTIONS = "cross_attention_kwargs", "joint_attention_kwargs", "attention_kwargs"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Common:
    """By all the targets of one pipeline. When the last of them goes, its session ends."""

    engines: EngineTable
    reports: Reports
    walks: CodeWalks
    process: int


class EngineForward:
    # A hook that wraps it would copy a `__dict__`.
    __slots__ = (
        *("__self__", "__weakref__", "_own", "_is_its_own", "_target"),
        *("_shared", "_baseline", "_layers", "_copies"),
    )
    __name__ = "forward"

    def __init__(self, target: TargetModule, shared: Common) -> None:
        module = target.module
        earlier = hooks.innermost_forward(module)
        if isinstance(earlier, EngineForward):  # a notebook's cell has run again
            earlier.remove()
        self.__self__ = module  # as a bound method has
        self._own = hooks.innermost_forward(module)
        self._is_its_own = hooks.is_its_classes(module, self._own)
        self._target = target
        self._shared: Common | None = shared
        self._baseline = Baseline(module)
        self._layers: LayerSurvey | None = None
        # A block's few copies are made at each call, which takes no memory and no wait for a GPU.
        self._copies: Copies | None = None if target.is_block else {}
        hooks.replace_forward(module, self._own, self)

    @property
    def __signature__(self) -> inspect.Signature:
        """Pipelines read it, to see which arguments a model takes."""
        return inspect.signature(self._forward)

    def remove(self) -> None:
        hooks.replace_forward(self.__self__, self, self._forward)
        self._shared = self._layers = self._copies = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A copy of the module, or a pickle of it, is a plain one."""
        return _plain_forward, (self.__self__,)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._is_tracing() or not (shared := self._shared):
            return self._forward(*arguments, **keywords)
        try:
            layers = self._current_layers(shared)
            with hooks.onloaded(layers.offloading):
                return self._on_engine(shared, layers, (arguments, keywords))
        except EagerError as refusal:
            shared.reports.ran_eager(self._target, refusal)
        return self._forward(*arguments, **keywords)

    @property
    def _forward(self) -> Callable[..., Any]:
        """Its class may have been patched since."""
        return _plain_forward(self.__self__) if self._is_its_own else self._own

    def _current_layers(self, shared: Common) -> LayerSurvey:
        if shared.process != os.getpid():
            raise EagerError("its process was forked: accelerate the pipeline after that")
        if not self._is_its_own:
            raise EagerError("its forward was replaced", self._target.path)
        hooks.check_no_global_hooks()
        if not self._layers or self._layers.have_changed:
            earlier, self._layers = self._layers, None
            self._layers = inspected(self.__self__, self._baseline, shared.walks)
            if self._copies and not (earlier and earlier.digest == self._layers.digest):
                self._copies.clear()
        return self._layers

    def _on_engine(self, shared: Common, layers: LayerSurvey, given: Arguments) -> Any:
        target = self._target
        weights = layers.tensors()
        call, scale = given, 1.0
        if hasattr(self.__self__, "config") and layers.is_unchanged:
            call, scale = _as_a_models_call(self.__self__, given)
        form, inputs = flatten(call)
        if not is_known(form) or not inputs:
            raise EagerError("it is given more than tensors and numbers, or no tensor")
        active = adapters.adapters_in(layers.lora_layers, scale)
        trained = (t for each in active.values() for adapter in each for t in adapter.tensors)
        if torch.is_grad_enabled() and any(
            each.requires_grad for each in (*inputs, *weights.values(), *trained)
        ):
            raise EagerError("the call needs gradients: make it under torch.no_grad()")
        device = _device_of(weights, inputs)
        inputs = [each.to(device, non_blocking=True) for each in inputs]
        factors = {
            p: e for p, e in active.items() if target.is_block and adapters.can_be_factors(e)
        }
        seen = Sighting(
            target=target,
            layers=layers,
            device=device,
            form=form,
            inputs=inputs,
            weights=weights,
            takes_factors=bool(factors),
        )
        use = shared.engines.for_call(seen)
        assert use.plan
        with torch.no_grad():
            to_merge = {path: each for path, each in active.items() if path not in factors}
            live = LiveWeights(weights, to_merge, None if layers.offloading else self._copies)
            more = _factor_inputs(layers, factors, weights) if factors else {}
            outputs = use.plan.loaded.run(live, named(inputs) | more)
        result, written = unflatten(use.plan.loaded.terms.results, outputs)
        if written:
            write_back(call, written)
        shared.reports.ran_on(target, use, active)
        return result


def _plain_forward(module: nn.Module) -> Callable[..., Any]:
    return MethodType(type(module).forward, module)


def _as_a_models_call(model: nn.Module, given: Arguments) -> tuple[Arguments, float]:
    """With numbers as tensors, and without the scale that `forward` would give to its LoRAs."""
    forward = type(model).forward
    _, *names = inspect.signature(forward).parameters
    arguments = list(given[0])
    keywords = dict(given[1])
    for name in _NUMBERS:
        at = names.index(name) if name in names else len(arguments)
        holder: Any = arguments if at < len(arguments) else keywords
        key = at if at < len(arguments) else name
        if (holder is arguments or name in keywords) and type(holder[key]) in (int, float):
            holder[key] = torch.tensor(float(holder[key]))
    scale = 1.0
    for name in _LORA_OPTIONS if "lora_scale" in forward.__code__.co_varnames else ():
        if keywords.get(name):
            keywords[name] = dict(keywords[name])
            scale = float(keywords[name].pop("scale", 1))
    return (tuple(arguments), keywords), scale


def _device_of(weights: Mapping[str, Tensor], inputs: list[Tensor]) -> torch.device:
    """A tensor of one number may be on the CPU."""
    tensors = *weights.values(), *(each for each in inputs if each.ndim)
    devices = {each.device for each in tensors} or {inputs[0].device}
    if len(devices) > 1:
        raise EagerError("its weights and arguments are on several devices")
    (device,) = devices
    if any(type(each) not in (Tensor, nn.Parameter) or not each.numel() for each in inputs):
        raise EagerError("it is given an empty tensor, or one of a special class")
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        raise EagerError("autocast is on: cast the pipeline with .to() in its place")
    return device


def _factor_inputs(
    layers: LayerSurvey, active: adapters.Adapters, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    return lora_inputs.as_inputs(
        {
            path: adapters.as_factors(active.get(path, ()), weights[f"{path}.weight"])
            for path in layers.linear_paths
        }
    )
