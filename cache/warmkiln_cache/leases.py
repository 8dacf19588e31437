"""Who may build each key. A lease is a stored record, so it outlives a server and binds all."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic import BaseModel, ValidationError

from warmkiln.errors import AbortedError
from warmkiln.v1 import cache_pb2 as pb
from warmkiln_cache.storage import LEASES, Storage, StoredObject, place

log = logging.getLogger(__name__)

DEFAULT_LEASE_SECONDS = 30
DEFAULT_RETRY_SECONDS = 600
_KEPT_SECONDS = 3600  # after it ends. Deleting cannot be made conditional, so leave a wide margin.


class _Lease(BaseModel, frozen=True):
    version: Literal[1] = 1
    token: int = 0
    holder: str = ""
    purpose: str = ""
    seconds: int = 0
    started: float = 0
    until: float = 0  # the end of the lease, or of the memory of its failure
    failure: str = ""
    only_for_purpose: bool = False

    def is_held_by(self, lease: pb.Lease) -> bool:
        return self.token == lease.token and not self.failure and time.time() < self.until

    def describe(self, name: str) -> pb.Build | None:
        if (remaining := self.until - time.time()) <= 0:
            return None
        return pb.Build(
            key_digest=name,
            holder=self.holder,
            started_unix_seconds=self.started,
            failure=self.failure,
            remaining_seconds=remaining,
        )

    def binding(self, name: str, purpose: str) -> pb.Build | None:
        """The build, if it stands in the way of one for this purpose."""
        return None if self.only_for_purpose and purpose != self.purpose else self.describe(name)


class Leases:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._locks = {digit: threading.Lock() for digit in "0123456789abcdef"}

    def build(self, name: str, purpose: str) -> pb.Build | None:
        return self._read(name)[1].binding(name, purpose)

    def builds(self) -> Iterator[pb.Build]:
        newest_first = sorted(self._storage.listing(LEASES), key=lambda item: -item[1].modified)
        return filter(None, (self._read(name)[1].describe(name) for name, _ in newest_first))

    def acquire(
        self, name: str, request: pb.AcquireBuildRequest, published: Callable[[], str]
    ) -> pb.AcquireBuildResponse:
        """One attempt. `published` gives the digest of the key's manifest, if it has one."""
        with self._locks[name[0]]:
            while True:
                # In this order, a build that ends between the two reads fails the swap below.
                record, last = self._read(name)
                if (digest := published()) and digest != request.unwanted_digest:
                    return pb.AcquireBuildResponse(published=digest)
                if build := last.binding(name, request.purpose):
                    if build.failure:
                        return pb.AcquireBuildResponse(failed=build)
                    return pb.AcquireBuildResponse(waiting=build)
                if request.watch_only:
                    return pb.AcquireBuildResponse(idle=True)
                now = time.time()
                seconds = request.lease_seconds or DEFAULT_LEASE_SECONDS
                granted = _Lease(
                    token=max(last.token + 1, int(now * 1e6)),  # it grows even past a lost record
                    holder=request.holder,
                    purpose=request.purpose,
                    seconds=seconds,
                    started=now,
                    until=now + seconds,
                )
                if self._swap(name, granted, record):
                    lease = pb.Lease(key_digest=name, token=granted.token)
                    return pb.AcquireBuildResponse(lease=lease)

    @contextmanager
    def renewed(self, lease: pb.Lease) -> Iterator[None]:
        """Inside, the lease has its whole length to run, and this server gives it to no other."""
        with self._locks[lease.key_digest[0]]:
            if not self._update(lease, lambda held: {"until": time.time() + held.seconds}):
                raise AbortedError(
                    "the lease has ended, and another may hold it now: acquire the build again"
                )
            yield

    def renew(self, lease: pb.Lease) -> None:
        with self.renewed(lease):
            pass

    def release(self, request: pb.ReleaseBuildRequest) -> bool:
        remembered = (request.retry_seconds or DEFAULT_RETRY_SECONDS) if request.failure else 0
        ending: dict[str, object] = {
            "until": time.time() + remembered if remembered else 0.0,
            "failure": request.failure,
            "only_for_purpose": request.only_for_purpose,
        }
        with self._locks[request.lease.key_digest[0]]:
            return self._update(request.lease, lambda held: ending)

    def forget_failure(self, name: str) -> bool:
        with self._locks[name[0]]:
            record, last = self._read(name)
            remembered = bool(last.failure and last.describe(name))
            return remembered and self._swap(name, _Lease(token=last.token), record)

    def remove_ended(self) -> None:
        long_ago = time.time() - _KEPT_SECONDS
        for name, info in self._storage.listing(LEASES):
            with self._locks[name[0]]:
                if info.modified < long_ago and self._read(name)[1].until < long_ago:
                    self._storage.delete(place(LEASES, name))

    def remove_all(self) -> None:
        for name, _ in self._storage.listing(LEASES):
            self._storage.delete(place(LEASES, name))

    def _update(self, lease: pb.Lease, changes: Callable[[_Lease], dict[str, object]]) -> bool:
        while True:
            record, held = self._read(lease.key_digest)
            if not held.is_held_by(lease):
                return False
            if self._swap(lease.key_digest, held.model_copy(update=changes(held)), record):
                return True

    def _read(self, name: str) -> tuple[StoredObject | None, _Lease]:
        record = self._storage.read(place(LEASES, name))
        try:
            return record, _Lease.model_validate_json(record.data) if record else _Lease()
        except ValidationError:
            log.warning("the lease on %s is damaged, and counts as ended", name)
            return record, _Lease()

    def _swap(self, name: str, lease: _Lease, previous: StoredObject | None) -> bool:
        data = lease.model_dump_json().encode()
        return self._storage.swap(place(LEASES, name), data, previous) is not None
