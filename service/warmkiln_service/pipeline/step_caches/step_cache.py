"""Skips a transformer's later blocks while what its first block adds has barely changed.

A skipped stack of blocks adds what it added when it last ran. Each row decides for itself. The
state is a call's outputs and the next one's inputs, so a request holds it, and it joins a batch.
"""

import copy
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from warmkiln_service.backends.base import Tensors
from warmkiln_service.models.module_copies import with_children

MAX_THRESHOLD = 1
_START = "step_cache/"
THRESHOLD, _HEAD, _SKIPPED = (_START + each for each in ("threshold", "head", "skipped"))
_PRELIMINARY = re.compile(r"refiner|text|txt|context")  # such stacks come first, and always run
_MOST_BRANCHES = 4


class StepCache:
    """One request's. A guidance branch is known by the place of its call within a step."""

    def __init__(self, threshold: float) -> None:
        self.skipped_steps = 0.0  # the mean over rows and branches
        self.found_blocks = False
        self._threshold = threshold
        self._states: dict[int, Tensors] = {}
        self._shares: list[float] = []  # that each call of this step skipped

    def call(self, compute: Callable[[Tensors], Tensors], inputs: Tensors, rows: int) -> Tensors:
        if (branch := len(self._shares)) >= _MOST_BRANCHES:  # its pipeline reports no steps
            return compute(inputs)
        threshold = {THRESHOLD: torch.full([rows], self._threshold)}
        outputs = dict(compute({**inputs, **threshold, **self._states.get(branch, {})}))
        self._shares.append(float(outputs.pop(_SKIPPED, torch.zeros(1)).float().mean()))
        self._states[branch] = {n: outputs.pop(n) for n in list(outputs) if n.startswith(_START)}
        self.found_blocks |= bool(self._states[branch])
        return outputs

    def end_step(self, is_last: bool) -> None:
        self.skipped_steps += statistics.fmean(self._shares or [0])
        self._shares = []
        self._states = {} if is_last else self._states

    def state(self) -> tuple[Any, ...]:
        """Between two steps. Its tensors are never written to."""
        return self.skipped_steps, self.found_blocks, list(self._states.values())

    def restore(self, state: tuple[Any, ...]) -> None:
        self.skipped_steps, self.found_blocks, branches = state
        self._states = dict(enumerate(branches))


def cached_step(
    module: nn.Module, kinds: Collection[str], inputs: Tensors, run: Callable[..., Tensors]
) -> Tensors:
    """`kinds` are the classes of its repeated blocks. `run` takes a module and its own inputs."""
    step = _CachedCall({name: each for name, each in inputs.items() if name.startswith(_START)})
    stacks = {
        name: nn.ModuleList(step.in_place_of(name, at, blocks) for at in range(len(blocks)))
        for name, blocks in module.named_children()
        if isinstance(blocks, nn.ModuleList) and len(blocks) > 1 and not _PRELIMINARY.search(name)
        if all(type(each).__name__ in kinds for each in blocks)
    }
    own = {name: each for name, each in inputs.items() if name not in step.before}
    return {**run(with_children(module, **stacks), own), **step.after}


class _CachedCall:
    def __init__(self, before: Tensors) -> None:
        self.before = before
        self.after = dict[str, Tensor]()
        self._rows = len(before[THRESHOLD])
        self._skips: Tensor | None = None  # for each row, if any does
        self._skips_all = False
        self._first: tuple[list[Any], list[Any]] = (
            [],
            [],
        )  # what a stack's first block took and gave
        # A stream is one of a block's results, which the next block takes. Its name has its stack,
        # and its place among those arguments.
        self._starts: dict[str, Tensor] = {}
        self._streams = defaultdict[str, list[str]](list)
        for name in (each for each in before if each.count("/") == 2):
            self._streams[name.split("/")[1]].append(name)

    def in_place_of(self, stack: str, at: int, blocks: nn.ModuleList) -> nn.Module:
        block = copy.copy(blocks[at])
        block.forward = partial(self._block, stack, at, at == len(blocks) - 1, blocks[at].forward)
        return block

    def _block(
        self, stack: str, at: int, is_last: bool, forward: Any, /, *arguments: Any, **keywords: Any
    ) -> Any:
        given = tree_leaves((arguments, keywords))
        streams = self._streams[stack]
        if at == 1 and not self._skips_all:
            self._find_streams(stack, given)
        if self._skips_all and streams:
            self.after |= {name: self.before[name] for name in streams}
            passed = [given[int(name.rpartition("/")[2])] for name in streams]
            ends = (each + self.before[n] for n, each in zip(streams, passed, strict=True))
            return _as_result(list(ends) if is_last else passed)
        result = forward(*arguments, **keywords)
        results = list(result) if type(result) is tuple and result[1:] else [result]
        if at == 0:
            self._first = (given, results)
            self._starts = {}
        if is_last and self._starts:
            pairs = zip(self._starts, results, strict=True)
            return _as_result([self._ended(name, each) for name, each in pairs])
        return result

    def _find_streams(self, stack: str, given: list[Any]) -> None:
        (took, gave) = self._first
        places = {id(each): at for at, each in enumerate(given)}
        self._first = [], []
        if not all(isinstance(each, Tensor) and id(each) in places for each in gave):
            return
        streams = {places[id(each)]: each for each in gave}
        is_head = _HEAD not in self.after
        self._starts = {
            f"{_START}{stack}/{at}": each if is_head else took[at] for at, each in streams.items()
        }
        if is_head:  # the image's tokens are a block's first argument
            self._decide(streams[min(streams)] - took[min(streams)])

    def _decide(self, head: Tensor) -> None:
        skips = [False] * self._rows
        earlier = self.before.get(_HEAD)
        if earlier is not None and earlier.shape == head.shape:
            change, size = (
                each.reshape(self._rows, -1).abs().mean(1, dtype=torch.float32)
                for each in (head - earlier, earlier)
            )
            on_device = change < self.before[THRESHOLD] * size
            skips = on_device.tolist()  # the one wait for the device
            self._skips = on_device if any(skips) else None
            self._skips_all = all(skips)
        self.after |= {_HEAD: self._kept(_HEAD, head), _SKIPPED: torch.tensor(skips)}

    def _ended(self, name: str, result: Tensor | None) -> Tensor:
        """SD3's last block gives no text."""
        start = self._starts[name]
        result = start if result is None else result
        self.after[name] = self._kept(name, result - start)
        return result if self._skips is None else self._where(start + self.before[name], result)

    def _kept(self, name: str, new: Tensor) -> Tensor:
        return new if self._skips is None else self._where(self.before[name], new)

    def _where(self, if_skipped: Tensor, otherwise: Tensor) -> Tensor:
        assert self._skips is not None
        return if_skipped.where(self._skips.view(-1, *[1] * (otherwise.ndim - 1)), otherwise)


def _as_result(streams: list[Tensor]) -> Any:
    return tuple(streams) if streams[1:] else streams[0]
