"""The `inductor` backend: AOTInductor plans that hold kernels and no weights."""

import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.backends.base import (
    Availability,
    BackendCapabilities,
    BuildSpec,
    refuse_quantization,
)
from warmkiln_service.backends.binding import BoundPlan, with_weights
from warmkiln_service.backends.inductor import gpu_toolchain, toolchain
from warmkiln_service.backends.inductor.cuda_graphs import Recorder, Replayed
from warmkiln_service.backends.inductor.options import InductorOptions
from warmkiln_service.backends.inductor.runtime import LIBRARY_FILE, PlanLibrary
from warmkiln_service.backends.interface import Interface
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.weights import Weights
from warmkiln_service.rewrites.gpu.widening import generation_of

_FIRST_WITH_INT8, _FIRST_WITH_FP8 = (7, 5), (8, 9)


@dataclass(frozen=True)
class InductorPlan:
    library: PlanLibrary
    interface: Interface


class InductorBackend:
    name = "inductor"
    options_class = InductorOptions

    def __init__(self, device: torch.device, options: InductorOptions | None = None) -> None:
        self.options = options or InductorOptions()
        self._on_gpu = device.type != "cpu"
        self._device = device
        self._recorders: dict[int, Recorder] = {}

    @cached_property
    def capabilities(self) -> BackendCapabilities:
        has_int8 = not self._on_gpu or generation_of(self._device) >= _FIRST_WITH_INT8
        return BackendCapabilities(
            starts_cold=self._on_gpu, frees_sizes=True, unpacks=True, multiplies_int8=has_int8
        )

    def availability(self) -> Availability:
        if sys.platform != "linux" or toolchain.target() is None:
            return Availability.neither("the inductor backend needs Linux on x86-64 or Arm64")
        if toolchain.find_compiler() is None:
            return Availability(
                cannot_build=f"no C++ compiler: {Path(toolchain.compiler_name()).name} was not "
                "found. Install one (`apt-get install g++` or `dnf install gcc-c++`), "
                "or set CXX to its path"
            )
        return Availability(
            gpu_toolchain.build_unavailable_reason(self._device) if self._on_gpu else ""
        )

    def adapt(self, recipe: Recipe, component: str) -> Recipe:
        if recipe.quantization == "int8_dynamic" and not self.capabilities.multiplies_int8:
            raise FailedPreconditionError(
                f"quantize has int8_dynamic, which {self._device} cannot multiply: that takes a "
                "CPU, or an NVIDIA GPU from Turing on. Leave it out"
            )
        if recipe.quantization not in ("fp8", "int8_dynamic"):
            refuse_quantization(self.name, recipe, () if self._on_gpu else ("int8_weights",))
        elif (
            recipe.quantization == "fp8"
            and self._on_gpu
            and generation_of(self._device) < _FIRST_WITH_FP8
        ):
            raise FailedPreconditionError(
                f"quantize has fp8, which {self._device} cannot multiply: that takes an NVIDIA GPU "
                f'from Ada on. To save memory alone, set storage = "{component}=fp8"'
            )
        return replace(recipe, target="gpu" if self._on_gpu else "cpu")

    def fingerprint(self) -> Mapping[str, str]:
        return {
            **gpu_toolchain.hardware_fields(self._device),
            "libc_version": "-".join(platform.libc_ver()),
            "backend_options": self.options.for_key(leave_out={"cuda_graphs"}),
        }

    def build(self, build_spec: BuildSpec, folder: Path, scratch: Path) -> None:
        from warmkiln_service.backends.inductor.compiler import compile_plan

        compile_plan(build_spec, self._device, self.options, folder, scratch)

    def load(self, folder: Path) -> InductorPlan:
        interface = Interface.read(folder)
        return InductorPlan(PlanLibrary(folder / LIBRARY_FILE, self._device), interface)

    def bind(self, plan: InductorPlan, weights: Weights) -> BoundPlan:
        interface = plan.interface
        run = partial(plan.library.run, output_count=len(interface.outputs))
        return BoundPlan(with_weights(run, interface, weights), interface, weights)

    def can_record(self, plan: InductorPlan) -> bool:
        is_fixed = not plan.interface.has_ranges
        return self._device.type == "cuda" and self.options.cuda_graphs and is_fixed

    def bind_recorded(self, plan: InductorPlan, weights: Weights, pool: int) -> BoundPlan:
        """As a CUDA graph. Those with the same `pool` share their scratch memory."""
        interface = plan.interface
        recorder = self._recorders.setdefault(pool, Recorder(self._device))
        run = partial(plan.library.run, output_count=len(interface.outputs))
        memos = {at for at, slot in enumerate(interface.inputs) if slot.source.projected}
        launch = Replayed(recorder, with_weights(run, interface, weights), memos)
        return BoundPlan(launch, interface, weights)
