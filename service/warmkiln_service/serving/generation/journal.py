"""Keeps what a job's denoiser gave at each step, and gives that again in place of running it.

All else runs as usual, from the seed. So no scheduler's state has to be known, saved or restored.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from warmkiln.errors import DataLossError
from warmkiln_service.backends.base import MEMO, Tensors
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.components import SECTION
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.proxies.transfers import upload
from warmkiln_service.pipeline.step_caches.step_cache import StepCache
from warmkiln_service.scheduling.run_ahead import Marker
from warmkiln_service.serving.generation import trees
from warmkiln_service.serving.generation.trees import Tree

log = logging.getLogger(__name__)

_RECORDED = "denoiser", "prior"
_MOST_UNSAVED_BYTES = 1 << 30
_UNCHANGING = (Tensor, torch.dtype, torch.device, torch.Size, *trees.PLAIN)


class ReplayError(DataLossError):
    """What was saved is damaged, or is not of this run."""


@dataclass(frozen=True)
class SavedSteps:
    """Reading these blocks, and may raise ReplayError."""

    count: int
    segments: Iterator[bytes]  # each has some steps
    step_cache: Callable[[], bytes]  # its state after the last


@dataclass(frozen=True)
class UnsavedSteps:
    count: int
    segment: bytes
    step_cache: bytes


@dataclass(frozen=True)
class _EndedStep:
    calls: Tree
    size: int
    copied: Marker


class Journal:
    """The request's thread writes it, and any other may save it meanwhile."""

    def __init__(self, job: Job, saved: SavedSteps | None) -> None:
        # DeepCache's features are a hundred times a step's result.
        self.is_recording = job.deep_cache_interval <= 1 and not job.model.family.eager_reason
        self._device = job.model.device
        self._saved = saved
        self._to_replay = saved.count if saved else 0
        self._steps = deque[list[Any]]()  # of the segment that is being replayed
        self._calls: list[tuple[str, Tensors]] = []  # of this step
        self._lock = threading.Lock()
        self._unsaved: list[_EndedStep] = []
        self._step_cache: object = None

    def call(self, call: Call, inputs: Tensors, compute: Callable[[], Tensors]) -> Tensors:
        if call.component.name not in _RECORDED or not (self.is_recording or self._to_replay):
            return compute()
        own = {name: each for name, each in inputs.items() if not name.startswith(MEMO)}
        given = tree_leaves(own)
        sizes = [list(each.shape) for each in given if isinstance(each, Tensor)]
        form = f"{call.component.part} {sizes}"
        if self._to_replay:
            return self._replayed(form)
        outputs = compute()
        is_pure = all(isinstance(e, _UNCHANGING) for e in given) and len(tree_leaves(own)) == len(
            given
        )
        if is_pure and SECTION not in inputs:
            # A memo belongs to one engine, and is made again when it is not given.
            kept = {name: each for name, each in outputs.items() if not name.startswith(MEMO)}
            self._calls.append((form, _in_ram(kept)))
        else:
            self._give_up("its denoiser keeps something of its own from call to call")
        return outputs

    def end_step(self, step_cache: StepCache) -> None:
        if self._to_replay:
            self._end_replayed_step(step_cache)
        elif self.is_recording:
            try:
                self._end_new_step(step_cache)
            except TypeError as error:
                self._give_up(str(error))

    def unsaved(self) -> UnsavedSteps | None:
        """It blocks."""
        with self._lock:
            steps, state = list(self._unsaved), self._step_cache
        if not any(each.size for each in steps):
            return None
        steps[-1].copied.wait()
        segment = Tree.dumps([each.calls for each in steps])
        return UnsavedSteps(len(steps), segment, Tree.dumps([Tree(state)]))

    def mark_saved(self, count: int) -> None:
        with self._lock:
            del self._unsaved[:count]

    def _end_new_step(self, step_cache: StepCache) -> None:
        calls, self._calls = self._calls, []
        size = sum(each.nbytes for each in tree_leaves(calls) if isinstance(each, Tensor))
        step = _EndedStep(Tree(calls), size, Marker(self._device))
        with self._lock:
            self._unsaved.append(step)
            self._step_cache = step_cache.state()
            waiting = sum(each.size for each in self._unsaved)
        if waiting > _MOST_UNSAVED_BYTES:
            self._give_up("over 1 GiB of it is waiting to be saved")

    def _give_up(self, reason: str) -> None:
        """The steps before this one can still be saved."""
        if self.is_recording:
            log.info("no more of this job's progress is kept, because %s", reason)
        self.is_recording = False
        self._calls = []

    def _saved_step(self) -> list[Any]:
        assert self._saved
        if not self._steps:
            self._steps += _loaded(next(self._saved.segments, b""))
        return self._steps[0]

    def _replayed(self, form: str) -> Tensors:
        calls = self._saved_step()
        if not calls or calls[0][0] != form:
            raise ReplayError("the denoiser is called in another way now")
        outputs: Tensors = tree_map_only(Tensor, lambda e: upload(e, self._device), calls.pop(0)[1])
        return outputs

    def _end_replayed_step(self, step_cache: StepCache) -> None:
        assert self._saved
        if self._saved_step():
            raise ReplayError("a step has fewer calls now")
        self._steps.popleft()
        self._to_replay -= 1
        if not self._to_replay:
            step_cache.restore(*_loaded(self._saved.step_cache()))


def _in_ram(outputs: Tensors) -> Tensors:
    """A copy, as a pipeline may write into its results. It does not wait for a GPU."""
    copies: dict[int, Tensor] = {}

    def copied(each: Tensor) -> Tensor:
        if id(each) not in copies:
            copies[id(each)] = each.to("cpu", non_blocking=True, copy=True)
        return copies[id(each)]

    copy: Tensors = tree_map_only(Tensor, copied, outputs)
    return copy


def _loaded(data: bytes) -> list[Any]:
    try:
        return trees.loads(data)
    except Exception as error:  # whatever is wrong with it, the job can start again
        raise ReplayError(f"it cannot be read ({type(error).__name__})") from error
