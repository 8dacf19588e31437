"""The `tensorrt` backend, for TensorRT and TensorRT-RTX. Its plans hold no weights."""

import platform
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch

from warmkiln_service.backends import onnx as graph
from warmkiln_service.backends.base import (
    Availability,
    BackendCapabilities,
    BuildSpec,
    Runner,
    Shared,
    refuse_quantization,
)
from warmkiln_service.backends.binding import BoundPlan, with_weights
from warmkiln_service.backends.tensorrt.engine import TensorRtEngine
from warmkiln_service.backends.tensorrt.library import (
    TIMINGS_FILE,
    Package,
    TensorRtLibrary,
    TensorRtOptions,
)
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.weights import Weights
from warmkiln_service.system.packages import is_installed, missing

_EXTRAS = {"tensorrt": "tensorrt", "tensorrt_rtx": "tensorrt-rtx"}


class TensorRtPlan:
    """An engine holds weights, so it lasts only as long as something is bound to it."""

    def __init__(self, deserialize: Callable[[], TensorRtEngine]) -> None:
        self._deserialize = deserialize
        self._engine: Callable[[], TensorRtEngine | None] = lambda: None

    def engine(self) -> TensorRtEngine:
        engine = self._engine() or self._deserialize()
        self._engine = weakref.ref(engine)
        return engine


class TensorRtBackend:
    name = "tensorrt"
    options_class = TensorRtOptions

    def __init__(self, device: torch.device, options: TensorRtOptions) -> None:
        self.options = options
        self._device = device
        self._on_gpu = device.type == "cuda" and not torch.version.hip
        has_only_rtx = is_installed("tensorrt_rtx") and not is_installed("tensorrt")
        self._package: Package = options.package or ("tensorrt_rtx" if has_only_rtx else "tensorrt")

    @cached_property
    def _library(self) -> TensorRtLibrary:
        return TensorRtLibrary(self._package)

    @cached_property
    def capabilities(self) -> BackendCapabilities:
        shared = [graph.shared_graph()]
        if not self._library.is_rtx:
            shared.append(Shared("tensorrt-timings", self._machine(), (TIMINGS_FILE,)))
        return BackendCapabilities(
            starts_cold=True,
            copies_weights=self.options.weights == "refit",
            builds_with_weights=self.options.weights == "refit",
            shared=tuple(shared),
            fast_elsewhere=() if self._on_gpu else ("fp16", "bf16", "fp32"),
        )

    def availability(self) -> Availability:
        if unavailable := missing(_EXTRAS[self._package], self._package):
            return Availability.neither(unavailable)
        try:
            is_rtx = self._library.is_rtx
        except (ImportError, OSError) as error:
            return Availability.neither(f"{self._package} does not load ({error}): reinstall it")
        cannot_build = missing("onnx", *graph.EXPORTER)
        if self._on_gpu:
            return Availability(cannot_build)
        cannot_load = f"TensorRT runs on an NVIDIA GPU, not on {self._device}: use --device cuda"
        if is_rtx and self.options.weights == "inputs":
            return Availability(cannot_build, cannot_load)
        hint = ". To build without one, set tensorrt.weights=inputs" if is_rtx else ""
        return Availability.neither(cannot_load + hint)

    def adapt(self, recipe: Recipe, component: str) -> Recipe:
        refuse_quantization(self.name, recipe)
        return replace(recipe, target="onnx")

    def fingerprint(self) -> Mapping[str, str]:
        return {**self._machine(), "backend_options": self.options.for_key(leave_out={"package"})}

    def build(self, build_spec: BuildSpec, folder: Path, scratch: Path) -> None:
        from warmkiln_service.backends.tensorrt.builder import EngineBuilder

        interface = graph.obtain_graph(build_spec, folder)
        if self._on_gpu:
            torch.cuda.set_device(self._device)
        builder = EngineBuilder(self._library, self.options)
        builder.parse(folder, interface)
        builder.write(folder, interface)

    def load(self, folder: Path) -> TensorRtPlan:
        return TensorRtPlan(partial(TensorRtEngine, self._library, folder, self._device))

    def bind(self, plan: TensorRtPlan, weights: Weights) -> Runner:
        engine = plan.engine()
        interface = engine.interface
        if self.options.weights == "refit":
            launch = partial(engine.run_with, weights, graph.input_names(interface))
            return BoundPlan(launch, interface, weights)
        run = partial(engine.run, list(graph.named_slots(interface)))
        return BoundPlan(with_weights(run, interface, weights), interface, weights)

    def _machine(self) -> dict[str, str]:
        # An RTX plan is made specific to its GPU as it loads.
        gpu = "RTX" if self._library.is_rtx else torch.cuda.get_device_name(self._device)
        return {
            "hardware": f"{gpu} {platform.system()} {platform.machine()}",
            f"{self._package}_version": self._library.api.__version__,
        }
