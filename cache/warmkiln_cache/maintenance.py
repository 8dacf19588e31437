"""The work that no request asks for."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warmkiln.errors import WarmkilnError
from warmkiln_cache.store import Store

log = logging.getLogger(__name__)

_SHARE_SECONDS = 0.5  # S3 cannot call us, so this is how soon another server's change is seen
_DEMAND_SECONDS = 10
_TIDY_SECONDS = 60
_SWEEP_SECONDS = 3600


@contextmanager
def maintenance(store: Store) -> Iterator[None]:
    def sweep() -> None:
        store.leases.remove_ended()
        if store.storage.shared:  # a killed server may have left a blob that no journal lists
            store.index_sync.catch_up(reload=True)
            store.recency.remove_leftovers()

    chores: dict[Callable[[], None], float] = {
        store.capacity.tidy: _TIDY_SECONDS,
        store.save_usage: _TIDY_SECONDS,
        store.demand.save: _DEMAND_SECONDS,
        sweep: _SWEEP_SECONDS,
    }
    if store.storage.shared:
        chores |= dict.fromkeys((store.recency.share, store.index_sync.catch_up), _SHARE_SECONDS)
    stopped = threading.Event()

    def repeat() -> None:
        due = {chore: time.monotonic() + seconds for chore, seconds in chores.items()}
        while not stopped.wait(max(0, min(due.values()) - time.monotonic())):
            chore = min(due, key=due.__getitem__)
            _attempt(chore)
            due[chore] = time.monotonic() + chores[chore]
        _attempt(store.recency.share)
        _attempt(store.demand.save)

    _attempt(store.leases.remove_ended)
    _attempt(store.capacity.tidy)
    thread = threading.Thread(target=repeat, name="cache-maintenance")
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _attempt(chore: Callable[[], None]) -> None:
    try:
        chore()
    except WarmkilnError as error:
        log.debug("maintenance will be tried again: %s", error)  # the storage has logged the cause
    except OSError as error:
        log.error("maintenance failed, and will be tried again: %s", error)
    except Exception:
        log.exception("maintenance failed, and will be tried again")
