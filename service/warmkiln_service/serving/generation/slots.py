"""The places of the requests that share the device. It runs on the event loop."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Mapping

from warmkiln_service.scheduling.shares import VirtualTimes, may_take


class Slots:
    """A caller's requests get them in order, and callers get them by weight."""

    def __init__(
        self, count: int, weights: Callable[[], Mapping[str, float]], times: VirtualTimes
    ) -> None:
        self.held = Counter[str]()  # by caller
        self._count = count
        self._weights = weights
        self._times = times
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    async def acquire(self, name: str) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(name, deque()).append(turn)
        self._hand_out()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._hand_out()
            else:
                self.release(name)
            raise

    def release(self, name: str) -> None:
        self.held -= Counter([name])
        self._hand_out()

    def _hand_out(self) -> None:
        weights = self._weights()

        def place(name: str) -> tuple[float, float]:
            return self.held[name] / weights.get(name, 1), self._times[name]

        while True:
            left = (
                (n, deque(t for t in each if not t.done())) for n, each in self._waiting.items()
            )
            self._waiting = {name: turns for name, turns in left if turns}
            self._times.set_busy({*self._waiting, *self.held})
            able = [n for n in self._waiting if may_take(n, self.held, weights, self._count)]
            if not able:
                return
            self.held[name := min(able, key=place)] += 1
            self._waiting[name].popleft().set_result(None)
