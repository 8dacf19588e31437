"""The `torch-compile` backend. A plan is an exported graph, and the caches of compiling it once.

torch.compile must trace again in each process, so an engine's first call is slow.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from warmkiln.errors import quoted, suggestion
from warmkiln_service.backends.base import (
    Availability,
    BackendCapabilities,
    BuildSpec,
    Options,
    Runner,
    refuse_quantization,
)
from warmkiln_service.backends.binding import BoundPlan, with_weights
from warmkiln_service.backends.inductor import gpu_toolchain, toolchain
from warmkiln_service.backends.interface import Interface, Slot
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.weights import Weights
from warmkiln_service.rewrites.tuning import Tuner

_PROGRAM_FILE, _CACHES_FILE = "program.pt2", "caches.bin"


class TorchCompileOptions(Options, frozen=True):
    backend: str = "inductor"
    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = (
        "default"
    )
    fullgraph: bool = True


@dataclass(frozen=True)
class TorchCompilePlan:
    folder: Path
    interface: Interface
    device: torch.device
    options: TorchCompileOptions

    @cached_property
    def compiled(self) -> Callable[..., Sequence[Tensor]]:
        """Made by the first call, on the thread that traces: a trace changes flags for the whole
        process, and a graph that another thread loads meanwhile is never compiled."""
        if (self.folder / _CACHES_FILE).exists():
            torch.compiler.load_cache_artifacts((self.folder / _CACHES_FILE).read_bytes())
        module = torch.export.load(self.folder / _PROGRAM_FILE).graph_module
        for node in module.graph.nodes:  # the plan may be from a GPU with another index
            if "device" in node.kwargs:
                node.update_kwarg("device", self.device)
        module.recompile()
        # Compiled through the module, all plans would share one limit on recompiles.
        compiled: Callable[..., Sequence[Tensor]]
        compiled = torch.compile(module.forward, **self.options.model_dump())
        return compiled

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given = []
        for slot, tensor in zip(self.interface.arguments, tensors, strict=True):
            if slot.source.kind == "weight":  # or else a CUDA graph would copy it at each call
                torch._dynamo.mark_static_address(tensor, guard=False)
            else:  # strides are guarded, even those of a side of one
                tensor = tensor.clone(memory_format=torch.contiguous_format)
                torch._dynamo.maybe_mark_dynamic(tensor, slot.varying)
            given.append(tensor)
        with torch.no_grad():
            return [each.clone() for each in self.compiled(*given)]


class TorchCompileBackend:
    name = "torch-compile"
    options_class = TorchCompileOptions
    capabilities = BackendCapabilities(starts_cold=True, traces_in_server=True)

    def __init__(self, device: torch.device, options: TorchCompileOptions) -> None:
        self.options = options
        self._device = device

    def availability(self) -> Availability:
        name = self.options.backend
        # Listing imports every backend, whose objects then lengthen each garbage collection.
        if name != "inductor" and name not in torch.compiler.list_backends(exclude_tags=()):
            return Availability.neither(
                f"torch.compile has no backend {quoted(name)}: install the package that "
                f"registers it; {suggestion(name, torch.compiler.list_backends())}"
            )
        if name == "inductor" and toolchain.find_compiler() is None:
            return Availability.neither(
                "torch.compile needs a C++ compiler on every replica: `apt-get install g++`"
            )
        return Availability()

    def adapt(self, recipe: Recipe, component: str) -> Recipe:
        refuse_quantization(self.name, recipe)
        return replace(recipe, target="other")

    def fingerprint(self) -> Mapping[str, str]:
        owners = entry_points(group="torch_dynamo_backends", name=self.options.backend)
        return {
            **gpu_toolchain.hardware_fields(self._device),
            "backend_options": self.options.for_key(),
            "compiler_version": ",".join(each.dist.version for each in owners if each.dist)
            or "own",
        }

    def build(self, build_spec: BuildSpec, folder: Path, scratch: Path) -> None:
        from warmkiln_service.backends.exporting import rewritten, traced

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
        if self._device.type != "cpu":
            torch.accelerator.set_device_index(self._device)
        exported = rewritten(traced(build_spec), build_spec, Tuner(), self._device)
        program = exported.program()
        program.example_inputs = None
        torch.export.save(program, folder / _PROGRAM_FILE)
        exported.interface.write(folder)
        exported.choices.write(folder)
        print("compiling", flush=True)
        self.load(folder).run([self._zeros(slot) for slot in exported.interface.arguments])
        if caches := torch.compiler.save_cache_artifacts():
            (folder / _CACHES_FILE).write_bytes(caches[0])

    def load(self, folder: Path) -> TorchCompilePlan:
        return TorchCompilePlan(folder, Interface.read(folder), self._device, self.options)

    def bind(self, plan: TorchCompilePlan, weights: Weights) -> Runner:
        return BoundPlan(with_weights(plan.run, plan.interface, weights), plan.interface, weights)

    def _zeros(self, slot: Slot) -> Tensor:
        """NumPy's take no memory until they are written to."""
        empty = torch.from_numpy(np.zeros(slot.size, np.uint8)).view(slot.torch_dtype)
        form = torch.empty(slot.shape, device="meta")
        if slot.source.layout:  # a replica's call finds the caches only if its strides are these
            form = form.contiguous(memory_format=torch.channels_last)
        return empty.as_strided(slot.shape, form.stride()).to(self._device).detach()
