"""A count of the calls under way, which refuses those over its limit. It runs on the event loop."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from warmkiln.errors import ResourceExhaustedError
from warmkiln_service.config.callers import Caller
from warmkiln_service.scheduling.shares import may_take


class Admission:
    def __init__(
        self,
        capacity: int,
        refusal: str,
        weights: Callable[[], Mapping[str, float]],
        on_empty: Callable[[], None] = lambda: None,
    ) -> None:
        """`refusal` has {} for the count. `weights` gives those of the named callers."""
        self.capacity = capacity
        self.held = Counter[str]()  # by caller
        self.retry_after = 1.0
        self._refusal = refusal
        self._weights = weights
        self._on_empty = on_empty
        self._empty = asyncio.Event()

    @property
    def count(self) -> int:
        return self.held.total()

    def has_room_for(self, caller: Caller) -> bool:
        return may_take(caller.name, self.held, self._weights(), self.capacity)

    @contextmanager
    def admit(self, caller: Caller) -> Iterator[int]:
        """Gives how many of the caller's own are ahead."""
        name = caller.name
        if not self.has_room_for(caller):
            full = self._refusal.format(self.held[name] if name else self.count)
            whose = f" of {name}, which is all that it may have now" if name else ""
            message = f"{full}{whose}: try again later"
            raise ResourceExhaustedError(message, retry_after=self.retry_after)
        self.held[name] += 1
        try:
            yield self.held[name] - 1
        finally:
            self.held -= Counter([name])
            if not self.held:
                self._empty.set()
                self._on_empty()

    async def until_empty(self) -> None:
        while self.count:
            self._empty.clear()
            await self._empty.wait()
