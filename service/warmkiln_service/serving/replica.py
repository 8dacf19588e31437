"""Puts a replica together from its settings, and takes it apart in the right order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from warmkiln.errors import FailedPreconditionError
from warmkiln_cache.server import CACHE_FOLDER, COPY_FOLDER
from warmkiln_hosting.files import FORMAT_FILE
from warmkiln_hosting.telemetry import Telemetry
from warmkiln_service.backends import open_backends
from warmkiln_service.backends.base import Backend
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.hardware import choose_device, fast_precisions
from warmkiln_service.engines.manager import EngineManager
from warmkiln_service.engines.planning.assignment import assign, precision_rules, usual_backend
from warmkiln_service.engines.planning.engine_settings import engine_settings_for
from warmkiln_service.engines.setup import open_engine_manager
from warmkiln_service.memory.limits import free_memory, limits_for
from warmkiln_service.memory.residency import Residency
from warmkiln_service.models.shared_weights import SharedWeights
from warmkiln_service.models.sources.weight_store import WEIGHTS_FOLDER
from warmkiln_service.pipeline.images.previews import Previewer
from warmkiln_service.pipeline.prompts.embedding_cache import EmbeddingCache
from warmkiln_service.scheduling.device_thread import DeviceThread
from warmkiln_service.scheduling.run_ahead import Marker
from warmkiln_service.scheduling.scheduler import StepScheduler
from warmkiln_service.serving.catalog.checkpoints import with_checkpoints
from warmkiln_service.serving.catalog.opener import CheckpointOpener
from warmkiln_service.serving.catalog.repository import ModelRepository, announce, load_repository
from warmkiln_service.serving.catalog.rollout import SnapshotFactory
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.catalog.snapshot_manager import SnapshotManager
from warmkiln_service.serving.generation.decoding import RequestDecoder
from warmkiln_service.serving.generation.generator import ImageGenerator
from warmkiln_service.serving.generation.run import SharedResources
from warmkiln_service.serving.generation.runners import Runners
from warmkiln_service.serving.metrics import Gauges, Metrics
from warmkiln_service.system.scratch import Scratch
from warmkiln_service.system.threads import default_threads

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replica:
    device: torch.device
    threads: int
    backend: str
    backends: Mapping[str, Backend[Any]]
    engines: EngineManager
    snapshots: SnapshotManager
    snapshot_factory: SnapshotFactory
    opener: CheckpointOpener
    decoder: RequestDecoder
    generator: ImageGenerator
    runners: Runners
    metrics: Metrics
    files: Sequence[Path]  # if one is gone, so is a folder that it needs


@asynccontextmanager
async def open_replica(settings: Settings, telemetry: Telemetry) -> AsyncIterator[Replica]:
    device, metrics = choose_device(settings.device), Metrics(telemetry.registry)
    fast, threads = fast_precisions(device), settings.threads or default_threads()
    # A checkpoint that is opened later has the server's own settings.
    later = {"a checkpoint": "model_dir"} if settings.model_dir else {}
    engine_settings = engine_settings_for(
        settings.model_copy(update={"models": later | settings.models}), device, fast
    )
    limits = limits_for(settings, str(device), free_memory(device))
    residency = Residency(limits, lambda: Marker(device).wait())
    offered = open_backends(device, settings.backend_options)
    backends, reasons = await asyncio.to_thread(assign, settings, engine_settings, offered)
    if len(reasons) == len(engine_settings.models):
        log.warning("serving in eager PyTorch: %s", next(iter(reasons.values())))
    async with AsyncExitStack() as stack:
        device_thread = stack.enter_context(closing(DeviceThread(threads, device)))
        scratch = stack.enter_context(closing(Scratch(settings.data_dir)))
        shared_weights = SharedWeights()

        def load(chosen: Settings, begun: ModelRepository) -> ModelRepository:
            rules = precision_rules(engine_settings_for(chosen, device, fast), offered)
            return load_repository(chosen, rules, device, limits, begun, shared_weights)

        begin = partial(ModelRepository.empty, copies=scratch.folder)
        repository = await asyncio.to_thread(begin, settings)
        settings = await asyncio.to_thread(with_checkpoints, settings)
        await asyncio.to_thread(load, settings, repository)
        if not (repository.models.loaded or settings.model_dir):
            raise FailedPreconditionError("; ".join(repository.models.problems))
        announce(*repository.models.loaded.values())
        engines = await stack.enter_async_context(
            open_engine_manager(
                settings, backends, device_thread, residency, scratch, telemetry, metrics.built
            )
        )

        def bind(chosen: Settings, loaded: ModelRepository) -> ServingSnapshot:
            own = engine_settings_for(chosen, device, fast)
            planner = engines.planner(own, offered, loaded.models.loaded.values())
            return ServingSnapshot(chosen, loaded, own, planner)

        first = await asyncio.to_thread(bind, settings, repository)
        runners = Runners(residency, engines, settings.lora_cache_size)
        snapshots = SnapshotManager(first, engines, runners)
        stack.push_async_callback(snapshots.close)
        step_scheduler = StepScheduler(device_thread, metrics.sharers.observe)
        embeddings = EmbeddingCache(settings.max_cached_prompts)
        shared = SharedResources(step_scheduler, embeddings, Previewer())
        decoder = RequestDecoder(residency, settings.max_open_calls)
        factory = SnapshotFactory(begin, load, bind)
        opener = CheckpointOpener(snapshots, factory)
        generator = ImageGenerator(snapshots, opener, decoder, engines, runners, shared)
        stack.push_async_callback(asyncio.to_thread, generator.close)
        stack.enter_context(telemetry.collecting(Gauges(snapshots, engines, generator, residency)))
        stack.push_async_callback(asyncio.to_thread, decoder.close)
        name = usual_backend(settings, offered)
        del repository, first  # or else no reload could free them
        serving = snapshots, factory, opener, decoder, generator, runners, metrics
        folders = WEIGHTS_FOLDER, COPY_FOLDER if settings.cache else CACHE_FOLDER
        markers = (settings.data_dir / each / FORMAT_FILE for each in folders)
        files = scratch.folder, *filter(Path.exists, markers)
        yield Replica(device, threads, name, offered, engines, *serving, files)
