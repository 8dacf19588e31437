"""How servers that share a bucket take turns to change it, and learn what the others changed.

One small object says whose turn it is, and lists the latest changes. A turn is taken by a
conditional write on the very version that the taker has caught up with, so while it lasts the
taker's index is exact, and no blob that a new entry names can be taken for garbage.
"""

import logging
import random
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from pydantic import BaseModel, ValidationError

from warmkiln.errors import UnavailableError
from warmkiln_cache.storage import Storage, StoredObject

log = logging.getLogger(__name__)

PATH = "journal"
TURN_SECONDS = 30.0
KEPT_CHANGES = 256


class _Page(BaseModel):
    version: Literal[1] = 1
    sequence: int = 0  # how many changes there have been
    changes: list[str] = []
    holder: str = ""
    until: float = 0


class Journal:
    """Not for several threads at once."""

    def __init__(self, storage: Storage, apply: Callable[[Sequence[str] | None], None]) -> None:
        """`apply` gets the paths that others changed, or None if any may have."""
        self._storage = storage
        self._apply = apply
        self._identity = uuid.uuid4().hex
        self._record: StoredObject | None = None
        self._page = _Page(sequence=-1)
        self._noted: list[str] = []

    def catch_up(self) -> None:
        record = self._storage.read(PATH)
        try:
            page = _Page.model_validate_json(record.data) if record else _Page()
        except ValidationError:
            log.warning("the bucket's journal is damaged, and will be started again")
            page = _Page(sequence=time.time_ns())
        if behind := page.sequence - self._page.sequence:
            self._apply(page.changes[-behind:] if 0 < behind <= len(page.changes) else None)
        self._record = record
        self._page = page

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._take_turn()
        self._noted = []
        try:
            yield
        finally:
            sequence = self._page.sequence
            changes = [*self._page.changes, *self._noted]
            done = _Page(sequence=sequence + len(self._noted), changes=changes[-KEPT_CHANGES:])
            if not self._write(done):
                log.warning("this server overran its turn on the bucket")

    def note(self, path: str) -> None:
        """Call before each change. It stops a server that has overslept its turn."""
        if self._page.until - time.time() < TURN_SECONDS / 2 and not self._hold():
            raise UnavailableError("this cache server lost its turn on the bucket: try again")
        self._noted.append(path)

    def _take_turn(self) -> None:
        deadline = time.monotonic() + 2 * TURN_SECONDS
        while True:
            # Only a look that began after the deadline counts: the bucket may just be slow.
            is_last_look = time.monotonic() >= deadline
            self.catch_up()
            if not self._page.holder:
                if self._hold():
                    return
            elif self._page.until < time.time() or self._page.holder == self._identity:
                # The holder never said what it changed, so everyone has to look for themselves.
                abandoned = _Page(sequence=self._page.sequence + 1)
                if self._storage.swap(PATH, abandoned.model_dump_json().encode(), self._record):
                    continue
            if is_last_look:
                raise UnavailableError("other cache servers are busy with the bucket: try again")
            time.sleep(random.uniform(0.02, 0.2))

    def _hold(self) -> bool:
        claim = {"holder": self._identity, "until": time.time() + TURN_SECONDS}
        return self._write(self._page.model_copy(update=claim))

    def _write(self, page: _Page) -> bool:
        written = self._storage.swap(PATH, page.model_dump_json().encode(), self._record)
        if written:
            self._record = written
            self._page = page
        return written is not None
