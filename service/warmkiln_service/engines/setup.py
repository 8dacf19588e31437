"""Puts an EngineManager together, and takes it apart in the right order."""

import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from warmkiln_hosting.telemetry import Telemetry
from warmkiln_service.backends.base import Backend
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.build.launcher import BuildLauncher
from warmkiln_service.engines.build.queue import BuildQueue, OnBuild
from warmkiln_service.engines.cache.setup import open_caches
from warmkiln_service.engines.comparer import EngineComparer
from warmkiln_service.engines.loading.loader import EngineLoader
from warmkiln_service.engines.manager import EngineManager, EngineSources
from warmkiln_service.engines.planning.assignment import backends_in_use
from warmkiln_service.engines.prefetcher import Prefetcher
from warmkiln_service.engines.registry import EngineRegistry
from warmkiln_service.engines.resolver import EngineResolver
from warmkiln_service.memory.residency import Residency
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.system.scratch import Scratch

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_engine_manager(
    settings: Settings,
    by_model: Mapping[str, Sequence[Backend[Any]]],
    device_thread: DeviceThread,
    residency: Residency,
    scratch: Scratch,
    telemetry: Telemetry,
    on_build: OnBuild,
) -> AsyncIterator[EngineManager]:
    backends = backends_in_use(by_model)
    registry, sources, ahead = EngineRegistry(settings), None, None
    for backend in backends.values():
        if settings.build != "never" and (reason := backend.availability().cannot_build):
            log.warning("%s. Until then, shapes that the cache lacks are served eager", reason)
    async with AsyncExitStack() as stack:
        if backends:
            scratch.check_can_load_plans()
            cache, leases, demand = await open_caches(settings, scratch, telemetry, stack)
            launcher = BuildLauncher(backends, scratch, settings.build_timeout_seconds)
            offload_dir = settings.offload_dir or scratch.folder
            loader = EngineLoader(
                backends, launcher, cache, scratch, device_thread, residency, offload_dir
            )
            queue = BuildQueue(leases, settings, on_build)
            resolver = EngineResolver(registry, loader, queue, cache)
            stack.push_async_callback(resolver.close)
            comparer = EngineComparer(
                registry, resolver, queue, cache, leases, device_thread, residency
            )
            stack.push_async_callback(comparer.close)
            sources = EngineSources(resolver, comparer, cache, demand, leases.builds)
            ahead = Prefetcher(registry, resolver, comparer, demand, residency, backends)
        yield EngineManager(registry, backends, sources, settings.exact_after_requests, ahead)
