"""The cache service as a running server: in a process of its own, or embedded in another."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

from warmkiln.errors import FailedPreconditionError
from warmkiln.v1 import cache_pb2, cache_pb2_grpc
from warmkiln_cache.directory import CacheDirectory
from warmkiln_cache.hosting.server import Server
from warmkiln_cache.servicer import CacheServicer
from warmkiln_cache.store import Store

log = logging.getLogger(__name__)

SERVICE_NAME = cache_pb2.DESCRIPTOR.services_by_name["CacheService"].full_name
_TAKEOVER_POLL_SECONDS = 0.25
_DISK_THREADS = 8


@asynccontextmanager
async def standalone_cache(data_dir: Path, listen: str) -> AsyncIterator[str]:
    """Own the directory and serve it on a port. Yields the address."""
    server = Server(SERVICE_NAME)
    address = server.listen(listen)
    with closing(CacheDirectory(data_dir)) as directory:
        if not directory.lock.acquire():
            raise FailedPreconditionError(
                f"another warmkiln process is serving {directory.path}: "
                "stop it, or choose another --data-dir"
            )
        async with _serving(directory, server):
            yield address


@asynccontextmanager
async def embedded_cache(data_dir: Path) -> AsyncIterator[str]:
    """Yields the directory's socket, and serves it whenever no other process does."""
    async with AsyncExitStack() as stack:
        directory = stack.enter_context(closing(CacheDirectory(data_dir)))
        ownership = await stack.enter_async_context(AsyncExitStack())

        async def take_over() -> None:
            while not directory.lock.acquire():
                await asyncio.sleep(_TAKEOVER_POLL_SECONDS)
            await ownership.enter_async_context(_serving(directory, Server(SERVICE_NAME)))
            log.info("serving the cache in %s", directory.path)

        if directory.lock.acquire():
            await take_over()
        else:
            log.info("using the cache that another process serves in %s", directory.path)
            waiting = asyncio.create_task(take_over())
            waiting.add_done_callback(_log_failure)
            stack.callback(waiting.cancel)
        yield directory.socket_address


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("could not take the cache over", exc_info=error)


@asynccontextmanager
async def _serving(directory: CacheDirectory, server: Server) -> AsyncIterator[None]:
    store = await asyncio.to_thread(Store, directory.path)
    # Not the loop's own threads: when embedded, those may all be callers who wait for these.
    with closing(store), ThreadPoolExecutor(_DISK_THREADS, "cache-disk") as threads:
        servicer = CacheServicer(store, threads)
        cache_pb2_grpc.add_CacheServiceServicer_to_server(servicer, server.grpc)
        directory.socket_file.unlink(missing_ok=True)
        server.grpc.add_insecure_port(directory.socket_address)
        directory.socket_file.chmod(0o600)
        async with server.running():
            await server.set_ready(True)
            yield
