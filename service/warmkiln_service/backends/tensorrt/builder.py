"""From the ONNX graph to a serialized engine with no weights in it. For builds only."""

from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from warmkiln.errors import BuildFailedError
from warmkiln_service.backends.interface import Interface, Slot
from warmkiln_service.backends.onnx import GRAPH_FILE, named_slots, weight_slots
from warmkiln_service.backends.onnx.export import with_external_weights
from warmkiln_service.backends.tensorrt.library import (
    ENGINE_FILE,
    TIMINGS_FILE,
    TensorRtLibrary,
    TensorRtOptions,
)


class EngineBuilder:
    def __init__(self, library: TensorRtLibrary, options: TensorRtOptions) -> None:
        self._library = library
        self._options = options
        api = library.api
        self._builder = library.must("start", api.Builder(library.logger))
        typed = 1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.network = library.must("make a network", self._builder.create_network(typed))
        self._parser = api.OnnxParser(self.network, library.logger)
        self._placeholders: list[Tensor] = []  # the network points into these

    def parse(self, folder: Path, interface: Interface) -> None:
        if self._options.weights == "inputs":
            self._parsed(self._parser.parse(_serialized(onnx.load(folder / GRAPH_FILE))))
            return
        model = with_external_weights(folder, interface)
        slots = weight_slots(interface)
        self._parsed(self._parser.load_model_proto(_serialized(model), str(folder / "x")))
        for name, slot in slots.items():
            self._placeholders.append(values := _placeholder(slot))
            self._parsed(self._parser.load_initializer(name, values.data_ptr(), values.nbytes))
        self._parsed(self._parser.parse_model_proto())
        for name in slots:
            self._library.must(f"refit {name}", self.network.mark_weights_refittable(name))

    def write(self, folder: Path, interface: Interface) -> None:
        must = self._library.must
        flags = self._library.api.BuilderFlag
        config = self._builder.create_builder_config()
        config.builder_optimization_level = self._options.optimization_level
        config.clear_flag(flags.TF32)  # eager multiplies matrices in true fp32, and is the check
        if self._options.weights == "refit":
            # Under plain REFIT the graph's own constants would be stripped too.
            config.set_flag(flags.REFIT_INDIVIDUAL)
            config.set_flag(flags.STRIP_PLAN)
        if interface.has_ranges:
            must("take the profile", config.add_optimization_profile(self._profile(interface)) >= 0)
        timings = None
        file = folder / TIMINGS_FILE
        if not self._library.is_rtx:  # which times nothing until it runs
            known = file.read_bytes() if file.exists() else b""
            timings = must("read its timings", config.create_timing_cache(known))
            must("use its timings", config.set_timing_cache(timings, ignore_mismatch=False))
        engine = must("build", self._builder.build_serialized_network(self.network, config))
        (folder / ENGINE_FILE).write_bytes(engine)
        if timings is not None:
            file.write_bytes(timings.serialize())

    def _profile(self, interface: Interface) -> Any:
        profile = self._builder.create_optimization_profile()
        for name, slot in named_slots(interface).items():
            if slot.least:
                profile.set_shape(name, slot.least, slot.shape, slot.most)
        return profile

    def _parsed(self, succeeded: bool) -> None:
        if not succeeded:
            errors = (str(self._parser.get_error(at)) for at in range(self._parser.num_errors))
            raise BuildFailedError(f"TensorRT could not read the graph: {'; '.join(errors)}")


def _serialized(model: onnx.ModelProto) -> bytes:
    """Unless it may decompose attention, it refuses what no kernel takes, such as a VAE's."""
    for node in (each for each in model.graph.node if each.op_type == "Attention"):
        node.attribute.append(onnx.helper.make_attribute("TRT_decomposable", 1))
    data: bytes = model.SerializeToString()
    return data


def _placeholder(slot: Slot) -> Tensor:
    """No two are alike and none is zero, so that the builder finds nothing to fold."""
    values = torch.empty(slot.shape, dtype=slot.torch_dtype)
    return values.uniform_(0.001, 0.01) if values.is_floating_point() else values.zero_()
