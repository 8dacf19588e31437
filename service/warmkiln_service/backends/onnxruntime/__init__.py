"""The `onnxruntime` backend. Binding makes a session, which keeps its own copy of the weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from warmkiln.errors import FailedPreconditionError
from warmkiln_service.backends import onnx as graph
from warmkiln_service.backends.base import (
    Availability,
    BackendCapabilities,
    BakedInError,
    BuildSpec,
    Runner,
    refuse_quantization,
)
from warmkiln_service.backends.binding import BoundPlan
from warmkiln_service.backends.inductor.toolchain import instruction_set
from warmkiln_service.backends.interface import Interface
from warmkiln_service.backends.onnxruntime import providers
from warmkiln_service.backends.onnxruntime.providers import OnnxRuntimeOptions
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.weights import ChangedWeights, Weights
from warmkiln_service.system.packages import missing, version_of

_MODEL_FILE = "model.onnx"


@dataclass(frozen=True)
class OnnxRuntimePlan:
    model: Path
    interface: Interface


class OnnxRuntimeBackend:
    name = "onnxruntime"
    options_class = OnnxRuntimeOptions

    def __init__(self, device: torch.device, options: OnnxRuntimeOptions) -> None:
        self.options = options
        self._device = device
        self._provider = providers.provider_for(device, options)
        on_cpu = self._provider is providers.CPU
        self.capabilities = BackendCapabilities(
            precisions=("fp32", "fp16"),
            fast_elsewhere=("fp32",) if on_cpu else ("fp16", "fp32"),
            starts_cold=not on_cpu,
            copies_weights=True,
            shared=(graph.shared_graph(),),
        )

    def availability(self) -> Availability:
        if unavailable := providers.unavailable(self._provider, self._device):
            return Availability.neither(unavailable)
        without_olive = missing("olive", "olive") if self.options.olive else ""
        return Availability(missing("onnx", *graph.EXPORTER) or without_olive)

    def adapt(self, recipe: Recipe, component: str) -> Recipe:
        refuse_quantization(self.name, recipe)
        recipe = replace(recipe, target="onnx")
        if not self.options.olive:
            return recipe
        precision = "fp32" if component == "vae_encoder" else recipe.precision
        return replace(recipe, precision=precision, fp32_graph=True, baked=True)

    def fingerprint(self) -> Mapping[str, str]:
        import onnxruntime

        # A plan fits any machine, but its check against eager holds only for the like.
        on_gpu = self._provider.in_torch_memory
        hardware = torch.cuda.get_device_name(self._device) if on_gpu else instruction_set()
        return {
            "hardware": f"{self._provider.name} {hardware}",
            "onnxruntime_version": onnxruntime.__version__,
            "backend_options": self.options.for_key(),
            **({"olive_version": version_of("olive-ai")} if self.options.olive else {}),
        }

    def build(self, build_spec: BuildSpec, folder: Path, scratch: Path) -> None:
        from warmkiln_service.backends.onnx.export import with_external_weights

        interface = graph.obtain_graph(build_spec, folder)
        model = with_external_weights(folder, interface)
        if self.options.olive:
            from warmkiln_service.backends.onnxruntime.olive import optimise

            optimise(model, interface, build_spec, self._provider, folder / _MODEL_FILE, scratch)
        else:
            (folder / _MODEL_FILE).write_bytes(model.SerializeToString())

    def open_graph(self, file: Path) -> Runner:
        """One with its own weights, from a pipeline that is ONNX already."""
        if unavailable := self.availability().cannot_load:
            raise FailedPreconditionError(f"it is an ONNX pipeline, and {unavailable}")
        from warmkiln_service.backends.onnxruntime.external_graph import ExternalGraph
        from warmkiln_service.backends.onnxruntime.session import Session

        options = self.options.model_copy(update={"allow_cpu_nodes": True})
        return ExternalGraph(Session(file, {}, self._provider, options, self._device))

    def load(self, folder: Path) -> OnnxRuntimePlan:
        return OnnxRuntimePlan(folder / _MODEL_FILE, Interface.read(folder))

    def bind(self, plan: OnnxRuntimePlan, weights: Weights) -> Runner:
        from warmkiln_service.backends.onnxruntime.session import Session

        options = self.options
        if options.olive and isinstance(weights, ChangedWeights):
            raise BakedInError("Olive baked the model's weights into its engine")
        given = {} if options.olive else graph.named_weights(plan.interface, weights)
        if plan.interface.has_ranges:  # every provider leaves the arithmetic of sizes to the CPU
            options = options.model_copy(update={"allow_cpu_nodes": True})
        session = Session(plan.model, given, self._provider, options, self._device)
        return BoundPlan(session, plan.interface, weights)
