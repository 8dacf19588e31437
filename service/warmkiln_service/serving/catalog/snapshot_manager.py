"""The snapshot that new calls get, and the older ones that running calls still have."""

import asyncio
import gc
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from warmkiln_hosting.allocator import return_freed_memory
from warmkiln_hosting.background import log_failure
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.setup import Engines
from warmkiln_service.memory.residency import Reservation
from warmkiln_service.pipeline.model import Model
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.loras.merged_sets import MergedSets

log = logging.getLogger(__name__)


class SnapshotManager:
    """All of this runs on the event loop."""

    def __init__(self, first: ServingSnapshot, engines: Engines, merged: MergedSets) -> None:
        self.current = first
        self._engines = engines
        self._residency = engines.machine.residency
        self._merged = merged
        self.changing = asyncio.Lock()  # whoever makes the next snapshot holds it
        self._users = Counter[ServingSnapshot]()
        self._reservations: dict[Model, Reservation] = {}
        self._tidying: asyncio.Task[None] | None = None
        self._is_untidy = False
        self.make_room(*first.models)

    @contextmanager
    def using(self, snapshot: ServingSnapshot | None = None) -> Iterator[ServingSnapshot]:
        snapshot = snapshot or self.current
        self._users[snapshot] += 1
        try:
            yield snapshot
        finally:
            self._users -= Counter([snapshot])
            if snapshot is not self.current and snapshot not in self._users:
                # An upscaler may have been loaded at any time, by a request.
                self.make_room(*{*snapshot.upscalers} - self._reservations.keys())
                self._is_untidy = True
                if not self._tidying:
                    self._tidying = asyncio.create_task(self._tidy())
                    log_failure(self._tidying, "letting go of closed models")

    def make_room(self, *models: Model) -> None:
        """For their modules that cannot move."""
        for model in models:
            placed_modules = model.placed_modules.own.values()
            reservation = Reservation(
                {each.eager: "kept" for each in placed_modules if not each.weights}, "fixed"
            )
            self._residency.take(reservation)
            self._reservations[model] = reservation

    async def close(self) -> None:
        if self._tidying:
            await asyncio.wait([self._tidying])

    async def _tidy(self) -> None:
        try:
            while self._is_untidy:
                self._is_untidy = False
                await self._let_go()
                await asyncio.to_thread(_collect)
        finally:
            self._tidying = None

    async def _let_go(self) -> None:
        """Of all that no snapshot in use has."""
        live = [self.current, *self._users]
        residency = self._residency

        def successor(spec: EngineSpec) -> EngineSpec | None:
            return next(filter(None, (each.successor_to(spec) for each in live)), None)

        self._engines.manager.hand_over(successor)
        pairs = {pair for each in live for pair in each.parts()}
        leaving = []
        for model in list(self._reservations):
            staying = {part for owner, part in pairs if owner is model}
            leaving += model.placed_modules.leave(staying)
            if not staying:
                residency.release(self._reservations.pop(model))
                log.info("let go of the model %s (%s)", model.name, model.hash[:12])
        self._engines.traces.keep_only(pairs)
        self._merged.keep_only({part for _, part in pairs})
        await asyncio.to_thread(residency.dismiss, leaving)


def _collect() -> None:
    """A model refers to itself, and its files stay mapped until it is collected."""
    gc.collect()
    return_freed_memory()
