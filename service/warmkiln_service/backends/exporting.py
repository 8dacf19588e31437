"""From a build spec to a rewritten graph, which a compiler or the ONNX exporter takes."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from warmkiln_service.backends.base import BuildSpec, Tensors
from warmkiln_service.backends.choices import Choices
from warmkiln_service.backends.interface import Interface, Slot
from warmkiln_service.models.precision import DTYPES, working_dtypes
from warmkiln_service.rewrites import rewrite
from warmkiln_service.rewrites.base import Context
from warmkiln_service.rewrites.graph import (
    Graph,
    TensorSource,
    Trace,
    fakes,
    free_sides,
    trace,
    value,
)
from warmkiln_service.rewrites.tuning import Tuner


@dataclass(frozen=True)
class Exported:
    module: fx.GraphModule
    examples: tuple[Tensor, ...]  # fake: they take no memory
    interface: Interface
    choices: Choices

    def program(self) -> torch.export.ExportedProgram:
        sides = tuple(free_sides(slot.least, slot.most) for slot in self.interface.arguments)
        with torch.no_grad():
            return torch.export.export(
                self.module, self.examples, dynamic_shapes=sides, strict=False
            )


def traced(build_spec: BuildSpec) -> Graph:
    return (build_spec.trace or trace_of(build_spec)).graph()


def trace_of(build_spec: BuildSpec) -> Trace:
    dtype = DTYPES[build_spec.recipe.precision]
    shape_range = build_spec.shape_range
    dtypes = build_spec.dtypes or dict.fromkeys(build_spec.exact, torch.float32)
    inputs = {
        name: torch.empty(size, device="meta", dtype=dtypes.get(name, dtype))
        for name, size in (shape_range.traced if shape_range else build_spec.signature).items()
    }
    sides = {
        name: free_sides(shape_range.least[name], shape_range.most[name])
        for name in inputs
        if shape_range
    }
    if build_spec.dtypes:
        return trace(build_spec.module, build_spec.run, inputs, sides, build_spec.dtypes)

    def in_fp32(module: nn.Module, given: Tensors) -> Tensors:
        return {name: each.float() for name, each in build_spec.run(module, given).items()}

    of_weights = working_dtypes(build_spec.module, build_spec.recipe.precision)
    return trace(build_spec.module, in_fp32, inputs, sides, of_weights)


def rewritten(
    graph: Graph,
    build_spec: BuildSpec,
    tuner: Tuner,
    device: torch.device,
    conv_1x1_as_mm: bool = True,
) -> Exported:
    places = rewrite(
        graph,
        Context(
            build_spec.recipe,
            tuner,
            build_spec.repeated,
            build_spec.invariant_inputs,
            device,
            conv_1x1_as_mm,
        ),
    )
    module = graph.finish(device)
    slots = tuple(_slot(build_spec, source, value(node)) for node, source in graph.sources.items())
    examples = fakes([value(node) for node in graph.sources], device)
    for node in module.graph.nodes:
        node.meta.clear()  # inductor would take its meta tensors for the device to compile for
    interface = Interface(arguments=slots, outputs=graph.outputs)
    return Exported(module, examples, interface, Choices(rewrites=places, measured=tuner.choices))


def _slot(build_spec: BuildSpec, source: TensorSource, example: Tensor) -> Slot:
    slot = Slot.of(source, example)
    shape_range = build_spec.shape_range
    name = source.name
    if shape_range is None or source.kind != "input":
        return slot
    # A block's always have ranges, so that no CUDA graph is recorded for weights that may leave.
    if shape_range.least[name] == shape_range.most[name] and not build_spec.dtypes:
        return slot
    sizes = {
        "least": shape_range.least[name],
        "shape": build_spec.signature[name],
        "most": shape_range.most[name],
    }
    return slot.model_copy(update={**sizes, "strides": ()})
