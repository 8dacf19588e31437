"""The cache service as a running server: in a process of its own, or embedded in another."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from warmkiln.errors import FailedPreconditionError
from warmkiln.v1 import cache_pb2, cache_pb2_grpc
from warmkiln_cache.access import Access
from warmkiln_cache.directory import CacheDirectory
from warmkiln_cache.eviction import CacheLimits
from warmkiln_cache.maintenance import maintenance
from warmkiln_cache.metrics import StoreMetrics
from warmkiln_cache.servicer import CacheServicer
from warmkiln_cache.settings import CacheSettings
from warmkiln_cache.storage import Storage
from warmkiln_cache.store import Store
from warmkiln_cache.waiting import Waiters
from warmkiln_hosting.addresses import split_address
from warmkiln_hosting.exporters import exporting
from warmkiln_hosting.server import Server
from warmkiln_hosting.telemetry import Telemetry

log = logging.getLogger(__name__)

SERVICE_NAME = cache_pb2.DESCRIPTOR.services_by_name["CacheService"].full_name
CACHE_FOLDER = "cache"
COPY_FOLDER = "plans"  # a replica's: a cache service may have the same data directory
_TAKEOVER_POLL_SECONDS = 0.25
_THREADS = 16
# Or else a reader that vanished would keep its blob from eviction for two hours.
_OPTIONS = (("grpc.keepalive_time_ms", 60_000),)


@asynccontextmanager
async def standalone_cache(data_dir: Path, listen: str, **options: Any) -> AsyncIterator[str]:
    """Own the directory and serve it on a port, and yield the address. See CacheSettings."""
    settings = CacheSettings(data_dir=data_dir, listen=listen, **options)
    server = Server(SERVICE_NAME, _OPTIONS)
    tls = settings.tls()
    access = settings.access()
    address = server.listen(listen, tls)
    access.port = split_address(address)[1]
    with (
        exporting(server, settings, "warmkiln-cache"),
        closing(CacheDirectory(data_dir / CACHE_FOLDER)) as directory,
    ):
        if not directory.lock.acquire():
            raise FailedPreconditionError(
                f"another warmkiln process is serving {directory.path}: "
                "stop it, or choose another --data-dir"
            )
        bucket = await asyncio.to_thread(_open_bucket, settings.store) if settings.store else None
        async with _serving(directory, server, settings.limits(), access, bucket):
            with server.needing(directory.socket_file):
                yield address


@asynccontextmanager
async def embedded_cache(
    data_dir: Path,
    limits: CacheLimits | None = None,
    folder: str = CACHE_FOLDER,
    forget_builds: bool = False,
    telemetry: Telemetry | None = None,
) -> AsyncIterator[str]:
    """Yields the directory's socket, and serves it whenever no other process does."""
    async with AsyncExitStack() as stack:
        directory = stack.enter_context(closing(CacheDirectory(data_dir / folder)))
        ownership = await stack.enter_async_context(AsyncExitStack())

        async def take_over(forget_builds: bool) -> None:
            while not directory.lock.acquire():
                await asyncio.sleep(_TAKEOVER_POLL_SECONDS)
            server = Server(SERVICE_NAME, _OPTIONS, telemetry)
            chosen = limits or CacheLimits()
            serving = _serving(directory, server, chosen, Access(), None, forget_builds)
            await ownership.enter_async_context(serving)
            log.info("serving the cache in %s", directory.path)

        if directory.lock.acquire():
            await take_over(forget_builds)
        else:
            log.info("using the cache that another process serves in %s", directory.path)
            waiting = asyncio.create_task(take_over(False))  # our own build may be under way
            waiting.add_done_callback(_log_failure)
            stack.callback(waiting.cancel)
        yield directory.socket_address


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("could not take the cache over", exc_info=error)


def _open_bucket(url: str) -> Storage:
    if find_spec("obstore") is None:
        raise FailedPreconditionError("--store needs obstore: pip install 'warmkiln[s3]'")
    from warmkiln_cache.storage.bucket import Bucket

    return Bucket(url)


@asynccontextmanager
async def _serving(
    directory: CacheDirectory,
    server: Server,
    limits: CacheLimits,
    access: Access,
    bucket: Storage | None,
    forget_builds: bool = False,
) -> AsyncIterator[None]:
    waiters = Waiters()
    store = await asyncio.to_thread(Store, directory.path, limits, bucket, waiters.wake)
    if forget_builds:
        await asyncio.to_thread(store.leases.remove_all)
    # Not the loop's own threads: when embedded, those may all be callers who wait for these.
    with (
        closing(store),
        maintenance(store),
        server.telemetry.collecting(StoreMetrics(store)),
        ThreadPoolExecutor(_THREADS, "cache-read") as readers,
        ThreadPoolExecutor(_THREADS, "cache-write") as writers,
    ):
        servicer = CacheServicer(store, waiters, access, readers, writers)
        cache_pb2_grpc.add_CacheServiceServicer_to_server(servicer, server.grpc)
        directory.socket_file.unlink(missing_ok=True)
        server.grpc.add_insecure_port(directory.socket_address)
        directory.socket_file.chmod(0o600)
        async with server.running():
            await server.set_ready(True)
            with closing(waiters):
                yield
