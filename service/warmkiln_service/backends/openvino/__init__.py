"""The `openvino` backend. Binding compiles for the device, unless the plan has the blob."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from warmkiln.errors import BuildFailedError
from warmkiln_service.backends import onnx as graph
from warmkiln_service.backends.base import (
    Availability,
    BackendCapabilities,
    BuildSpec,
    Options,
    Runner,
    refuse_quantization,
)
from warmkiln_service.backends.binding import BoundPlan
from warmkiln_service.backends.choices import Choices
from warmkiln_service.backends.inductor.toolchain import instruction_set
from warmkiln_service.backends.interface import Interface
from warmkiln_service.config.recipe import Precision, Quantization, Recipe
from warmkiln_service.models.weights import ChangedWeights, Weights
from warmkiln_service.system.packages import missing, version_of

_MODEL_FILE, _BLOB_FILE, _SETUP_FILE = "model.xml", "compiled.blob", "openvino.json"
_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}


class OpenVinoOptions(Options, frozen=True):
    device: str = Field(default="CPU", pattern=r"^(CPU|GPU|NPU)(\.[0-9]{1,2})?$")
    cache_blob: bool | None = None  # by default, for the devices that are slow to compile for


class _CompileSetup(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    precision: Precision
    quantization: Quantization | None


@dataclass(frozen=True)
class OpenVinoPlan:
    folder: Path
    interface: Interface
    setup: _CompileSetup


class OpenVinoBackend:
    name = "openvino"
    options_class = OpenVinoOptions

    def __init__(self, device: torch.device, options: OpenVinoOptions) -> None:
        self.options = options
        self._device = device
        self._kind = options.device[:3]
        precisions: dict[str, tuple[Precision, ...]] = {
            "CPU": ("fp32", "bf16", "fp16"),
            "GPU": ("fp16", "fp32"),
            "NPU": ("fp16",),
        }
        self.capabilities = BackendCapabilities(
            precisions=precisions[self._kind],
            starts_cold=self._kind != "CPU",
            copies_weights=True,
            shared=(graph.shared_graph(),),
            fast_elsewhere=precisions[self._kind] if self._kind != "CPU" else (),
        )

    @cached_property
    def _core(self) -> Any:
        import openvino

        return openvino.Core()

    def availability(self) -> Availability:
        if unavailable := missing("openvino", "openvino"):
            return Availability.neither(unavailable)
        if self._device.type != "cpu":
            return Availability.neither(
                "OpenVINO takes its tensors from the CPU: use --device cpu, and openvino.device"
            )
        wanted = self.options.device
        present = [wanted] if wanted == "CPU" else self._core.available_devices
        if not any(wanted in (each, each[:3]) for each in present):
            return Availability.neither(
                f"OpenVINO sees {', '.join(present)} and no {wanted}: install that device's driver"
            )
        return Availability(missing("onnx", *graph.EXPORTER))

    def adapt(self, recipe: Recipe, component: str) -> Recipe:
        refuse_quantization(self.name, recipe, ("int8_weights", "int4_weights"), "nncf")
        asked = self.options.cache_blob
        baked = bool(recipe.quantization) or (self._kind != "CPU" if asked is None else asked)
        return replace(recipe, target="onnx", fp32_graph=True, baked=baked, quantize_layers="all")

    def fingerprint(self) -> Mapping[str, str]:
        hardware = instruction_set()
        if self._kind != "CPU":
            hardware = self._core.get_property(self.options.device, "FULL_DEVICE_NAME")
        return {"hardware": f"{self._kind} {hardware}", "openvino_version": version_of("openvino")}

    def build(self, build_spec: BuildSpec, folder: Path, scratch: Path) -> None:
        import openvino

        from warmkiln_service.backends.openvino import models

        interface = graph.obtain_graph(build_spec, folder)
        recipe = build_spec.recipe
        converted = models.convert(self._core, folder / graph.GRAPH_FILE, interface)
        openvino.save_model(converted, folder / _MODEL_FILE, compress_to_fp16=False)
        setup = _CompileSetup(precision=recipe.precision, quantization=recipe.quantization)
        (folder / _SETUP_FILE).write_text(setup.model_dump_json())
        if recipe.baked:
            model, _held = self._with_weights(self.load(folder), build_spec.real_weights())
            if method := recipe.quantization:
                layers = {method.partition("_")[0]: models.count_compressed(model, method)}
                Choices.add_rewrites(folder, layers)
            with (folder / _BLOB_FILE).open("wb") as file:
                file.write(self._compile(model, setup).export_model().getbuffer())

    def load(self, folder: Path) -> OpenVinoPlan:
        setup = _CompileSetup.model_validate_json((folder / _SETUP_FILE).read_bytes())
        return OpenVinoPlan(folder, Interface.read(folder), setup)

    def bind(self, plan: OpenVinoPlan, weights: Weights) -> Runner:
        blob = plan.folder / _BLOB_FILE
        held = object()
        if blob.exists() and not isinstance(weights, ChangedWeights):
            settings = self._settings(plan.setup)
            compiled = self._core.import_model(blob.read_bytes(), self.options.device, settings)
        else:
            model, held = self._with_weights(plan, weights)
            compiled = self._compile(model, plan.setup)
        return BoundPlan(_Request(compiled, held), plan.interface, weights)

    def _with_weights(self, plan: OpenVinoPlan, weights: Weights) -> tuple[Any, object]:
        """The model, and the tensors that must last as long as what is compiled from it."""
        from warmkiln_service.backends.openvino import models

        tensors = graph.named_weights(plan.interface, weights)
        model = self._core.read_model(plan.folder / _MODEL_FILE)
        models.fill_in(model, tensors)
        method = plan.setup.quantization
        return models.compressed(model, method) if method else model, tensors

    def _settings(self, setup: _CompileSetup) -> dict[str, object]:
        # Left alone it would pick bf16 where it can, and quantise activations for int8 weights.
        settings: dict[str, object] = {"PERFORMANCE_HINT": "LATENCY"}
        if self._kind != "NPU":
            settings["INFERENCE_PRECISION_HINT"] = _TYPES[setup.precision]
            settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        if self._kind == "CPU":
            settings["INFERENCE_NUM_THREADS"] = torch.get_num_threads()
        return settings

    def _compile(self, model: Any, setup: _CompileSetup) -> Any:
        compiled = self._core.compile_model(model, self.options.device, self._settings(setup))
        used = compiled.get_property("INFERENCE_PRECISION_HINT").to_string()
        if used != _TYPES[setup.precision]:
            raise BuildFailedError(
                f"OpenVINO would run this {self._kind} in {used}, not {setup.precision}: "
                "choose another precision"
            )
        return compiled


class _Request:
    def __init__(self, compiled: Any, held: object) -> None:
        self._request = compiled.create_infer_request()
        self._held = held

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = self._request.infer([each.numpy() for each in inputs], share_inputs=True)
        return [torch.from_numpy(each) for each in results.to_tuple()]
