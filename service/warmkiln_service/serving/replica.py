"""Puts a replica together from its settings, and takes it apart in the right order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any

import torch

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.backends import EAGER, choose_backend, open_backends
from warmkiln_service.backends.base import Backend
from warmkiln_service.engines.builder import Builder
from warmkiln_service.engines.foreman import Foreman
from warmkiln_service.engines.registry import EngineLimits, Registry
from warmkiln_service.engines.scratch import Scratch
from warmkiln_service.engines.workshop import Workshop
from warmkiln_service.pipeline.device_thread import DeviceThread
from warmkiln_service.pipeline.embeddings import EmbeddingCache
from warmkiln_service.pipeline.previews import Previewer
from warmkiln_service.pipeline.run import Facilities
from warmkiln_service.rewrites.int8 import INT8
from warmkiln_service.serving.caches import open_caches
from warmkiln_service.serving.catalogue import Catalogue, load_catalogue
from warmkiln_service.serving.generation import Generator
from warmkiln_service.serving.hardware import choose_device
from warmkiln_service.serving.runners import Runners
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
    backends: Mapping[str, Backend[Any]]
    catalogue: Catalogue
    supply: Supply
    generator: Generator


@asynccontextmanager
async def open_replica(settings: Settings) -> AsyncIterator[Replica]:
    device = choose_device(settings.device)
    selection, threads = select(settings, device), settings.threads or default_threads()
    offered = open_backends(device, settings.backend_options)
    names = dict.fromkeys([settings.backend, *(each.backend for each in selection.models.values())])
    choices = {name: choose_backend(name, offered) for name in names}
    usual = choices[settings.backend]
    chosen = {model: choices[each.backend] for model, each in selection.models.items()}
    reasons = {model: each for model, each in chosen.items() if isinstance(each, str)}
    for model in reasons:
        if selection.models[model].backend == EAGER != settings.backend:
            reasons[model] = f"the backend of {model} is set to eager"
    backends = {model: each for model, each in chosen.items() if not isinstance(each, str)}
    if settings.quantize:
        _check_quantizing(backends, reasons)
    if not backends:
        log.warning("serving in eager PyTorch: %s", next(iter(reasons.values())))
    async with AsyncExitStack() as stack:
        executor = stack.enter_context(closing(DeviceThread(threads, device)))
        catalogue = await asyncio.to_thread(load_catalogue, settings, device)
        families = {name: model.family for name, model in catalogue.models.loaded.items()}
        reasons |= {name: each.eager_reason for name, each in families.items() if each.eager_reason}
        in_use = {each.name: each for each in backends.values()}
        registry = await _open_registry(settings, in_use, executor, stack) if in_use else None
        backends = {model: each for model, each in backends.items() if model not in reasons}
        supply = Supply(registry, reasons, selection, backends)
        generator = Generator(
            supply,
            Runners(supply.rebind, settings.lora_cache_size),
            Facilities(executor, EmbeddingCache(settings.max_cached_prompts), Previewer()),
            settings.max_running_requests,
            settings.max_queued_requests,
        )
        stack.push_async_callback(asyncio.to_thread, generator.close)
        name = EAGER if isinstance(usual, str) else usual.name
        yield Replica(settings, device, threads, name, offered, catalogue, supply, generator)


def _check_quantizing(backends: Mapping[str, Backend[Any]], reasons: Mapping[str, str]) -> None:
    if not backends:
        reason = next(iter(reasons.values()))
        raise FailedPreconditionError(f"quantize needs engines, and {reason}: leave it out")
    for each in backends.values():
        if each.target not in INT8.targets:
            raise FailedPreconditionError(
                "quantize is for the inductor backend on a CPU: leave it out, or choose that"
            )


async def _open_registry(
    settings: Settings,
    backends: Mapping[str, Backend[Any]],
    executor: DeviceThread,
    stack: AsyncExitStack,
) -> Registry:
    for backend in backends.values():
        if settings.build != "never" and (obstacle := backend.availability().cannot_build):
            log.warning("%s. Until then, shapes that the cache lacks are served eager", obstacle)
    scratch = stack.enter_context(closing(Scratch(settings.data_dir)))
    cache, claims = await open_caches(settings, scratch, stack)
    builder = Builder(backends, scratch, settings.build_timeout_seconds)
    workshop = Workshop(backends, builder, cache, scratch, executor)
    foreman = Foreman(workshop, claims, settings.max_builds, settings.cache is not None)
    limits = EngineLimits(
        settings.max_pending_builds, settings.max_engines, settings.build_retry_seconds
    )
    registry = Registry(workshop, foreman, limits)
    stack.push_async_callback(registry.close)
    return registry
