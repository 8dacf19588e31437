"""What a module is at one moment, as a plan sees it, and how to notice that it has changed."""

import copy
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from warmkiln.manifests import key_digest
from warmkiln_service.acceleration import hooks
from warmkiln_service.acceleration.adapters import is_lora_layer, unwrapped
from warmkiln_service.acceleration.code import Binding, Code, code_of, is_plain
from warmkiln_service.acceleration.refusals import EagerError
from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.add_ons.lora.factors import linear_layers
from warmkiln_service.models.architecture import layers_digest
from warmkiln_service.models.precision import DTYPES

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_OF_HOOKS = frozenset({"forward", "_old_forward", "_hf_hook", "_diffusers_hook"})
_OF_PEFT = frozenset({"peft_config", "_hf_peft_config_loaded"})
_CONFIG, _PROCESSOR = "_internal_dict", "processor"
_CodeKey = tuple[frozenset[type], frozenset[FunctionType]]


class Watch:
    """Notices when any of these tables, lists or names comes to hold another object."""

    def __init__(self, holders: Sequence[Any] = (), bindings: Sequence[Binding] = ()) -> None:
        self._views = [each.values() if isinstance(each, Mapping) else each for each in holders]
        self._bindings = bindings
        # By id, or it would keep what a script has let go. Numbers are kept: their ids are reused.
        self._kept = [each for each in self._values() if not isinstance(each, nn.Module | Tensor)]
        self._ids = list(map(id, self._values()))

    @property
    def has_changed(self) -> bool:
        return list(map(id, self._values())) != self._ids

    def _values(self) -> Iterator[object]:
        named = [table.get(name) for table, name in self._bindings]
        return chain(*self._views, named)


class CodeWalks:
    """A transformer's blocks share one walk through their code."""

    def __init__(self) -> None:
        self._walks: dict[_CodeKey, tuple[Code, Watch]] = {}

    def of(self, key: _CodeKey) -> tuple[Code, Watch]:
        if key not in self._walks or self._walks[key][1].has_changed:
            code = code_of(*key)
            self._walks[key] = code, Watch(bindings=code.bindings)
        return self._walks[key]


class Baseline:
    """The layers and attention processors that a module had when it was accelerated."""

    def __init__(self, module: nn.Module) -> None:
        layers = dict(_layers_of(module))
        self._layers = {path: weakref.ref(each) for path, each in layers.items()}
        self._processors = {path: type(_processor_of(each)) for path, each in layers.items()}

    def check(self, layers: Mapping[str, nn.Module]) -> None:
        for path, layer in layers.items():
            processor = type(_processor_of(layer))
            is_foreign = _is_diffusers(type(layer)) and not _is_diffusers(processor)
            was = self._processors.get(path, processor)
            if processor is not was or (is_foreign and _processor_of(layer) is not None):
                raise EagerError("an attention processor was changed", path)
        for path in sorted(layers.keys() | self._layers.keys()):
            if path not in layers or self._layers.get(path, type(None))() is not layers[path]:
                raise EagerError("a layer was replaced", path)


@dataclass(frozen=True, eq=False)
class LayerSurvey:
    meta_module: nn.Module  # a copy with no weights, hooks or LoRA layers
    digest: str  # equal for two that do the same work, if their code is unchanged
    code_digest: str
    is_unchanged: bool  # diffusers' and torch's own classes, which a build process has too
    precision: Precision
    lora_layers: Mapping[str, nn.Module]
    offloading: hooks.Offloading
    slots: Mapping[str, tuple[Mapping[str, Any], str]]  # where each weight is, by its name
    forms: Sequence[object]  # the weights' types and shapes
    watches: Sequence[Watch]

    def tensors(self) -> dict[str, Tensor]:
        found = {name: table.get(key) for name, (table, key) in self.slots.items()}
        return {name: each for name, each in found.items() if each is not None}

    @property
    def have_changed(self) -> bool:
        return any(each.has_changed for each in self.watches) or self.forms != _forms(
            self.tensors()
        )

    @cached_property
    def linear_paths(self) -> list[str]:
        return list(linear_layers(self.meta_module))

    @cached_property
    def servers_digest(self) -> str:
        """What a server calls this block's architecture. Empty if it could have no such block."""
        processors = filter(None, map(_processor_of, self.meta_module.modules()))
        has_settings = any(any(vars(each).values()) for each in processors)
        return layers_digest(self.meta_module) if self.is_unchanged and not has_settings else ""


def inspected(module: nn.Module, baseline: Baseline, walks: CodeWalks) -> LayerSurvey:
    """Raises EagerError if no plan could stand for it."""
    layers = dict(_layers_of(module))
    baseline.check(layers)
    whole = dict(module.named_modules())
    hooked = [(each, hooks.offloading_of(each, path)) for path, each in whole.items() if path]
    helpers = [each for each in map(_helper_of, layers.values()) if each is not None]
    held = [*layers.values(), *helpers]
    attributes = (value for each in held for value in _attributes(each).values())
    functions = frozenset(each for each in attributes if isinstance(each, FunctionType))
    code, code_watch = walks.of((frozenset(map(type, held)), functions))
    if code.state:
        raise EagerError(f"its code uses the variable {code.state}, which a plan cannot follow")
    slots = {
        f"{path}.{name}".lstrip("."): (table, name)
        for path, layer in layers.items()
        for table in (layer._parameters, layer._buffers)
        for name in table
    }
    tensors = {n: each for n, (table, key) in slots.items() if (each := table[key]) is not None}
    precision = _precision_of(tensors)
    described = {path: _described(layer, path, code) for path, layer in layers.items()}
    described |= {name: f"{each.dtype} {tuple(each.shape)}" for name, each in tensors.items()}
    code_digest = key_digest(dict.fromkeys(code.facts, ""))
    return LayerSurvey(
        meta_module=_on_meta(module, code, {}),
        digest=key_digest({**described, "/code": code_digest}),
        code_digest=code_digest,
        is_unchanged=code.is_unchanged and not functions,
        precision=precision,
        lora_layers={
            path: whole[path] for path in layers if is_lora_layer(whole.get(path, module))
        },
        offloading=[(layer, hook) for layer, hook in hooked if hook],
        slots=slots,
        forms=_forms(tensors),
        watches=(Watch(list(_holders(list(whole.values()), held, code))), code_watch),
    )


def _layers_of(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As if PEFT had not wrapped any."""
    yield path, module
    for name, child in module.named_children():
        yield from _layers_of(unwrapped(child), f"{path}.{name}".lstrip("."))


def _processor_of(layer: nn.Module) -> object:
    return layer._modules.get(_PROCESSOR) or vars(layer).get(_PROCESSOR)


def _helper_of(layer: nn.Module) -> object:
    """Its processor, unless that is a layer itself."""
    return vars(layer).get(_PROCESSOR)


def _is_diffusers(kind: type) -> bool:
    return kind.__module__.startswith("diffusers.")


def _attributes(held: object) -> dict[str, object]:
    """Without those of torch, of hooks and of PEFT."""
    return {
        name: value
        for name, value in vars(held).items()
        if name not in _OF_EVERY_MODULE
        and name not in _OF_HOOKS | _OF_PEFT
        and not getattr(value, "_accelerate_added_attribute", False)
    }


def _described(held: Any, path: str, code: Code) -> str:
    """Its class, and the attributes that its code mentions."""
    settings: dict[str, object] = {"class": f"{type(held).__module__}.{type(held).__qualname__}"}
    for name, value in _attributes(held).items():
        if name == _CONFIG and isinstance(value, Mapping):
            settings[name] = sorted((k, repr(v)) for k, v in value.items() if k in code.names)
        elif name == _PROCESSOR and value is not None:
            settings[name] = _described(value, path, code)
        elif name not in code.names:
            continue
        elif isinstance(value, FunctionType):
            settings[name] = value.__qualname__
        elif is_plain(value):
            settings[name] = value
        elif hasattr(value, "to_dict"):  # a config of transformers
            settings[name] = value.to_dict()
        else:
            problem = f"a layer's {name} is a {type(value).__name__}, which a plan cannot follow"
            raise EagerError(problem, path)
    if isinstance(held, nn.Module):
        settings["training"] = _is_training(held, path, code)
    return repr(sorted(settings.items()))


def _is_training(layer: nn.Module, path: str, code: Code) -> bool:
    """A module that was made from its config is in training mode, which seldom changes anything."""
    drops = isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p
    if layer.training and (drops or getattr(layer, "track_running_stats", False)):
        raise EagerError("it is in training mode: call .eval()", path)
    return layer.training and code.reads_training


def _precision_of(tensors: Mapping[str, Tensor]) -> Precision:
    """That of most of its values."""
    sizes = dict.fromkeys(DTYPES.values(), 0)
    for name, each in tensors.items():
        is_known = each.dtype in sizes or not (each.ndim > 1 and name.endswith("weight"))
        if type(each) not in (Tensor, nn.Parameter) or not is_known:
            raise EagerError("its weights are quantised, or not in fp32, bf16 or fp16", name)
        if each.dtype in sizes:
            sizes[each.dtype] += each.numel()
    return max(DTYPES, key=lambda precision: sizes[DTYPES[precision]])


def _forms(tensors: Mapping[str, Tensor]) -> list[object]:
    return list(map(operator.attrgetter("__class__", "dtype", "shape"), tensors.values()))


def _holders(whole: Sequence[nn.Module], held: Sequence[object], code: Code) -> Iterator[Any]:
    """All that `inspected` has read, but for the weights."""
    for layer in whole:
        yield from (vars(layer), layer._modules, layer._forward_hooks, layer._forward_pre_hooks)
    for each in held:
        if not isinstance(each, nn.Module):
            yield vars(each)
        for name, value in _attributes(each).items():
            yield from _containers_in(value) if name in code.names else ()


def _containers_in(value: object) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from _containers_in(each)
    elif hasattr(value, "to_dict"):
        yield vars(value)


def _on_meta(layer: nn.Module, code: Code, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    if layer in copies:
        return copies[layer]
    made = copies[layer] = object.__new__(type(layer))
    nn.Module.__init__(made)
    for name, value in _attributes(layer).items():
        if name in (_PROCESSOR, _CONFIG) or name in code.names or is_plain(value):
            vars(made)[name] = copy.deepcopy(value)
    vars(made).pop("_is_hf_initialized", None)
    made.training = _is_training(layer, "", code)
    made._non_persistent_buffers_set.update(layer._non_persistent_buffers_set)
    for name, weight in layer._parameters.items():
        made._parameters[name] = None if weight is None else nn.Parameter(_blank(weight), False)
    for name, buffer in layer._buffers.items():
        made._buffers[name] = None if buffer is None else _blank(buffer)
    for name, child in layer._modules.items():
        made._modules[name] = None if child is None else _on_meta(unwrapped(child), code, copies)
    return made


def _blank(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
