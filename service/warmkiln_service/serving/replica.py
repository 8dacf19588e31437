"""Puts a replica together from its settings, and takes it apart in the right order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from warmkiln.errors import FailedPreconditionError
from warmkiln_cache.server import CACHE_FOLDER, COPY_FOLDER
from warmkiln_hosting.files import FORMAT_FILE
from warmkiln_hosting.logs import fields
from warmkiln_hosting.telemetry import Telemetry
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.manager import EngineManager
from warmkiln_service.engines.planning.assignment import usual_backend
from warmkiln_service.engines.setup import Engines, Machine, open_engines, open_machine
from warmkiln_service.models.shared_weights import SharedWeights
from warmkiln_service.models.sources.weight_store import WEIGHTS_FOLDER
from warmkiln_service.pipeline.images.previews import Previewer
from warmkiln_service.pipeline.loading.add_ons import AddOnLoader
from warmkiln_service.pipeline.prompts.embedding_cache import EmbeddingCache
from warmkiln_service.scheduling.scheduler import StepScheduler
from warmkiln_service.serving.catalog.checkpoints import with_checkpoints
from warmkiln_service.serving.catalog.opener import CheckpointOpener
from warmkiln_service.serving.catalog.repository import (
    ModelRepository,
    announce,
    load_repository,
    open_loader,
)
from warmkiln_service.serving.catalog.rollout import SnapshotFactory
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.catalog.snapshot_manager import SnapshotManager
from warmkiln_service.serving.generation.decoding import RequestDecoder
from warmkiln_service.serving.generation.generator import ImageGenerator
from warmkiln_service.serving.generation.run import SharedResources
from warmkiln_service.serving.generation.runners import Runners
from warmkiln_service.serving.generation.usage import Outcome, Usage
from warmkiln_service.serving.metrics import Gauges, Metrics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replica:
    machine: Machine
    backend: str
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
    metrics = Metrics(telemetry.registry)
    async with AsyncExitStack() as stack:
        machine = await stack.enter_async_context(open_machine(settings))
        weights = SharedWeights()
        begin = partial(_begin, machine, weights)
        load = partial(_load, machine, weights)
        repository = await asyncio.to_thread(begin, settings)
        settings = await asyncio.to_thread(with_checkpoints, settings)
        await asyncio.to_thread(load, settings, repository)
        if not (repository.models.loaded or settings.model_dir):
            raise FailedPreconditionError("; ".join(repository.models.problems))
        announce(*repository.models.loaded.values())

        opening = open_engines(settings, machine, telemetry, metrics.built)
        engines = await stack.enter_async_context(opening)
        manager = engines.manager
        factory = SnapshotFactory(begin, load, partial(_snapshot, engines))
        first = await asyncio.to_thread(factory.bind, settings, repository)
        runners = Runners(machine.residency, manager, settings.lora_cache_size)
        snapshots = SnapshotManager(first, engines, runners.merged)
        del repository, first  # or else no reload could free them
        stack.push_async_callback(snapshots.close)
        shared = SharedResources(
            StepScheduler(machine.device_thread, metrics.sharers.observe),
            EmbeddingCache(settings.max_cached_prompts),
            Previewer(),
        )
        decoder = RequestDecoder(machine.residency, settings.max_open_calls)
        opener = CheckpointOpener(snapshots, factory)
        generator = ImageGenerator(
            snapshots=snapshots,
            opener=opener,
            decoder=decoder,
            engines=manager,
            runners=runners,
            shared=shared,
            on_used=partial(_record, metrics),
        )
        stack.push_async_callback(asyncio.to_thread, generator.close)
        gauges = Gauges(snapshots, manager, generator, machine.residency)
        stack.enter_context(telemetry.collecting(gauges))
        stack.push_async_callback(asyncio.to_thread, decoder.close)
        folders = WEIGHTS_FOLDER, COPY_FOLDER if settings.cache else CACHE_FOLDER
        markers = (settings.data_dir / each / FORMAT_FILE for each in folders)
        yield Replica(
            machine=machine,
            backend=usual_backend(settings, machine.backends),
            engines=manager,
            snapshots=snapshots,
            snapshot_factory=factory,
            opener=opener,
            decoder=decoder,
            generator=generator,
            runners=runners,
            metrics=metrics,
            files=[machine.scratch.folder, *filter(Path.exists, markers)],
        )


def _record(metrics: Metrics, usage: Usage, outcome: Outcome) -> None:
    metrics.used(usage, outcome)
    if outcome != "served":  # that has a fuller line
        log.info(outcome, extra=fields(model=usage.model, **usage.figures))


def _begin(machine: Machine, shared: SharedWeights, settings: Settings) -> ModelRepository:
    def for_later() -> AbstractContextManager[AddOnLoader]:
        rules = machine.precision_rules(settings)
        return open_loader(settings, rules, machine.device, machine.residency.limits, shared)

    return ModelRepository.empty(settings, machine.scratch.folder, for_later)


def _load(
    machine: Machine, shared: SharedWeights, settings: Settings, begun: ModelRepository
) -> ModelRepository:
    rules = machine.precision_rules(settings)
    return load_repository(settings, rules, machine.device, machine.residency.limits, begun, shared)


def _snapshot(engines: Engines, settings: Settings, loaded: ModelRepository) -> ServingSnapshot:
    planner = engines.planner(settings, loaded.models.loaded.values())
    return ServingSnapshot(settings, loaded, planner)
