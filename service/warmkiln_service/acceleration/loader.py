"""Builds, opens and checks a script's plans, and finds those that a server has built."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from warmkiln.errors import BuildFailedError
from warmkiln_hosting.error_text import gist
from warmkiln_service.acceleration.checking import SeenCall, relative_error
from warmkiln_service.acceleration.plans import CallPlan
from warmkiln_service.acceleration.specs import CallSpec
from warmkiln_service.backends.base import Backend
from warmkiln_service.backends.calls import write_call
from warmkiln_service.backends.choices import CHOICES_FILE
from warmkiln_service.engines.build.launcher import BuildLauncher
from warmkiln_service.engines.cache.client import EngineCache
from warmkiln_service.engines.entries import Plan
from warmkiln_service.engines.keys.keyed import plan_key_of
from warmkiln_service.engines.loading.plans import OpenedPlan, PlanLoader
from warmkiln_service.system.scratch import Scratch


class CallLoader(PlanLoader[CallSpec]):
    """For one device."""

    def __init__(
        self,
        backend: Backend[Any],
        launcher: BuildLauncher,
        cache: EngineCache,
        scratch: Scratch,
        samples: Mapping[str, SeenCall],
    ) -> None:
        """`samples` has a call for each engine that is being looked up or built, by its digest."""
        super().__init__({backend.name: backend}, cache, scratch)
        self._launcher = launcher
        self._samples = samples

    async def fetch_plan(self, spec: CallSpec) -> OpenedPlan | None:
        if opened := await super().fetch_plan(spec):
            return opened
        plan = await self._from_a_server(spec) if spec.servers_kind else None
        return await self.open(spec, plan) if plan else None

    async def open(self, spec: CallSpec, plan: Plan) -> OpenedPlan:
        started = time.monotonic()
        if plan.loaded is None:
            load = partial(CallPlan, spec, self._backend(spec), plan.folder)
            await asyncio.to_thread(lambda: plan.hold(load()))
        return OpenedPlan(plan, None, started)

    async def _build(self, spec: CallSpec, folder: Path, is_awaited: Callable[[], bool]) -> None:
        description = {
            "backend": spec.backend,
            "options": self._backend(spec).options.model_dump(),
            "device": str(spec.device),
            "recipe": asdict(spec.recipe),
            "is_a_call": True,
        }
        add_files = partial(write_call, spec.traced or spec.call)
        await self._launcher.launch(spec, description, add_files, folder, is_awaited)

    async def _prepare(self, spec: CallSpec, opened: OpenedPlan) -> None:
        """Nothing: its weights are bound at each call."""

    async def _relative_error(self, spec: CallSpec, opened: OpenedPlan) -> float:
        sample = self._samples[spec.digest]
        try:
            return await asyncio.to_thread(relative_error, spec, opened.plan.loaded, sample)
        except (RuntimeError, ValueError) as error:  # such as a GPU that is full
            raise BuildFailedError(f"the check of {spec} did not run: {gist(error)}") from error

    async def _from_a_server(self, spec: CallSpec) -> Plan | None:
        """The files of one kind of block, out of the bundle of a whole transformer's."""
        for manifest in await self._cache.manifests_with(spec.servers_fields):
            key = plan_key_of(manifest.key.fields)
            has_it = any(each.name.startswith(spec.servers_kind) for each in manifest.blobs)
            suits = has_it and ("loras" in key) == spec.takes_factors
            if suits and (plan := await self.download(key, follow_up=True)):
                for file in plan.files():
                    if file.name.startswith(spec.servers_kind):
                        file.rename(file.with_name(file.name.partition(".")[2]))
                    elif file.name != CHOICES_FILE:
                        file.unlink()
                return plan
        return None
