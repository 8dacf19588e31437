"""Puts a replica together from its settings, and takes it apart in the right order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any

import torch

from warmkiln.errors import FailedPreconditionError, WarmkilnError
from warmkiln_service.backends import EAGER, choose_backend
from warmkiln_service.backends.base import Backend
from warmkiln_service.engines.builder import Builder
from warmkiln_service.engines.foreman import Foreman
from warmkiln_service.engines.keys import environment_fields
from warmkiln_service.engines.registry import EngineLimits, Registry
from warmkiln_service.engines.scratch import Scratch
from warmkiln_service.engines.workshop import Workshop
from warmkiln_service.models.snapshots import open_snapshots
from warmkiln_service.pipeline.device_thread import DeviceThread
from warmkiln_service.pipeline.embeddings import EmbeddingCache
from warmkiln_service.pipeline.model import Model, load_model
from warmkiln_service.serving.caches import open_caches
from warmkiln_service.serving.generation import Generator
from warmkiln_service.serving.hardware import choose_device
from warmkiln_service.serving.selection import select
from warmkiln_service.serving.supply import Supply
from warmkiln_service.serving.threads import default_threads
from warmkiln_service.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replica:
    settings: Settings
    device: torch.device
    threads: int
    backend: str
    models: Mapping[str, Model]
    supply: Supply
    generator: Generator


@asynccontextmanager
async def open_replica(settings: Settings) -> AsyncIterator[Replica]:
    device = choose_device(settings.device)
    backend = choose_backend(settings.backend, device)
    selection, threads = select(settings, device), settings.threads or default_threads()
    if settings.quantize and isinstance(backend, str):
        raise FailedPreconditionError(f"quantize needs engines, and {backend}: leave it out")
    async with AsyncExitStack() as stack:
        executor = stack.enter_context(closing(DeviceThread(threads)))
        models = await asyncio.to_thread(_load_models, settings, device)
        if isinstance(backend, str):
            log.warning("serving in eager PyTorch: %s", backend)
            name, supply = EAGER, Supply(None, backend, selection, environment_fields(EAGER, {}))
        else:
            registry = await _open_registry(settings, backend, executor, stack)
            name = backend.name
            supply = Supply(
                registry, "", selection, environment_fields(name, backend.fingerprint())
            )
        generator = Generator(
            supply,
            executor,
            EmbeddingCache(settings.max_cached_prompts),
            settings.max_running_requests,
            settings.max_queued_requests,
        )
        stack.push_async_callback(asyncio.to_thread, generator.close)
        yield Replica(settings, device, threads, name, models, supply, generator)


def _load_models(settings: Settings, device: torch.device) -> dict[str, Model]:
    models = {}
    with open_snapshots(settings.data_dir) as snapshots:
        for name, source in settings.models.items():
            try:
                models[name] = load_model(name, source, snapshots, device)
            except (WarmkilnError, OSError) as error:
                raise FailedPreconditionError(f"model {name}: {error}") from error
            log.info("loaded the model %s (%s)", name, models[name].hash[:12])
    return models


async def _open_registry(
    settings: Settings, backend: Backend[Any], executor: DeviceThread, stack: AsyncExitStack
) -> Registry:
    if settings.build != "never" and (obstacle := backend.availability().cannot_build):
        log.warning("%s. Until then, shapes that the cache lacks are served eager", obstacle)
    scratch = stack.enter_context(closing(Scratch(settings.data_dir)))
    cache, claims = await open_caches(settings, scratch, stack)
    builder = Builder(backend.name, scratch, settings.build_timeout_seconds)
    workshop = Workshop(backend, builder, cache, scratch, executor)
    foreman = Foreman(workshop, claims, settings.max_builds, settings.cache is not None)
    limits = EngineLimits(
        settings.max_pending_builds, settings.max_engines, settings.build_retry_seconds
    )
    registry = Registry(workshop, foreman, limits)
    stack.push_async_callback(registry.close)
    return registry
