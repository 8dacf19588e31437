"""The tensors of one module inside a single file: their sizes, and ways to rename them unread."""

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.quantized.packed_tensors import joined, pieces

MAX_BLOCKS = 256  # in one stack
_MAX_ROWS = 1 << 25  # of all its tensors together. FLUX.2 dev has an eighth of that.
_FIRST_TAG = 2  # a converter may fill in zeros and ones of its own
# From a regular expression to what replaces it. They are applied in order.
Spellings = Mapping[str, str]


class FileTensor(NamedTuple):
    origin: str  # its whole name in the file
    stored: Stored

    def with_rows(self, rows: Tensor) -> "FileTensor":
        """A quantised tensor stays so, because each of its pieces has its rows."""
        stored = self.stored
        name = "layer.weight"
        if not stored.shape or (len(rows) == stored.shape[0] and (rows.diff() == 1).all()):
            return self
        chosen = {key: _selected(piece, rows) for key, piece in pieces(name, stored)}
        return self._replace(
            stored=(joined(chosen, self.origin) if stored.packed else chosen)[name]
        )

    def changed(self, shape: torch.Size, change: Callable[[Tensor], Tensor]) -> "FileTensor":
        stored = self.stored
        return self._replace(stored=Stored(shape, stored.dtype, lambda: change(stored.read())))


@dataclass(frozen=True)
class Section:
    """A method that names a tensor raises KeyError if it is not there."""

    path: Path  # of the file
    prefix: str  # which its tensors have in the file, and not here
    tensors: Mapping[str, FileTensor]
    metadata: Mapping[str, str]

    def has(self, pattern: str) -> bool:
        """Whether the start of any tensor's name matches."""
        return bool(re.search(rf"^(?:{pattern})", self._names, re.MULTILINE))

    def shape(self, name: str) -> torch.Size:
        return self.tensors[name].stored.shape

    def rows(self, layer: str) -> int:
        return self.shape(f"{layer}.weight")[0]

    def columns(self, layer: str) -> int:
        return self.shape(f"{layer}.weight")[1]

    def count(self, stack: str) -> int:
        """Of its blocks, which are numbered from 0."""
        numbers = set(re.findall(rf"^{re.escape(stack)}\.(\d+)\.", self._names, re.MULTILINE))
        if len(numbers) > MAX_BLOCKS:
            raise ValueError(f"{stack} has over {MAX_BLOCKS} blocks")
        return next(at for at in itertools.count() if str(at) not in numbers)

    def respelled(self, spellings: Spellings) -> "Section":
        rules = [(re.compile(theirs), ours) for theirs, ours in spellings.items()]
        tensors = {}
        for name, each in self.tensors.items():
            for theirs, ours in rules:
                name = theirs.sub(ours, name)
            tensors[name] = each
        return replace(self, tensors=tensors)

    def converted(self, convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]]) -> "Section":
        """By one of diffusers' converters, which only rename tensors, and cut or reorder rows.

        So it runs on a number for each row, and those that come out say which rows go where.
        What it leaves keeps its name.
        """
        names = list(self.tensors)
        shapes = [self.shape(name) or torch.Size([1]) for name in names]
        starts = list(itertools.accumulate((each[0] for each in shapes), initial=_FIRST_TAG))
        if starts[-1] > _MAX_ROWS:
            raise ValueError(f"its tensors have over {_MAX_ROWS} rows")
        tags = {
            name: torch.arange(start, start + rows, dtype=torch.int32).view(rows, *[1] * len(rest))
            for name, start, (rows, *rest) in zip(names, starts, shapes, strict=False)
        }
        made = dict[str, FileTensor]()
        taken = set[str]()
        for name, tag in convert(tags).items():
            if tag is None or not tag.numel():
                continue
            numbers = tag.flatten().long()
            at = bisect.bisect(starts, int(numbers.min())) - 1
            if at >= 0 and numbers.max() < starts[at + 1]:
                made[name] = self.tensors[names[at]].with_rows(numbers - starts[at])
                taken.add(names[at])
        left = {name: each for name, each in self.tensors.items() if name not in taken}
        return replace(self, tensors=left | made)

    @functools.cached_property
    def _names(self) -> str:
        return "\n".join(self.tensors)


def _selected(piece: Stored, rows: Tensor) -> Stored:
    shape = torch.Size([len(rows), *piece.shape[1:]])
    return Stored(shape, piece.dtype, lambda: piece.read().index_select(0, rows))
