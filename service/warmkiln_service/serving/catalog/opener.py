"""Opens a checkpoint of `model_dir` when a call first names it, in a new snapshot."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from warmkiln.context import span
from warmkiln.errors import ResourceExhaustedError
from warmkiln_hosting.background import log_failure
from warmkiln_hosting.tasks import join
from warmkiln_service.pipeline.clock import Clock
from warmkiln_service.serving.catalog.checkpoints import NotOpenError
from warmkiln_service.serving.catalog.repository import NamedEntries, announce
from warmkiln_service.serving.catalog.rollout import SnapshotFactory
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.catalog.snapshot_manager import SnapshotManager

T = TypeVar("T")


@dataclass(frozen=True)
class CheckpointOpener:
    snapshots: SnapshotManager
    factory: SnapshotFactory
    _running: dict[str, asyncio.Task[None]] = field(default_factory=dict)

    async def serving(self, call: Callable[[], Awaitable[T]], clock: Clock | None = None) -> T:
        """Makes the call again, for as long as it needs another checkpoint."""
        most = self.snapshots.current.settings.max_open_checkpoints
        clock = clock or Clock("queue")
        for _ in range(most + 1):
            try:
                return await call()
            except NotOpenError as lacking:
                name = str(lacking)
            clock.enter("model_load")
            with span("open"):
                await self.open(name)
            clock.enter("queue")
        raise ResourceExhaustedError(
            f"it needs more than {most} checkpoints at once: "
            "name fewer, or raise max_open_checkpoints"
        )

    def open(self, name: str) -> Awaitable[None]:
        """Callers share the work, which goes on if they leave."""
        if name not in self._running:
            self._running[name] = task = asyncio.create_task(self._open(name))
            task.add_done_callback(lambda _: self._running.pop(name))
            log_failure(task, f"opening the checkpoint {name}")
        return join(self._running[name])

    async def _open(self, name: str) -> None:
        async with self.snapshots.changing:  # one at a time, as a conversion takes much RAM
            if name not in self.snapshots.current.repository.models.loaded:
                new = await asyncio.to_thread(self._with, self.snapshots.current, name)
                self.snapshots.make_room(model := new.repository.models.loaded[name])
                announce(model)
                with self.snapshots.using():  # so that the old one is let go of
                    self.snapshots.current = new

    def _with(self, old: ServingSnapshot, name: str) -> ServingSnapshot:
        """Those that were used least recently make way. A failure is not kept: it may pass."""
        before = old.repository
        (_, entry) = old.repository.checkpoints.find(name)
        kept = [*before.named, *before.opened[: old.settings.max_open_checkpoints - 1]]
        models = {each: old.settings.models[each] for each in kept} | {name: entry}
        loaded = {each: before.models.loaded[each] for each in kept if each in before.models.loaded}
        failures = {n: each for n, each in before.models.failures.items() if n in before.named}
        settings = old.settings.model_copy(update={"models": models})
        begun = replace(before, models=NamedEntries("model", loaded, failures))
        repository = self.factory.load(settings, begun)
        repository.models.get(name, "model")
        return self.factory.bind(settings, repository)
