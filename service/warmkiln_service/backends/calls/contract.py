"""The file of a call's plan that says which sizes it takes, and what it gives back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, field_validator
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from warmkiln_service.backends.blocks.forms import Form, from_json

CONTRACT_FILE = "call.json"
Sizes = tuple[tuple[int, ...], ...]  # of a call's tensors, in order


class Contract(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    results: Form  # of a pair: the result, and the arguments afterwards if it changed them
    least: Sizes
    most: Sizes
    guards: str = ""  # what export assumed of the free sides, as torch writes it

    @field_validator("results", mode="before")
    @classmethod
    def _as_tuples(cls, listed: object) -> object:
        return from_json(listed)

    def takes(self, sizes: Sizes) -> bool:
        if not is_within(sizes, self.least, self.most):
            return False
        free = free_sides_of(sizes, self.least, self.most)
        return not self.guards or bool(ShapeEnv().evaluate_guards_expression(self.guards, free))

    def write(self, folder: Path) -> None:
        (folder / CONTRACT_FILE).write_text(self.model_dump_json())

    @staticmethod
    def read(folder: Path) -> "Contract":
        return Contract.model_validate_json((folder / CONTRACT_FILE).read_bytes())


def is_within(sizes: Sizes, least: Sizes, most: Sizes) -> bool:
    return all(low <= side <= high for side, low, high in _sides(sizes, least, most))


def free_sides_of(sizes: Sequence[Sequence[int]], least: Sizes, most: Sizes) -> list[int]:
    return [side for side, low, high in _sides(sizes, least, most) if low != high]


def _sides(sizes: Sequence[Sequence[int]], least: Sizes, most: Sizes) -> list[tuple[int, ...]]:
    tensors = zip(sizes, least, most, strict=True)
    return [sides for each in tensors for sides in zip(*each, strict=True)]
