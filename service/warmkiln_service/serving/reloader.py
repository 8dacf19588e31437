"""Runs reloads one at a time. Those who ask during one share the next."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from warmkiln.errors import FailedPreconditionError, WarmkilnError, quoted
from warmkiln_hosting.error_text import without_folders
from warmkiln_hosting.logs import fields
from warmkiln_hosting.tasks import join
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.entries import EngineEntry, Notice
from warmkiln_service.serving.catalog.rollout import ReloadValidator, Rollout
from warmkiln_service.serving.events import Event, Report
from warmkiln_service.serving.replica import Replica

log = logging.getLogger(__name__)


@dataclass
class Reloader:
    replica: Replica
    validator: ReloadValidator
    reread: Callable[[], Settings]
    # It reads the callers' tokens, and gives the call that puts them in use.
    prepare_callers: Callable[[Settings], Callable[[], None]]
    _next: tuple[asyncio.Task[None], list[Report]] | None = None
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def start(self) -> tuple[asyncio.Task[None], list[Report]]:
        """Gives the reload that is yet to read the files, and its listeners."""
        if not self._next:
            listeners: list[Report] = []
            self._next = task, _ = asyncio.create_task(self._run(listeners)), listeners
            self._tasks.add(task)
            task.add_done_callback(self._ended)
        return self._next

    async def reload(self, report: Report) -> None:
        task, listeners = self.start()
        listeners.append(report)
        try:
            await join(task)
        finally:
            listeners.remove(report)

    async def close(self) -> None:
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, listeners: list[Report]) -> None:
        def report(event: Event) -> None:
            if isinstance(event, Notice):
                log.warning("reload: %s", event.text)
            if isinstance(event, Notice | EngineEntry):
                for each in listeners:
                    each(event)

        async with self.replica.snapshots.changing:
            self._next = None
            replica = self.replica
            rollout = Rollout(
                replica.engines, replica.snapshots, replica.snapshot_factory, self.validator, report
            )
            try:
                read = await asyncio.to_thread(self.reread)
                switch_callers = await asyncio.to_thread(self.prepare_callers, read)
                changes = await rollout.run(read)
                switch_callers()
            except (WarmkilnError, OSError) as error:
                cause = without_folders(str(error))
                raise FailedPreconditionError(f"the reload changed nothing: {cause}") from error
        for change in changes:
            if change.outcome != "unchanged":
                log.info("reload", extra=fields(**vars(change)))
            for each in listeners:
                each(change)
        if failed := [each for each in changes if each.error]:
            first = failed[0]
            more = f" (and {len(failed) - 1} more)" if failed[1:] else ""
            kept = ", and its old version is still served" if first.hash else ""
            raise FailedPreconditionError(
                f"the {first.kind} {quoted(first.name)} failed{more}{kept}: {first.error}"
            )

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            return
        error = task.exception()
        self.replica.metrics.reloads.labels("failed" if error else "ok").inc()
        if error:
            log.error("%s", error, exc_info=None if isinstance(error, WarmkilnError) else error)
        else:
            log.info("reloaded")
