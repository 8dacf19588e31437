"""One reload: new versions are loaded and validated beside the old, and then the names switch."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

from warmkiln.errors import FailedPreconditionError, NotFoundError, WarmkilnError
from warmkiln_hosting.error_text import headline, without_folders
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.entries import Notice
from warmkiln_service.engines.manager import EngineManager
from warmkiln_service.engines.planning.requirements import Requirement
from warmkiln_service.models.add_ons.lora.library import Lora
from warmkiln_service.pipeline.loading.add_on_kinds import ADD_ON_KINDS
from warmkiln_service.serving.catalog.checkpoints import with_checkpoints
from warmkiln_service.serving.catalog.repository import ModelRepository, announce
from warmkiln_service.serving.catalog.snapshot import ServingSnapshot
from warmkiln_service.serving.catalog.snapshot_manager import SnapshotManager
from warmkiln_service.serving.events import Change, Report

log = logging.getLogger(__name__)

RELOADED = (
    *("models", "model_dir", "loras", "lora_dir", "embedding_dir"),
    *("image_encoders", "tokenizer_dir", "warmup", "callers"),
    *(each.setting for each in ADD_ON_KINDS),
)


class ReloadValidator(Protocol):
    """Each method raises if what it is given does not work."""

    async def warm_up(self, snapshot: ServingSnapshot, index: int, report: Report) -> None: ...

    async def validate(
        self,
        snapshot: ServingSnapshot,
        kind: str,
        name: str,
        requirements: Sequence[Requirement],
        report: Report,
    ) -> None: ...

    async def validate_lora(self, snapshot: ServingSnapshot, name: str, model: str) -> None: ...


@dataclass(frozen=True)
class SnapshotFactory:
    """How this replica makes a snapshot. All of them block."""

    begin: Callable[[Settings], ModelRepository]  # with nothing loaded
    load: Callable[[Settings, ModelRepository], ModelRepository]
    bind: Callable[[Settings, ModelRepository], ServingSnapshot]


@dataclass
class Rollout:
    engines: EngineManager
    snapshots: SnapshotManager
    snapshot_factory: SnapshotFactory
    validator: ReloadValidator
    report: Report
    _changes: dict[tuple[str, str], Change] = field(default_factory=dict)

    async def run(self, read: Settings) -> list[Change]:
        with ExitStack() as in_use:
            old = in_use.enter_context(self.snapshots.using())
            if "models" in old.settings.model_fields_set - read.model_fields_set:
                raise NotFoundError("the config names no model: was it being written?")
            if bool(read.callers) != bool(old.settings.callers):
                raise FailedPreconditionError(
                    "it would add the first caller or remove the last, which needs a restart"
                )
            for key, value in read:
                if key not in RELOADED and value != getattr(old.settings, key):
                    self.report(Notice(f"{key} has changed, and takes effect at the next start"))
            # A copy of the table of models, in which a failed one gets its old settings back.
            taken = {key: getattr(read, key) for key in RELOADED} | {"models": dict(read.models)}
            settings = old.settings.model_copy(update=taken)
            settings.model_fields_set.difference_update({*RELOADED} - read.model_fields_set)
            repository = await asyncio.to_thread(self.snapshot_factory.begin, settings)
            files = [old.repository.models.loaded[each].file for each in old.repository.opened]
            settings = await asyncio.to_thread(with_checkpoints, settings, files)
            await asyncio.to_thread(self.snapshot_factory.load, settings, repository)

            async def draft() -> ServingSnapshot:
                snapshot = await asyncio.to_thread(self.snapshot_factory.bind, settings, repository)
                return in_use.enter_context(self.snapshots.using(snapshot))

            self._compare(old, settings, repository)
            new = await draft()
            for change in list(self._changes.values()):
                if change.outcome in ("added", "updated") and not await self._validate(
                    old, new, change
                ):
                    new = await draft()
            served = repository.models.loaded
            is_lost = repository.default_model in repository.models.failures
            if is_lost and old.repository.default_model in served:
                repository.default_model = old.repository.default_model
            await self._renew_loras(old, new)
            for index in range(len(settings.warmup)):
                if error := await _error_of(self.validator.warm_up(new, index, self.report)):
                    self._note(Change("warmup", str(index), "failed", error=error))
            if not (new.models or settings.model_dir):
                raise NotFoundError(f"no model would be left: {self._errors()}")
            self.snapshots.current = new
        return list(self._changes.values())

    def _compare(
        self, old: ServingSnapshot, settings: Settings, repository: ModelRepository
    ) -> None:
        """What is as it was stays the same object, with all that it has in memory."""
        names_by_kind = {each.name: list(each.sources(settings)) for each in ADD_ON_KINDS}
        names_by_kind["model"] = list(settings.models)
        for kind, names in names_by_kind.items():
            before = old.repository.by_kind[kind]
            named = repository.by_kind[kind]
            for name in names:
                was = before.loaded.get(name)
                now = named.loaded.get(name)
                if not now:
                    self._keep_old(old, settings, repository, kind, name, named.failures[name])
                elif not was:
                    self._note(Change(kind, name, "added", now.hash))
                elif was.hash != now.hash or (
                    kind == "model" and old.settings.of_model(name) != settings.of_model(name)
                ):
                    self._note(Change(kind, name, "updated", now.hash))
                else:
                    named.loaded[name] = was
                    self._note(Change(kind, name, "unchanged", was.hash))
            named.loaded = {name: named.loaded[name] for name in names if name in named.loaded}
            for name in sorted(before.loaded.keys() - names):
                self._note(Change(kind, name, "removed"))

    async def _validate(self, old: ServingSnapshot, new: ServingSnapshot, change: Change) -> bool:
        kind = change.kind
        name = change.name

        async def validate() -> None:
            if kind == "model":
                self.snapshots.make_room(new.repository.models.loaded[name])
            requirements = new.engines_like(old, kind, name, self.engines.loaded())
            await self.validator.validate(new, kind, name, requirements, self.report)

        if error := await _error_of(validate()):
            self._keep_old(old, new.settings, new.repository, kind, name, error)
        elif kind == "model":
            announce(new.repository.models.loaded[name])
        return not error

    def _keep_old(
        self,
        old: ServingSnapshot,
        settings: Settings,
        new: ModelRepository,
        kind: str,
        name: str,
        error: str,
    ) -> None:
        named = new.by_kind[kind]
        if was := old.repository.by_kind[kind].loaded.get(name):
            named.loaded[name] = was
            named.failures.pop(name, None)
            if kind == "model":
                settings.models[name] = old.settings.models[name]
        else:
            named.loaded.pop(name, None)
            named.failures[name] = error
        self._note(Change(kind, name, "failed", was.hash if was else "", error))

    async def _renew_loras(self, old: ServingSnapshot, new: ServingSnapshot) -> None:
        before = old.repository.loras
        library = new.repository.loras
        for key, (digest, models) in before.in_use().items():
            name = await asyncio.to_thread(before.name_of, key)
            if not (lora := await asyncio.to_thread(library.successor_to, key, before)):
                self._note(Change("lora", name, "removed"))
            elif await asyncio.to_thread(library.inherit, lora, before, only_if_unchanged=True):
                self._note(Change("lora", name, "unchanged", digest))
            elif error := await _error_of(self._validate_lora(new, lora, models)):
                library.inherit(lora, before)
                self._note(Change("lora", name, "failed", digest, error))
            else:
                now = (await asyncio.to_thread(library.get, lora)).digest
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

    async def _validate_lora(self, new: ServingSnapshot, lora: Lora, models: Sequence[str]) -> None:
        """It may have been replaced together with a model, so to fit one of them is enough."""
        await asyncio.to_thread(new.repository.loras.get, lora)
        served = [each for each in models if each in new.repository.models.loaded]
        errors = []
        for model in served:
            try:
                await self.validator.validate_lora(new, lora.key, model)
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
