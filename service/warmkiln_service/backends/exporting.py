"""From a blueprint to a rewritten graph, which a compiler or the ONNX exporter takes."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx

from warmkiln_service.backends.base import Blueprint
from warmkiln_service.backends.choices import Choices
from warmkiln_service.backends.interface import Interface, Slot
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.rewrites import rewrite
from warmkiln_service.rewrites.base import Context
from warmkiln_service.rewrites.graph import Graph, Source, fakes, free_sides, trace, value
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


def traced(blueprint: Blueprint) -> Graph:
    dtype, span = DTYPES[blueprint.recipe.precision], blueprint.span
    inputs = {
        name: torch.empty(size, device="meta", dtype=None if name in blueprint.exact else dtype)
        for name, size in (span.traced if span else blueprint.signature).items()
    }
    sides = {name: free_sides(span.least[name], span.most[name]) for name in inputs if span}
    return trace(blueprint.module, blueprint.run, inputs, sides, blueprint.recipe.precision)


def rewritten(
    graph: Graph,
    blueprint: Blueprint,
    tuner: Tuner,
    device: torch.device,
    conv_1x1_as_mm: bool = True,
) -> Exported:
    facts = blueprint.repeated, blueprint.lasting, device, conv_1x1_as_mm
    places = rewrite(graph, Context(blueprint.recipe, tuner, *facts))
    module = graph.finish(device)
    slots = tuple(_slot(blueprint, source, value(node)) for node, source in graph.sources.items())
    examples = fakes([value(node) for node in graph.sources], device)
    for node in module.graph.nodes:
        node.meta.clear()  # inductor would take its meta tensors for the device to compile for
    interface = Interface(arguments=slots, outputs=graph.outputs)
    return Exported(module, examples, interface, Choices(rewrites=places, measured=tuner.choices))


def _slot(blueprint: Blueprint, source: Source, example: Tensor) -> Slot:
    slot, span, name = Slot.of(source, example), blueprint.span, source.name
    if span is None or source.kind != "input" or span.least[name] == span.most[name]:
        return slot
    sizes = {"least": span.least[name], "shape": blueprint.signature[name], "most": span.most[name]}
    return slot.model_copy(update={**sizes, "strides": ()})
