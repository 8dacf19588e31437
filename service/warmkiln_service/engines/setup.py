"""Opens a process's engines from its settings. It needs no server, queue or model repository."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from typing import Any

import torch

from warmkiln.errors import FailedPreconditionError
from warmkiln_hosting.telemetry import Telemetry
from warmkiln_service.backends import open_backends
from warmkiln_service.backends.base import Backend
from warmkiln_service.config.recipe import Precision
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.build.launcher import BuildLauncher
from warmkiln_service.engines.build.queue import BuildQueue, OnBuild
from warmkiln_service.engines.cache.setup import open_caches
from warmkiln_service.engines.comparer import EngineComparer
from warmkiln_service.engines.hardware import choose_device, fast_precisions
from warmkiln_service.engines.loading.loader import EngineLoader
from warmkiln_service.engines.manager import EngineManager, FleetLink
from warmkiln_service.engines.planning.assignment import assign, backends_in_use, precision_rules
from warmkiln_service.engines.planning.engine_settings import engine_settings_for
from warmkiln_service.engines.planning.planner import EnginePlanner
from warmkiln_service.engines.planning.traces import ShapeTraces
from warmkiln_service.engines.prefetcher import Prefetcher
from warmkiln_service.engines.registry import EngineRegistry
from warmkiln_service.engines.resolver import EngineResolver
from warmkiln_service.engines.search import EngineSources
from warmkiln_service.memory.limits import free_memory, limits_for
from warmkiln_service.memory.residency import Residency
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.precisions import PrecisionRule
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.scheduling.run_ahead import Marker
from warmkiln_service.system.scratch import Scratch
from warmkiln_service.system.threads import default_threads

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    """What engines are built and run on."""

    device: torch.device
    threads: int
    fast_precisions: tuple[Precision, ...]
    backends: Mapping[str, Backend[Any]]  # all that there are, usable or not
    device_thread: DeviceThread
    residency: Residency
    scratch: Scratch
    in_use: Mapping[str, Backend[Any]]  # those of the models that it starts with

    def precision_rules(self, settings: Settings) -> dict[str, PrecisionRule]:
        """By model, for loading it. It blocks."""
        own = engine_settings_for(settings, self.device, self.fast_precisions)
        return precision_rules(own, self.backends)


@dataclass(frozen=True)
class Engines:
    machine: Machine
    manager: EngineManager
    _in_use: dict[str, Backend[Any]]  # the manager and the loader have the same table
    traces: ShapeTraces = field(default_factory=ShapeTraces)  # which all planners share

    def planner(self, settings: Settings, models: Iterable[Model]) -> EnginePlanner:
        """For the models of a start or a reload. It blocks."""
        machine = self.machine
        own = engine_settings_for(settings, machine.device, machine.fast_precisions)
        backends, reasons = assign(own, machine.backends)
        if backends and not self._in_use:
            first = next(iter(backends))
            raise FailedPreconditionError(
                f"{first} needs engines, and this replica started with none: restart it"
            )
        self._in_use.update(backends_in_use(backends))
        return EnginePlanner(own, backends, reasons, models, self.traces)


@asynccontextmanager
async def open_machine(settings: Settings) -> AsyncIterator[Machine]:
    """It opens no cache, so a model that does not load can fail before that."""
    device = choose_device(settings.device)
    fast = fast_precisions(device)
    offered = open_backends(device, settings.backend_options)
    # A checkpoint that is opened later has the server's own settings.
    later = {"a checkpoint": "model_dir"} if settings.model_dir else {}
    with_later = settings.model_copy(update={"models": later | settings.models})
    own = engine_settings_for(with_later, device, fast)
    by_model, reasons = await asyncio.to_thread(assign, own, offered)
    if len(reasons) == len(own.models):
        log.warning("serving in eager PyTorch: %s", next(iter(reasons.values())))
    limits = limits_for(settings, str(device), free_memory(device))
    threads = settings.threads or default_threads()
    with ExitStack() as stack:
        yield Machine(
            device=device,
            threads=threads,
            fast_precisions=fast,
            backends=offered,
            device_thread=stack.enter_context(closing(DeviceThread(threads, device))),
            residency=Residency(limits, lambda: Marker(device).wait()),
            scratch=stack.enter_context(closing(Scratch(settings.data_dir))),
            in_use=backends_in_use(by_model),
        )


@asynccontextmanager
async def open_engines(
    settings: Settings,
    machine: Machine,
    telemetry: Telemetry | None = None,
    on_build: OnBuild = lambda spec, result, seconds: None,
) -> AsyncIterator[Engines]:
    in_use = dict(machine.in_use)
    registry = EngineRegistry(settings)
    link = None
    async with AsyncExitStack() as stack:
        if in_use:
            opening = _open_link(settings, machine, in_use, registry, telemetry, on_build)
            link = await stack.enter_async_context(opening)
        manager = EngineManager(registry, in_use, link, settings.exact_after_requests)
        yield Engines(machine, manager, in_use)


@asynccontextmanager
async def _open_link(
    settings: Settings,
    machine: Machine,
    backends: Mapping[str, Backend[Any]],
    registry: EngineRegistry,
    telemetry: Telemetry | None,
    on_build: OnBuild,
) -> AsyncIterator[FleetLink]:
    for backend in backends.values():
        if settings.build != "never" and (reason := backend.availability().cannot_build):
            log.warning("%s. Until then, shapes that the cache lacks are served eager", reason)
    scratch = machine.scratch
    device_thread = machine.device_thread
    residency = machine.residency
    scratch.check_can_load_plans()
    async with AsyncExitStack() as stack:
        telemetry = telemetry or Telemetry()
        cache, leases, demand = await open_caches(settings, scratch, telemetry, stack)
        launcher = BuildLauncher(backends, scratch, settings.build_timeout_seconds)
        offload_dir = settings.offload_dir or scratch.folder
        loader = EngineLoader(
            backends=backends,
            builder=launcher,
            cache=cache,
            scratch=scratch,
            device_thread=device_thread,
            residency=residency,
            offload_dir=offload_dir,
        )
        queue = BuildQueue(leases, settings, on_build)
        resolver = EngineResolver(registry, loader, queue, cache)
        stack.push_async_callback(resolver.close)
        comparer = EngineComparer(
            registry, resolver, queue, cache, leases, device_thread, residency
        )
        stack.push_async_callback(comparer.close)
        sources = EngineSources(registry, resolver, comparer)
        prefetcher = Prefetcher(sources, demand, residency, backends)
        yield FleetLink(sources, cache, demand, prefetcher, leases.builds)
