"""A block's arguments or results, as their tensors and a description of all the rest."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Nested tuples that each start with a tag. Two calls with one form differ only in their tensors.
Form = tuple[Any, ...]
_PLAIN = type(None), bool, int, float, str
_UNKNOWN = "unknown"


def flatten(value: object) -> tuple[Form, list[Tensor]]:
    """Complex tensors come out as pairs of real numbers, which is all that a compiler takes."""
    form, tensors = contents(value)
    return form, [torch.view_as_real(each) if each.is_complex() else each for each in tensors]


def contents(value: object) -> tuple[Form, list[Tensor]]:
    """Its form, and its very own tensors."""
    tensors: list[Tensor] = []
    return _form_of(value, tensors), tensors


def unflatten(form: Form, tensors: Iterable[Tensor]) -> Any:
    return _value_of(form, iter(tensors))


def is_known(form: Form) -> bool:
    """Whether `unflatten` can make its value."""
    return form[0] != _UNKNOWN and all(is_known(e) for e in form[1:] if isinstance(e, tuple))


def outline(form: Form) -> Form:
    """Of a call: its strings and which arguments it has. Lists and numbers may follow its sizes."""
    if form[0] in ("list", "slice") or (form[0] == "plain" and type(form[1]) is int):
        return form[:1]
    return tuple(outline(each) if isinstance(each, tuple) else each for each in form)


def without_empty_tables(form: Form) -> Form:
    """For diffusers' blocks, which take `{}` and None alike for options that were not given."""
    if form == ("dict",):
        return "plain", None
    return tuple(without_empty_tables(each) if isinstance(each, tuple) else each for each in form)


def from_json(listed: Any) -> Any:
    return tuple(map(from_json, listed)) if isinstance(listed, list) else listed


def is_record(value: object) -> bool:
    """A plain object of diffusers that holds tensors, such as a layer's cache of keys."""
    is_theirs = type(value).__module__.startswith("diffusers.")
    return is_theirs and hasattr(value, "__dict__") and not isinstance(value, nn.Module | dict)


def _is_output(value: object) -> bool:
    """What a model of diffusers gives with `return_dict`."""
    is_theirs = type(value).__module__.startswith("diffusers.")
    return is_theirs and isinstance(value, dict) and is_dataclass(value)


def _form_of(value: Any, tensors: list[Tensor]) -> Form:
    kind = type(value)
    if kind is Tensor and value.is_cpu and value.dtype is torch.bool and not value.ndim:
        return "plain", bool(value)  # a flag, which a block branches on
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor", str(value.dtype), value.ndim
    if kind in _PLAIN:
        return "plain", value
    if kind in (tuple, list):
        return kind.__name__, *(_form_of(each, tensors) for each in value)
    if kind is dict:
        return "dict", *(_form_of(each, tensors) for each in sorted(value.items()))
    if kind is slice:
        return "slice", value.start, value.stop, value.step
    if _is_output(value):
        return "output", kind.__module__, kind.__name__, _form_of(dict(value), tensors)
    if is_record(value):
        return "record", kind.__module__, kind.__name__, _form_of(vars(value), tensors)
    return _UNKNOWN, kind.__name__


def _value_of(form: Form, tensors: Iterator[Tensor]) -> Any:
    tag, *held = form
    if tag == "tensor":
        return torch.view_as_complex(next(tensors)) if "complex" in held[0] else next(tensors)
    if tag == "plain":
        return held[0]
    if tag == "slice":
        return slice(*held)
    if tag == "output":
        return getattr(sys.modules[held[0]], held[1])(**_value_of(held[2], tensors))
    if tag == "record":
        record = object.__new__(getattr(sys.modules[held[0]], held[1]))
        vars(record).update(_value_of(held[2], tensors))
        return record
    return {"tuple": tuple, "list": list, "dict": dict}[tag](_value_of(e, tensors) for e in held)
