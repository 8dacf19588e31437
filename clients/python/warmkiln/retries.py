"""When a client sends a call again, and how long it waits first."""

import logging
import random
import time
from typing import Any

from tenacity import RetryCallState

from warmkiln.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
    WarmkilnError,
)

log = logging.getLogger(__name__)

DEFAULT_RETRIES, MAX_RETRIES = 3, 100
LONGEST_WAIT_SECONDS = 120
_BACKOFF_SECONDS = 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10
_SPREAD = 1.5  # so that callers who failed together do not come back together


def check_retries(retries: int) -> None:
    if not isinstance(retries, int) or not 0 <= retries <= MAX_RETRIES:
        raise InvalidArgumentError(
            f"retries must be a whole number from 0 to {MAX_RETRIES}", field="retries"
        )


class RetryPolicy:
    """One call's. Its timeout covers every attempt, and the waits between them."""

    def __init__(self, retries: int, timeout: float | None) -> None:
        self._retries = retries
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._failures = 0

    def persist(self) -> None:
        """For a watch that has been answered: the address is right, so wait out a restart."""
        self._retries = MAX_RETRIES if self._retries else 0
        self._failures = 0

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    @property
    def policy(self) -> dict[str, Any]:
        """For tenacity's Retrying or AsyncRetrying."""
        return {
            "retry": _may_pass,
            "after": self._count,
            "wait": self._wait,
            "stop": self._gives_up,
            "before_sleep": _log,
            "reraise": True,
        }

    def _count(self, state: RetryCallState) -> None:
        self._failures += 1

    def _wait(self, state: RetryCallState) -> float:
        backoff = _BACKOFF_SECONDS[: self._failures][-1]
        return max(_asked_delay(state), backoff) * random.SystemRandom().uniform(1, _SPREAD)

    def _gives_up(self, state: RetryCallState) -> bool:
        left = self.seconds_left
        # A full queue empties, so the deadline is the limit if there is one.
        waits_its_turn = self._retries and left is not None and _is_busy(_error(state))
        return (
            (self._failures > self._retries and not waits_its_turn)
            or _asked_delay(state) > LONGEST_WAIT_SECONDS
            or (left is not None and state.upcoming_sleep >= left)
        )


def _error(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _asked_delay(state: RetryCallState) -> float:
    error = _error(state)
    return (isinstance(error, WarmkilnError) and error.retry_after) or 0


def _is_busy(error: BaseException | None) -> bool:
    return isinstance(error, ResourceExhaustedError) and error.retry_after is not None


def _may_pass(state: RetryCallState) -> bool:
    return _is_busy(_error(state)) or isinstance(_error(state), UnavailableError)


def _log(state: RetryCallState) -> None:
    log.info("trying again in %.1f s: %s", state.upcoming_sleep, _error(state))
