"""Puts a replica together from its settings, and takes it apart in the right order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from warmkiln.errors import FailedPreconditionError
from warmkiln_cache.hosting.telemetry import Telemetry
from warmkiln_service.backends import open_backends
from warmkiln_service.backends.base import Backend
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.assignment import assign, precision_rules, usual_backend
from warmkiln_service.engines.backend_tuner import BackendTuner
from warmkiln_service.engines.build.budget import BuildBudget
from warmkiln_service.engines.build.launcher import BuildLauncher
from warmkiln_service.engines.build.queue import BuildQueue
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.cache.leases import BuildLeases
from warmkiln_service.engines.cache.setup import open_caches
from warmkiln_service.engines.loader import EngineLoader
from warmkiln_service.engines.manager import EngineManager, Engines
from warmkiln_service.engines.planner import EnginePlanner
from warmkiln_service.engines.profile_cover import ProfileCover
from warmkiln_service.engines.registry import EngineLimits, Registry
from warmkiln_service.engines.scratch import Scratch
from warmkiln_service.engines.selection import select
from warmkiln_service.memory.limits import free_memory, limits_for
from warmkiln_service.memory.residency import Residency
from warmkiln_service.pipeline.embeddings import EmbeddingCache
from warmkiln_service.pipeline.previews import Previewer
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.scheduling.run_ahead import Marker
from warmkiln_service.scheduling.scheduler import StepScheduler
from warmkiln_service.serving.decoding import RequestDecoder
from warmkiln_service.serving.generation import ImageGenerator
from warmkiln_service.serving.hardware import choose_device, fast_precisions
from warmkiln_service.serving.metrics import Gauges, Metrics
from warmkiln_service.serving.repository import ModelRepository, announce, load_repository
from warmkiln_service.serving.rollout import SnapshotFactory
from warmkiln_service.serving.run import SharedResources
from warmkiln_service.serving.runners import Runners
from warmkiln_service.serving.snapshot import ServingSnapshot
from warmkiln_service.serving.snapshot_manager import SnapshotManager
from warmkiln_service.serving.threads import default_threads

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replica:
    device: torch.device
    threads: int
    backend: str
    backends: Mapping[str, Backend[Any]]
    snapshots: SnapshotManager
    snapshot_factory: SnapshotFactory
    decoder: RequestDecoder
    generator: ImageGenerator
    runners: Runners
    metrics: Metrics


@asynccontextmanager
async def open_replica(settings: Settings, telemetry: Telemetry) -> AsyncIterator[Replica]:
    device, metrics = choose_device(settings.device), Metrics(telemetry.registry)
    fast, threads = fast_precisions(device), settings.threads or default_threads()
    selection = select(settings, device, fast)
    limits = limits_for(settings, str(device), free_memory(device))
    residency = Residency(limits, lambda: Marker(device).wait())
    offered = open_backends(device, settings.backend_options)
    backends, reasons = await asyncio.to_thread(assign, settings, selection, offered)
    if len(reasons) == len(selection.models):
        log.warning("serving in eager PyTorch: %s", next(iter(reasons.values())))
    in_use = {each.name: each for several in backends.values() for each in several}
    async with AsyncExitStack() as stack:
        device_thread = stack.enter_context(closing(DeviceThread(threads, device)))
        scratch = stack.enter_context(closing(Scratch(settings.data_dir)))

        def load(chosen: Settings) -> ModelRepository:
            rules = precision_rules(select(chosen, device, fast), offered)
            return load_repository(chosen, rules, device, limits, scratch.folder)

        repository = await asyncio.to_thread(load, settings)
        if not repository.models.loaded:
            raise FailedPreconditionError("; ".join(repository.models.problems))
        for model in repository.models.loaded.values():
            announce(model)
        engines = None
        if in_use:
            scratch.check_can_load_plans()
            caches = await open_caches(settings, scratch, telemetry, stack)
            engines = _open_engines(
                settings, in_use, device_thread, residency, scratch, caches, metrics, stack
            )
        snapshot_factory = SnapshotFactory(
            load, partial(_snapshot, device, offered, in_use, engines)
        )
        first = await asyncio.to_thread(snapshot_factory.bind, settings, repository)
        runners = Runners(residency, EngineManager(engines, {}).rebind, settings.lora_cache_size)
        snapshots = SnapshotManager(first, runners)
        stack.push_async_callback(snapshots.close)
        step_scheduler = StepScheduler(device_thread, metrics.sharers.observe)
        embeddings = EmbeddingCache(settings.max_cached_prompts)
        generator = ImageGenerator(
            runners, SharedResources(step_scheduler, embeddings, Previewer()), settings
        )
        stack.push_async_callback(asyncio.to_thread, generator.close)
        stack.enter_context(telemetry.collecting(Gauges(snapshots, generator, residency)))
        decoder = RequestDecoder(residency, settings.max_open_calls)
        stack.push_async_callback(asyncio.to_thread, decoder.close)
        name = usual_backend(settings, offered)
        del repository, first, model  # or else no reload could free them
        serving = decoder, generator, runners, metrics
        yield Replica(device, threads, name, offered, snapshots, snapshot_factory, *serving)


def _snapshot(
    device: torch.device,
    offered: Mapping[str, Backend[Any]],
    in_use: dict[str, Backend[Any]],
    engines: Engines | None,
    settings: Settings,
    repository: ModelRepository,
) -> ServingSnapshot:
    selection = select(settings, device, fast_precisions(device))
    backends, reasons = assign(settings, selection, offered)
    if backends and not engines:
        raise FailedPreconditionError(
            f"{next(iter(backends))} needs engines, and this replica started with none: restart it"
        )
    in_use |= {each.name: each for several in backends.values() for each in several}
    for name, model in repository.models.loaded.items():
        if model.family.eager_reason or model.family.runtime:
            reasons[name] = model.family.eager_reason or "its files are ONNX graphs"
            backends.pop(name, None)
    specs, manager = EnginePlanner(selection, backends), EngineManager(engines, reasons)
    return ServingSnapshot(settings, repository, selection, specs, manager)


def _open_engines(
    settings: Settings,
    backends: Mapping[str, Backend[Any]],
    device_thread: DeviceThread,
    residency: Residency,
    scratch: Scratch,
    caches: tuple[EngineCache, BuildLeases],
    metrics: Metrics,
    stack: AsyncExitStack,
) -> Engines:
    for backend in backends.values():
        if settings.build != "never" and (unavailable := backend.availability().cannot_build):
            log.warning("%s. Until then, shapes that the cache lacks are served eager", unavailable)
    cache, leases = caches
    builder = BuildLauncher(backends, scratch, settings.build_timeout_seconds)
    loader = EngineLoader(
        backends,
        builder,
        cache,
        scratch,
        device_thread,
        residency,
        settings.offload_dir or scratch.folder,
    )
    budget, is_shared = BuildBudget(settings.miss_build_seconds_per_hour), bool(settings.cache)
    queue = BuildQueue(loader, leases, settings.max_builds, is_shared, budget, metrics.built)
    limits = EngineLimits(
        settings.max_pending_builds, settings.max_engines, settings.build_retry_seconds
    )
    registry = Registry(loader, queue, limits)
    stack.push_async_callback(registry.close)
    backend_tuner = BackendTuner(registry, cache, leases, device_thread, residency)
    stack.push_async_callback(backend_tuner.close)
    return Engines(
        registry, backend_tuner, ProfileCover(registry, settings.exact_after_requests), cache
    )
