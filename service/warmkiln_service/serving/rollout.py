"""One reload: what is new or changed is loaded and proved beside the old, and then names switch."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

from warmkiln.errors import NotFoundError, WarmkilnError
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.entries import Notice
from warmkiln_service.engines.keys import Need
from warmkiln_service.error_text import headline, without_folders
from warmkiln_service.serving.events import Change, Report
from warmkiln_service.serving.repository import Catalogue, announce
from warmkiln_service.serving.snapshot import Edition
from warmkiln_service.serving.snapshot_manager import Editions

log = logging.getLogger(__name__)

RELOADED = "models", "loras", "lora_dir", "vaes", "controlnets", "warmup"


class Prover(Protocol):
    """Each method raises if what it is given does not work."""

    async def warm_up(self, edition: Edition, index: int, report: Report) -> list[Need]: ...

    async def prove(
        self, edition: Edition, kind: str, name: str, needs: Sequence[Need], report: Report
    ) -> None: ...

    async def prove_lora(self, edition: Edition, name: str, model: str) -> None: ...


@dataclass(frozen=True)
class Press:
    """How this replica makes an edition. Both block."""

    load: Callable[[Settings], Catalogue]
    bind: Callable[[Settings, Catalogue], Edition]


@dataclass
class Rollout:
    editions: Editions
    press: Press
    prover: Prover
    report: Report
    _changes: dict[tuple[str, str], Change] = field(default_factory=dict)

    async def run(self, read: Settings) -> list[Change]:
        with ExitStack() as in_use:
            old = in_use.enter_context(self.editions.using())
            if "models" in old.settings.model_fields_set - read.model_fields_set:
                raise NotFoundError("the config names no model: was it being written?")
            for key, value in read:
                if key not in RELOADED and value != getattr(old.settings, key):
                    self.report(Notice(f"{key} has changed, and takes effect at the next start"))
            # A copy of the table of models, in which a failed one gets its old settings back.
            taken = {key: getattr(read, key) for key in RELOADED} | {"models": dict(read.models)}
            settings = old.settings.model_copy(update=taken)
            settings.model_fields_set.difference_update({*RELOADED} - read.model_fields_set)
            catalogue = await asyncio.to_thread(self.press.load, settings)

            async def draft() -> Edition:
                edition = await asyncio.to_thread(self.press.bind, settings, catalogue)
                return in_use.enter_context(self.editions.using(edition))

            self._compare(old, settings, catalogue)
            new = await draft()
            for change in list(self._changes.values()):
                if change.outcome in ("added", "updated") and not await self._prove(
                    old, new, change
                ):
                    new = await draft()
            served = catalogue.models.loaded
            if catalogue.default_model not in served and old.catalogue.default_model in served:
                catalogue.default_model = old.catalogue.default_model
            await self._renew_loras(old, new)
            for index in range(len(settings.warmup)):
                if error := await _error_of(self.prover.warm_up(new, index, self.report)):
                    self._note(Change("warmup", str(index), "failed", error=error))
            if not new.models:
                raise NotFoundError(f"no model would be left: {self._errors()}")
            self.editions.current = new
        return list(self._changes.values())

    def _compare(self, old: Edition, settings: Settings, catalogue: Catalogue) -> None:
        """What is as it was stays the same object, with all that it has in memory."""
        for kind in ("vae", "controlnet", "model"):
            before, shelf = old.catalogue.shelves[kind], catalogue.shelves[kind]
            names = getattr(settings, f"{kind}s")
            for name in names:
                was, now = before.loaded.get(name), shelf.loaded.get(name)
                if not now:
                    self._keep_old(old, settings, catalogue, kind, name, shelf.failures[name])
                elif not was:
                    self._note(Change(kind, name, "added", now.hash))
                elif was.hash != now.hash or (
                    kind == "model" and old.settings.of_model(name) != settings.of_model(name)
                ):
                    self._note(Change(kind, name, "updated", now.hash))
                else:
                    shelf.loaded[name] = was
                    self._note(Change(kind, name, "unchanged", was.hash))
            shelf.loaded = {name: shelf.loaded[name] for name in names if name in shelf.loaded}
            for name in sorted(before.loaded.keys() - names):
                self._note(Change(kind, name, "removed"))

    async def _prove(self, old: Edition, new: Edition, change: Change) -> bool:
        kind, name = change.kind, change.name

        async def prove() -> None:
            if kind == "model":
                self.editions.make_room(new.catalogue.models.loaded[name])
            await self.prover.prove(new, kind, name, new.engines_like(old, kind, name), self.report)

        if error := await _error_of(prove()):
            self._keep_old(old, new.settings, new.catalogue, kind, name, error)
        elif kind == "model":
            announce(new.catalogue.models.loaded[name])
        return not error

    def _keep_old(
        self, old: Edition, settings: Settings, new: Catalogue, kind: str, name: str, error: str
    ) -> None:
        shelf = new.shelves[kind]
        if was := old.catalogue.shelves[kind].loaded.get(name):
            shelf.loaded[name] = was
            shelf.failures.pop(name, None)
            if kind == "model":
                settings.models[name] = old.settings.models[name]
        else:
            shelf.loaded.pop(name, None)
            shelf.failures[name] = error
        self._note(Change(kind, name, "failed", was.hash if was else "", error))

    async def _renew_loras(self, old: Edition, new: Edition) -> None:
        before, library = old.catalogue.loras, new.catalogue.loras
        offered = await asyncio.to_thread(library.names)
        for name, (digest, models) in before.in_use().items():
            if name not in offered:
                self._note(Change("lora", name, "removed"))
            elif await asyncio.to_thread(library.inherit, name, before, only_if_unchanged=True):
                self._note(Change("lora", name, "unchanged", digest))
            elif error := await _error_of(self._prove_lora(new, name, models)):
                library.inherit(name, before)
                self._note(Change("lora", name, "failed", digest, error))
            else:
                now = (await asyncio.to_thread(library.get, name)).digest
                self._note(Change("lora", name, "unchanged" if now == digest else "updated", now))
        for name in sorted({*old.settings.loras, *new.settings.loras}):
            if ("lora", name) in self._changes:
                continue
            if name not in new.settings.loras:
                self._note(Change("lora", name, "removed"))
            elif problem := await asyncio.to_thread(library.problem_with, name):
                self._note(Change("lora", name, "failed", error=without_folders(problem)))
            elif name not in old.settings.loras:
                self._note(Change("lora", name, "added"))

    async def _prove_lora(self, new: Edition, name: str, models: Sequence[str]) -> None:
        """It may have been replaced together with a model, so to fit one of them is enough."""
        await asyncio.to_thread(new.catalogue.loras.get, name)
        served, errors = [each for each in models if each in new.catalogue.models.loaded], []
        for model in served:
            try:
                await self.prover.prove_lora(new, name, model)
            except WarmkilnError as error:
                errors.append(error)
        if served and len(errors) == len(served):
            raise errors[0]
        for each in errors:
            self.report(Notice(headline(each)))

    def _note(self, change: Change) -> None:
        self._changes[change.kind, change.name] = change

    def _errors(self) -> str:
        return "; ".join(f"{c.name}: {c.error}" for c in self._changes.values() if c.error)


async def _error_of(work: Awaitable[object]) -> str:
    try:
        await work
    except WarmkilnError as error:
        return without_folders(str(error))
    except Exception as error:  # weights that are wrong in some new way must not stop the rest
        log.exception("a new version failed")
        return f"it failed with a {type(error).__name__}: see the server's log"
    return ""
