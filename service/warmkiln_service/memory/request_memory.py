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
from warmkiln_service.memory.limits import RAM
from warmkiln_service.memory.placed_modules import Berth
from warmkiln_service.memory.residency import POLL_SECONDS, Hold, NoRoomError, Residency, Tenant

T = TypeVar("T")
Move = Literal["model_load", "bind", "offload"]
# Only a GPU's allocator has an error of its own. A plan names only the call that failed.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate|bad_alloc|ALLOC_FAILED"
    r"|aoti_torch_empty_strided",
    re.IGNORECASE,
)
_REMEDY = "ask for a smaller image or batch, or raise the server's memory_budget"


class Guest:
    def __init__(
        self,
        residency: Residency,
        spent: Callable[[float, Move], None] = lambda seconds, move: None,
        warn: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._residency, self._spent, self._warn = residency, spent, warn
        self._hold = Hold({}, "request")
        self._brief: set[Tenant[Any]] = set()
        self._sparing: set[Hashable] = set()

    def arrive(
        self, tenants: Mapping[Tenant[Any], Berth], working: int, check: Callable[[], None]
    ) -> None:
        """Waits until what is never offloaded has room, to the request's end. `check` may raise."""
        kept = [tenant for tenant, berth in tenants.items() if berth.placement.stay == "kept"]
        self._hold = Hold(dict.fromkeys(kept, "kept"), "request", working)
        try:
            while kept and not self._residency.take(self._hold):
                check()
                time.sleep(POLL_SECONDS)
        except NoRoomError:
            self._warn(
                "the request does not fit in the memory budget, so its components took turns"
            )

    @property
    def has_to_move_out(self) -> bool:
        return bool(self._brief)

    def leave(self) -> None:
        self._residency.release(self._hold)
        self._residency.dismiss(self._brief)

    @contextmanager
    def using(self, berth: Berth, tenant: Tenant[T], working: int) -> Iterator[T]:
        started, was_loaded = time.perf_counter(), tenant.is_loaded
        stay = "brief" if berth.weights and tenant is berth.sparing else berth.placement.stay
        if stay == "brief":
            self._brief.add(tenant)
        with self._residency.holding(Hold({tenant: stay}, "call", working)):
            if berth.in_ram and not berth.in_ram.is_loaded:
                self._keep_in_ram(berth.in_ram)
            tenant.value()
            if not was_loaded:
                first: Move = "bind" if berth.label.loras else "model_load"
                self._spent(time.perf_counter() - started, first if stay == "kept" else "offload")
            yield tenant.value()

    @contextmanager
    def eager(self, berth: Berth, working: int, sparing: bool = False) -> Iterator[nn.Module]:
        tenant, placement = (
            (berth.sparing, berth.least) if sparing else (berth.eager, berth.placement)
        )
        with self.using(berth, tenant, working + placement.window) as twin:
            try:
                yield twin.module
            finally:
                if twin.feed:
                    self._spent(twin.feed.end_call(), "offload")

    def with_modules(self, berths: Sequence[Berth], working: int, work: Callable[..., T]) -> T:
        def attempt(sparing: bool) -> T:
            with ExitStack() as stack:
                return work(*(stack.enter_context(self.eager(b, working, sparing)) for b in berths))

        subject = f"the {berths[0].label.part} of {berths[0].label.model}"
        return self.retrying(tuple(berths), subject, "layer by layer", attempt)

    def retrying(self, key: Hashable, subject: str, how: str, attempt: Callable[[bool], T]) -> T:
        """`attempt` is told whether to spare memory. Once it had to, it does for the same `key`."""
        while True:
            is_sparing = key in self._sparing
            try:
                return attempt(is_sparing)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                cause = str(error) if isinstance(error, NoRoomError) else "an allocation failed"
            self._free()  # only now, as the error's traceback held the call's tensors
            if is_sparing:
                raise ResourceExhaustedError(
                    f"{subject} ran out of memory, even {how} ({cause}): {_REMEDY}"
                )
            self._sparing.add(key)
            self._warn(f"{subject} ran out of memory ({cause}), so it ran again, {how}")

    def serving(self, work: Callable[[], T]) -> T:
        """Between components, as in a scheduler, nothing is held that a retry could spare."""
        try:
            return work()
        except Exception as error:
            if isinstance(error, ResourceExhaustedError) or not is_out_of_memory(error):
                raise
        self._free()
        raise ResourceExhaustedError(f"the request ran out of memory: {_REMEDY}")

    def _keep_in_ram(self, copy: Tenant[Any]) -> None:
        """With no room, it is read from its file, as all that is over the cap is."""
        with suppress(NoRoomError), self._residency.holding(Hold({copy: "kept"}, "call")):
            copy.value()

    def _free(self) -> None:
        self._residency.release(self._hold)
        self._residency.dismiss()
        gc.collect()
        if self._residency.limits.device != RAM:
            torch.accelerator.empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    kinds = NoRoomError, MemoryError, torch.OutOfMemoryError
    return isinstance(error, kinds) or bool(_OUT_OF_MEMORY.search(str(error)))
