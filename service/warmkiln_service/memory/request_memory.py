"""One request's use of memory, and what it does when there is none left."""

import gc
import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from warmkiln.errors import ResourceExhaustedError
from warmkiln_service.memory.bound_engine import CallReport
from warmkiln_service.memory.limits import RAM
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.residency import (
    POLL_SECONDS,
    Allocation,
    NoRoomError,
    Reservation,
    Residency,
)

T = TypeVar("T")
Move = Literal["model_load", "bind", "offload"]
# Only a GPU's allocator has an error of its own. On an older torch, a plan names only the call.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate|bad_alloc|ALLOC_FAILED"
    r"|aoti_torch_empty_strided",
    re.IGNORECASE,
)
_REMEDY = "ask for a smaller image or batch, or raise the server's memory_budget"


class RequestMemory:
    def __init__(
        self,
        residency: Residency,
        spent: Callable[[float, Move], None] = lambda seconds, move: None,
        warn: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._residency = residency
        self._spent = spent
        self._warn = warn
        self._reservation = Reservation({}, "request")
        self._brief: set[Allocation[Any]] = set()
        self._low_memory: set[Hashable] = set()
        self._failures: dict[Hashable, str] = {}

    def reserve(
        self,
        allocations: Mapping[Allocation[Any], PlacedModule],
        working: int,
        check: Callable[[], None],
    ) -> None:
        """Waits until what is never offloaded has room, to the request's end. `check` may raise."""
        kept = [each for each, placed in allocations.items() if placed.placement.lifetime == "kept"]
        self._reservation = Reservation(dict.fromkeys(kept, "kept"), "request", working)
        try:
            while kept and not self._residency.take(self._reservation):
                check()
                time.sleep(POLL_SECONDS)
        except NoRoomError:
            self._warn(
                "the request does not fit in the memory budget, so its components took turns"
            )

    @property
    def has_to_move_out(self) -> bool:
        return bool(self._brief)

    def release(self) -> None:
        self._residency.release(self._reservation)
        self._residency.dismiss(self._brief)

    @contextmanager
    def using(self, placed: PlacedModule, allocation: Allocation[T], working: int) -> Iterator[T]:
        started = time.perf_counter()
        was_loaded = allocation.is_loaded
        is_low_memory = placed.weights and allocation is placed.low_memory
        lifetime = "brief" if is_low_memory else placed.placement.lifetime
        if lifetime == "brief":
            self._brief.add(allocation)
        reservation = Reservation({allocation: lifetime}, "call", working + placed.widening)
        with self._residency.reserving(reservation):
            if placed.in_ram and not placed.in_ram.is_loaded:
                self._keep_in_ram(placed.in_ram)
            allocation.value()
            if not was_loaded:
                first: Move = "bind" if placed.label.loras else "model_load"
                self._spent(
                    time.perf_counter() - started, first if lifetime == "kept" else "offload"
                )
            yield allocation.value()

    @contextmanager
    def eager(
        self, placed: PlacedModule, working: int, low_memory: bool = False
    ) -> Iterator[nn.Module]:
        allocation, placement = (
            (placed.low_memory, placed.least) if low_memory else (placed.eager, placed.placement)
        )
        with self.using(placed, allocation, working + placement.window) as materialized:
            try:
                yield materialized.module
            finally:
                if materialized.streamer:
                    self._spent(materialized.streamer.end_call(), "offload")

    def note(self, report: CallReport, subject: str) -> None:
        """What an engine's call met."""
        self._spent(report.waited, "offload")
        if report.unplanned:
            self._warn(
                f"{subject} called a {report.unplanned} in a way that none of its plans takes, "
                "so that block ran in eager PyTorch"
            )

    def with_modules(
        self, placed_modules: Sequence[PlacedModule], working: int, work: Callable[..., T]
    ) -> T:
        label = placed_modules[0].label
        key = tuple(placed_modules)
        subject = f"the {label.part} of {label.model}"
        while True:
            with self.attempt(key, subject, "layer by layer") as low_memory, ExitStack() as stack:
                eager = (self.eager(each, working, low_memory) for each in placed_modules)
                return work(*map(stack.enter_context, eager))

    @contextmanager
    def attempt(self, key: Hashable, subject: str, how: str) -> Iterator[bool]:
        """Use it in a loop: it swallows a lack of memory, and the next attempt frees some.

        It gives whether to run in low-memory mode, which lasts for every call with the same `key`.
        """
        if cause := self._failures.pop(key, ""):
            self._free()  # only now, as the error's traceback held the call's tensors
            if key in self._low_memory:
                raise ResourceExhaustedError(
                    f"{subject} ran out of memory, even {how} ({cause}): {_REMEDY}"
                )
            self._low_memory.add(key)
            self._warn(f"{subject} ran out of memory ({cause}), so it ran again, {how}")
        try:
            yield key in self._low_memory
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            is_budget = isinstance(error, NoRoomError)
            self._failures[key] = str(error) if is_budget else "an allocation failed"

    def guarded(self, work: Callable[[], T]) -> T:
        """Refuses a request that runs out of memory between components, where no retry can help."""
        try:
            return work()
        except Exception as error:
            if isinstance(error, ResourceExhaustedError) or not is_out_of_memory(error):
                raise
        self._free()
        raise ResourceExhaustedError(f"the request ran out of memory: {_REMEDY}")

    def _keep_in_ram(self, copy: Allocation[Any]) -> None:
        """With no room, it is read from its file, as all that is over the cap is."""
        with suppress(NoRoomError), self._residency.reserving(Reservation({copy: "kept"}, "call")):
            copy.value()

    def _free(self) -> None:
        self._residency.release(self._reservation)
        self._residency.dismiss()
        gc.collect()
        if self._residency.limits.device != RAM:
            torch.accelerator.empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    kinds = NoRoomError, MemoryError, torch.OutOfMemoryError
    return isinstance(error, kinds) or bool(_OUT_OF_MEMORY.search(str(error)))
