"""Gives a modular pipeline of diffusers the constructor and the call of a classic one."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from types import MethodType
from typing import Any

import diffusers

from warmkiln.errors import FailedPreconditionError, quoted

_RESULTS = "images", "videos", "audio", "sound", "sampling_rate"


class _ReportedStep:
    """In place of a scheduler's `step`, as a modular pipeline takes no callback."""

    def __init__(self, scheduler: Any, callback: Callable[[int], None]) -> None:
        self._scheduler = scheduler
        self._step = scheduler.step
        self._callback = callback
        self._count = itertools.count()
        functools.update_wrapper(self, self._step)

    def __call__(self, *given: object, **keywords: object) -> Any:
        self._callback(next(self._count))
        return self._step(*given, **keywords)

    def __deepcopy__(self, copies: dict[int, Any]) -> Any:
        """A copy of the scheduler, such as one for the sound, takes its own steps."""
        return MethodType(type(self._scheduler).step, copies[id(self._scheduler)])


class _Classic:
    """Its attributes are its parts, so a copy may be given others."""

    modular: Any  # with no parts

    def __init__(self, **given: Any) -> None:
        self._settings = {k: v for k, v in given.items() if k in self.modular._config_specs}
        vars(self).update({k: v for k, v in given.items() if k not in self._settings})

    def __getattr__(self, name: str) -> Any:
        """Such as its default size, which follows from its parts."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._assembled(), name)

    def set_progress_bar_config(self, **options: object) -> None:
        quieten(self.modular._blocks, options)

    def draw(self, *, callback: Callable[[int], None], **arguments: Any) -> dict[str, Any]:
        pipeline = self._assembled()
        if guider := vars(pipeline).get("guider"):  # it holds a request's state
            scale = arguments.pop("guidance_scale")
            pipeline.guider = guider.new(guidance_scale=scale, enabled=scale > 1)
        # The scheduler is this request's own.
        pipeline.scheduler.step = _ReportedStep(pipeline.scheduler, callback)
        state = pipeline(**arguments)
        return {name: each for name in _RESULTS if (each := state.get(name)) is not None}

    def _assembled(self) -> Any:
        pipeline = copy.copy(self.modular)
        vars(pipeline).update({k: v for k, v in vars(self).items() if k != "_settings"})
        pipeline.register_to_config(**self._settings)
        return pipeline


def as_classic(kind: Any, index: Mapping[str, Any], place: object) -> Any:
    name = str(index.get("_blocks_class_name") or kind.default_blocks_name)
    blocks = getattr(diffusers, name, None)
    if not (isinstance(blocks, type) and issubclass(blocks, diffusers.ModularPipelineBlocks)):
        raise FailedPreconditionError(
            f"{place} has the blocks {quoted(name)}, which diffusers does not have, and a model's "
            "own code is never run: use another model, or upgrade diffusers"
        )
    modular = kind(modular_config_dict={"_blocks_class_name": name})
    inputs = {each.name: each.default for each in modular._blocks.inputs if each.name}
    if guider := vars(modular).get("guider"):
        inputs["guidance_scale"] = guider.config.guidance_scale if guider.config.enabled else 1.0

    def call(self: _Classic, **arguments: Any) -> dict[str, Any]:
        return self.draw(**arguments)

    vars(call)["__signature__"] = _signature(inputs | {"callback": None})
    taken = dict.fromkeys([*modular.pretrained_component_names, *modular._config_specs])
    members = {"modular": modular, "__call__": call, "__signature__": _signature(taken)}
    return type(kind.__name__, (_Classic,), members)


def is_classic(kind: type) -> bool:
    return not issubclass(kind, _Classic)


def _signature(defaults: Mapping[str, Any]) -> Signature:
    named = (Parameter(name, Parameter.KEYWORD_ONLY, default=v) for name, v in defaults.items())
    return Signature(list(named))


def quieten(blocks: Any, options: Mapping[str, object]) -> None:
    """diffusers' own reaches only the outer ones."""
    if hasattr(blocks, "set_progress_bar_config"):
        blocks.set_progress_bar_config(**options)
    for inner in getattr(blocks, "sub_blocks", {}).values():
        quieten(inner, options)
