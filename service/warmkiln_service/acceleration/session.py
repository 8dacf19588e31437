"""A script's link to its caches. It has an event loop of its own, so the script may run another."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack, closing, suppress
from typing import Any, TypeVar

import torch

from warmkiln_hosting.telemetry import Telemetry
from warmkiln_service.acceleration.checking import SeenCall
from warmkiln_service.acceleration.loader import CallLoader
from warmkiln_service.acceleration.progress import show_progress
from warmkiln_service.acceleration.specs import CallSpec
from warmkiln_service.backends import open_backends
from warmkiln_service.backends.base import Backend
from warmkiln_service.backends.inductor import InductorBackend
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.build.launcher import BuildLauncher
from warmkiln_service.engines.build.queue import BuildQueue
from warmkiln_service.engines.cache.setup import open_caches
from warmkiln_service.engines.entries import EngineMiss, EngineUse
from warmkiln_service.engines.registry import EngineRegistry
from warmkiln_service.engines.resolver import EngineResolver
from warmkiln_service.system.scratch import Scratch

T = TypeVar("T")
_Link = tuple[EngineRegistry[CallSpec], EngineResolver[CallSpec]]


def open_backend(device: torch.device, settings: Settings) -> Backend[Any]:
    """It is the only one whose plans take their weights at each call, at any size."""
    return open_backends(device, settings.backend_options)[InductorBackend.name]


class EngineSession:
    """Any thread may call it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._samples: dict[str, SeenCall] = {}
        self._links: dict[torch.device, _Link] = {}
        self._stack = AsyncExitStack()
        self._ending = asyncio.Event()
        self._opened: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(target=self._run, name="warmkiln", daemon=True)
        self._thread.start()
        self._loop = self._opened.result()

    def find(self, spec: CallSpec, sample: SeenCall) -> EngineUse[CallSpec] | EngineMiss[CallSpec]:
        """The engine, if it can be had without a build. It blocks."""
        return self._submit(self._find(spec, sample)).result()

    def build(
        self, miss: EngineMiss[CallSpec], sample: SeenCall, is_awaited: bool
    ) -> Future[EngineUse[CallSpec]]:
        return self._submit(self._build(miss, sample, is_awaited))

    def close(self) -> None:
        """Ends its builds, and gives up their leases."""
        with suppress(RuntimeError):  # its loop has closed already
            self._loop.call_soon_threadsafe(self._ending.set)
        # The garbage collector may call this from a thread that the loop is waiting for.
        if not threading.current_thread().name.startswith(("warmkiln", "asyncio", "cache-")):
            self._thread.join()

    def _run(self) -> None:
        asyncio.run(self._serve())

    async def _serve(self) -> None:
        settings = self._settings
        async with self._stack as stack:
            try:
                self._scratch = stack.enter_context(closing(Scratch(settings.data_dir)))
                self._scratch.check_can_load_plans()
                opened = await open_caches(settings, self._scratch, Telemetry(), stack)
            except Exception as error:  # noqa: BLE001 - the script's thread raises it
                self._opened.set_exception(error)
                return
            self._cache, leases, _ = opened
            self._queue = BuildQueue[CallSpec](leases, settings, lambda *outcome: None)
            self._opened.set_result(asyncio.get_running_loop())
            await self._ending.wait()

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _find(
        self, spec: CallSpec, sample: SeenCall
    ) -> EngineUse[CallSpec] | EngineMiss[CallSpec]:
        self._samples[spec.digest] = sample
        try:
            return await self._link(spec.device)[1].find(spec)
        finally:
            del self._samples[spec.digest]

    async def _build(
        self, miss: EngineMiss[CallSpec], sample: SeenCall, is_awaited: bool
    ) -> EngineUse[CallSpec]:
        spec = miss.spec
        registry, resolver = self._link(spec.device)
        self._samples[spec.digest] = sample
        try:
            build = resolver.start_build(miss, on_a_miss=not is_awaited)
            await show_progress(build, lambda: registry.entry(spec))
            return await build
        finally:
            del self._samples[spec.digest]

    def _link(self, device: torch.device) -> _Link:
        """Two GPUs of one kind share keys, and each needs its own copy of a plan loaded."""
        if device not in self._links:
            settings = self._settings
            backend = open_backend(device, settings)
            timeout = settings.build_timeout_seconds
            launcher = BuildLauncher({backend.name: backend}, self._scratch, timeout)
            loader = CallLoader(backend, launcher, self._cache, self._scratch, self._samples)
            registry = EngineRegistry[CallSpec](settings)
            resolver = EngineResolver(registry, loader, self._queue, self._cache)
            self._stack.push_async_callback(resolver.close)
            self._links[device] = registry, resolver
        return self._links[device]
