"""Work that no caller waits for, whose failures only the log can tell of."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warmkiln.errors import WarmkilnError

log = logging.getLogger(__name__)


@contextmanager
def surviving(what: str) -> Iterator[None]:
    """For one turn of a loop that must go on."""
    try:
        yield
    except Exception:
        log.exception("%s failed, and will be tried again", what)


def log_failure(work: asyncio.Future[Any], what: str) -> None:
    """When it ends. A WarmkilnError is an answer for whoever asked, and no fault of ours."""

    def ended(work: asyncio.Future[Any]) -> None:
        error = None if work.cancelled() else work.exception()
        if isinstance(error, Exception) and not isinstance(error, WarmkilnError):
            log.error("%s failed", what, exc_info=error)

    work.add_done_callback(ended)
