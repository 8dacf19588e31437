"""A count of the calls under way, which refuses those over its limit. It runs on the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warmkiln.errors import ResourceExhaustedError


class Admission:
    def __init__(
        self, capacity: int, refusal: str, on_empty: Callable[[], None] = lambda: None
    ) -> None:
        """`refusal` has {} for the count."""
        self.capacity = capacity
        self.count = 0
        self.retry_after = 1.0
        self._refusal = refusal
        self._on_empty = on_empty
        self._empty = asyncio.Event()

    @contextmanager
    def admit(self) -> Iterator[int]:
        """Gives how many are ahead."""
        if self.count >= self.capacity:
            message = f"{self._refusal.format(self.count)}: try again later"
            raise ResourceExhaustedError(message, retry_after=self.retry_after)
        self.count += 1
        try:
            yield self.count - 1
        finally:
            self.count -= 1
            if not self.count:
                self._empty.set()
                self._on_empty()

    async def until_empty(self) -> None:
        while self.count:
            self._empty.clear()
            await self._empty.wait()
