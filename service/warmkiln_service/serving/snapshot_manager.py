"""The edition that new calls get, and the older ones that running calls still have."""

import asyncio
import gc
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from warmkiln_cache.hosting.allocator import return_freed_memory
from warmkiln_service.engines.keys import Need
from warmkiln_service.memory.residency import Hold
from warmkiln_service.pipeline.model import Model
from warmkiln_service.serving.runners import Runners
from warmkiln_service.serving.snapshot import Edition

log = logging.getLogger(__name__)


class Editions:
    """All of this runs on the event loop."""

    def __init__(self, first: Edition, runners: Runners) -> None:
        self.current, self._runners = first, runners
        self._users = Counter[Edition]()
        self._holds: dict[Model, Hold] = {}
        self._tidying: asyncio.Task[None] | None = None
        self._is_untidy = False
        self.make_room(*first.models)

    @contextmanager
    def using(self, edition: Edition | None = None) -> Iterator[Edition]:
        edition = edition or self.current
        self._users[edition] += 1
        try:
            yield edition
        finally:
            self._users -= Counter([edition])
            if edition is not self.current and edition not in self._users:
                self._is_untidy = True
                self._tidying = self._tidying or asyncio.create_task(self._tidy())

    def make_room(self, *models: Model) -> None:
        """For their modules that cannot move."""
        for model in models:
            berths = model.berths.own.values()
            hold = Hold({each.eager: "kept" for each in berths if not each.weights}, "fixed")
            self._runners.residency.take(hold)
            self._holds[model] = hold

    async def close(self) -> None:
        if self._tidying:
            await self._tidying

    async def _tidy(self) -> None:
        try:
            while self._is_untidy:
                self._is_untidy = False
                await self._let_go()
                await asyncio.to_thread(_collect)
        finally:
            self._tidying = None

    async def _let_go(self) -> None:
        """Of all that no edition in use has."""
        live, residency = [self.current, *self._users], self._runners.residency

        def heir(need: Need) -> Need | None:
            return next(filter(None, (each.heir_to(need) for each in live)), None)

        if engines := self.current.supply.engines:
            engines.registry.hand_over(heir)
        pairs, leaving = {pair for each in live for pair in each.parts()}, []
        for model in list(self._holds):
            staying = {part for owner, part in pairs if owner is model}
            leaving += model.berths.leave(staying)
            if not staying:
                residency.release(self._holds.pop(model))
                log.info("let go of the model %s (%s)", model.name, model.hash[:12])
        self._runners.merged.keep_only({part for _, part in pairs})
        await asyncio.to_thread(residency.dismiss, leaving)


def _collect() -> None:
    """A model refers to itself, and its files stay mapped until it is collected."""
    gc.collect()
    return_freed_memory()
