"""When a client sends a call again, and how long it waits first."""

import logging
import random
import time
from typing import Any

from tenacity import RetryCallState, wait_exponential

from warmkiln.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
    WarmkilnError,
)

log = logging.getLogger(__name__)

DEFAULT_RETRIES, MAX_RETRIES = 3, 100
LONGEST_WAIT_SECONDS = 120
_BACKOFF = wait_exponential(multiplier=0.2, max=10)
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

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    @property
    def policy(self) -> dict[str, Any]:
        """For tenacity's Retrying or AsyncRetrying."""
        return {
            "retry": _may_pass,
            "wait": _wait,
            "stop": self._gives_up,
            "before_sleep": _log,
            "reraise": True,
        }

    def _gives_up(self, state: RetryCallState) -> bool:
        left = self.seconds_left
        # A full queue empties, so the deadline is the limit if there is one.
        waits_its_turn = self._retries and left is not None and _is_busy(_error(state))
        return (
            (state.attempt_number > self._retries and not waits_its_turn)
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


def _wait(state: RetryCallState) -> float:
    return max(_asked_delay(state), _BACKOFF(state)) * random.SystemRandom().uniform(1, _SPREAD)


def _log(state: RetryCallState) -> None:
    log.info("trying again in %.1f s: %s", state.upcoming_sleep, _error(state))
