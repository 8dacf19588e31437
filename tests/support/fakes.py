"""A backend that builds in no time, for testing the cache and queue logic around real ones."""

import asyncio
import json
import tempfile
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import torch

from tests.support.graphs import FixedTuner
from tests.support.modules import whole
from warmkiln.errors import BuildFailedError
from warmkiln_service.backends import EAGER, choose_backend
from warmkiln_service.backends.base import Availability, BackendCapabilities
from warmkiln_service.backends.binding import BoundPlan, with_weights
from warmkiln_service.backends.blocks import build_blocks
from warmkiln_service.backends.exporting import rewritten, traced
from warmkiln_service.engines import setup
from warmkiln_service.engines.entries import LocalBuildError
from warmkiln_service.engines.planning import assignment
from warmkiln_service.models.architecture import architecture_of, without_weights
from warmkiln_service.models.quantized.packed_layers import with_packed_layers
from warmkiln_service.pipeline.families import FAMILIES


@dataclass(eq=False)
class FakeCompiler:
    """Plays both the backend and the build subprocess."""

    name: str = "fake"
    capabilities: BackendCapabilities = field(default_factory=BackendCapabilities)
    version: str = "1"
    content: bytes = b"a plan"
    flavour: bytes = b""  # makes a plan differ from another's, and still load
    failure: str = ""
    is_sick: bool = False  # its machine is, so its builds fail
    error: float = 0  # how far its engines are from eager
    builds: list = field(default_factory=list)
    running: int = 0
    most_at_once: int = 0
    may_finish: threading.Event = field(default_factory=threading.Event)

    def install(self, monkeypatch):
        monkeypatch.setattr(assignment, "choose_backend", self.choose)
        monkeypatch.setattr(setup, "BuildLauncher", lambda *settings: self)

    def choose(self, name, backends):
        return choose_backend(name, backends) if name == EAGER else [self]

    def availability(self):
        return Availability()

    def adapt(self, recipe, component):
        return recipe

    def fingerprint(self):
        return {"runtime_version": self.version}

    async def build(self, spec, destination, is_awaited=bool):
        self.builds.append(spec.call.component.name)
        self.running += 1
        self.most_at_once = max(self.most_at_once, self.running)
        try:
            await self.gate()
            if self.is_sick:
                raise LocalBuildError("No space left on device")
            if self.failure:
                raise BuildFailedError(self.failure)
            component = spec.call.component
            names = spec.model.family.name, component.name, component.variant
            which = " ".join(["", spec.recipe.precision, *names])
            (destination / "plan.bin").write_bytes(
                self.content + self.flavour + (spec.digest + which).encode()
            )
        finally:
            self.running -= 1

    async def gate(self):
        gate = self.may_finish
        while not gate.is_set():
            await asyncio.sleep(0.01)

    def load(self, folder):
        if not (plan := (folder / "plan.bin").read_bytes()).startswith(self.content):
            raise OSError("not a plan that this runtime can load")
        return plan

    def bind(self, plan, weights):
        precision, family, name, variant = plan.decode("latin-1").split(" ")[-4:]
        component = FAMILIES[family].component(name, variant)
        module = whole(weights, precision)

        def run(inputs):
            outputs = component.run_eager(module, precision, inputs)
            return {name: output * (1 + self.error) for name, output in outputs.items()}

        return run


@dataclass(eq=False)
class GraphCompiler(FakeCompiler):
    """It has block plans too: the real export and rewrites, whose graphs PyTorch then runs."""

    capabilities: BackendCapabilities = field(
        default_factory=lambda: BackendCapabilities(
            frees_sizes=True, unpacks=True, multiplies_int8=True
        )
    )
    target: str = "cpu"
    calls: int = 0  # of block plans
    graphs: ClassVar = {}  # for all tests, as an export takes a second

    def adapt(self, recipe, component):
        return replace(recipe, target=self.target)

    async def build(self, spec, destination, is_awaited=bool):
        await super().build(spec, destination)
        if spec.blocks:
            blocks = json.loads(json.dumps([each.for_worker() for each in spec.blocks.planned]))
            module = without_weights(type(spec.module), architecture_of(spec.module))
            module = with_packed_layers(module, spec.packings)
            with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
                exporter = SimpleNamespace(build=self._export)
                build_blocks(exporter, module, blocks, spec.recipe, destination, Path(scratch))

    def _export(self, build_spec, folder, scratch):
        if (name := f"{folder.name} {build_spec.recipe}") not in self.graphs:
            graph = traced(build_spec)
            self.graphs[name] = rewritten(graph, build_spec, FixedTuner(), torch.device("cpu"))
        self.graphs[name].interface.write(folder)
        self.graphs[name].choices.write(folder)
        (folder / "graph").write_text(name)

    def load(self, folder):
        if (folder / "graph").exists():
            return self.graphs[(folder / "graph").read_text()]
        return super().load(folder)

    def bind(self, plan, weights):
        if isinstance(plan, bytes):
            return super().bind(plan, weights)

        def run(tensors):
            self.calls += 1
            return [each * (1 + self.error) for each in plan.module(*tensors)]

        return BoundPlan(with_weights(run, plan.interface, weights), plan.interface, weights)
