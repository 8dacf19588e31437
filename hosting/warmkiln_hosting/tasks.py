"""Work that several callers wait for, and that goes on when one of them leaves."""

import asyncio
from typing import Any, TypeVar

T = TypeVar("T")


def join(work: asyncio.Task[T]) -> asyncio.Future[T]:
    """Cancelling the result leaves the work running."""
    joined = asyncio.shield(work)
    joined.add_done_callback(mark_retrieved)
    return joined


def mark_retrieved(future: asyncio.Future[Any]) -> None:
    """A failure that nobody waits for is recorded elsewhere, so asyncio need not log it as lost."""
    if not future.cancelled():
        future.exception()
