"""Nested results of a module as bytes: tensors in safetensors, and the rest as JSON beside them."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from diffusers.utils import BaseOutput
from torch import Tensor

_LAYOUT = "layout"
_SEQUENCES: Mapping[str, type] = {"list": list, "tuple": tuple}
PLAIN = type(None), bool, int, float, str


class Tree:
    """It raises TypeError for anything that it could not make again."""

    def __init__(self, value: object) -> None:
        self._places: dict[int, int] = {}
        self._tensors: list[Tensor] = []
        self._layout = self._flat(value)

    def _flat(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            if id(value) not in self._places:
                self._places[id(value)] = len(self._tensors)
                self._tensors.append(value)
            return ["tensor", self._places[id(value)]]
        if kind in PLAIN:
            return ["plain", value]
        if kind in _SEQUENCES.values():
            return [kind.__name__, list(map(self._flat, value))]
        if kind is dict or isinstance(value, BaseOutput):
            name = "dict" if kind is dict else f"{kind.__module__} {kind.__name__}"
            return [name, {key: self._flat(each) for key, each in value.items()}]
        raise TypeError(f"it gives a {kind.__name__}")

    @staticmethod
    def dumps(trees: list["Tree"]) -> bytes:
        tensors = {
            f"{at}/{place}": each.cpu().contiguous()
            for at, tree in enumerate(trees)
            for place, each in enumerate(tree._tensors)
        }
        text = bytearray(json.dumps([each._layout for each in trees]).encode())
        return safetensors.torch.save(
            tensors | {_LAYOUT: torch.frombuffer(text, dtype=torch.uint8)}
        )


def loads(data: bytes) -> list[Any]:
    """The values of the trees that were dumped."""
    tensors = safetensors.torch.load(data)

    def made(at: int, layout: Any) -> Any:
        kind, held = layout
        if kind in ("tensor", "plain"):
            return held if kind == "plain" else tensors[f"{at}/{held}"]
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](made(at, each) for each in held)
        items = {key: made(at, each) for key, each in held.items()}
        return items if kind == "dict" else _output_class(kind)(**items)

    return [made(*each) for each in enumerate(json.loads(tensors[_LAYOUT].numpy().tobytes()))]


def _output_class(name: str) -> Any:
    """A file never names code to import."""
    module, _, own = name.partition(" ")
    if not issubclass(kind := vars(sys.modules[module])[own], BaseOutput):
        raise TypeError(f"{name} is no output of diffusers")
    return kind
