"""Writes the ONNX graph, and the same with its weights as external data. For builds only."""

from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import onnx
import torch
from onnx import TensorProto
from onnxscript import opset23

from warmkiln_service.backends.base import BuildSpec
from warmkiln_service.backends.exporting import rewritten, traced
from warmkiln_service.backends.interface import Interface
from warmkiln_service.backends.onnx import GRAPH_FILE, named_slots, output_names, weight_slots
from warmkiln_service.rewrites.tuning import Tuner

DATA_FILE = "weights.bin"
_OPSET = 23  # the first with an attention operator
_ALIGNMENT = 4096


def _group_norm(
    picture: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Any:
    """ONNX Runtime on CUDA lacks GroupNormalization, and works out its sizes on the CPU."""
    op: Any = opset23
    rows, channels, *rest = picture.shape

    def reshaped(tensor: Any, *sides: int) -> Any:
        return op.Reshape(tensor, op.Constant(value_ints=list(sides)))

    ones, zeros = (op.CastLike(op.Constant(value_floats=[x] * groups), picture) for x in (1.0, 0.0))
    normed = op.InstanceNormalization(reshaped(picture, rows, groups, -1), ones, zeros, epsilon=eps)
    result = reshaped(normed, rows, channels, *rest)
    for apply, each in ((op.Mul, weight), (op.Add, bias)):
        result = result if each is None else apply(result, reshaped(each, -1, *[1] * len(rest)))
    return result


_AT_FIXED_SIZES: Any = MappingProxyType({torch.ops.aten.group_norm.default: _group_norm})


def export(build_spec: BuildSpec, folder: Path) -> None:
    print("exporting to ONNX", flush=True)
    build_spec = replace(build_spec, recipe=build_spec.recipe.of_graph())
    exported = rewritten(traced(build_spec), build_spec, Tuner(), torch.device("cpu"))
    program = torch.onnx.export(
        exported.program(),
        output_names=output_names(exported.interface),
        opset_version=_OPSET,
        verbose=False,
        custom_translation_table={} if build_spec.shape_range else _AT_FIXED_SIZES,
    )
    assert program, "the exporter gives a program when it is given no file"
    # The optimiser can leave an input unread, and a runtime refuses a weight that it has dropped.
    graph = program.model.graph
    slots = []
    for each, slot in zip(list(graph.inputs), exported.interface.arguments, strict=True):
        if each.uses():
            slots.append(slot)
        else:
            graph.inputs.remove(each)
    interface = exported.interface.model_copy(update={"arguments": tuple(slots)})
    for each, name in zip(graph.inputs, named_slots(interface), strict=True):
        each.name = name
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # tracebacks, with the builder's paths
    onnx.save(model, folder / GRAPH_FILE)
    interface.write(folder)
    exported.choices.write(folder)


def with_external_weights(folder: Path, interface: Interface) -> onnx.ModelProto:
    """A runtime prepares only those weights that are initializers. DATA_FILE is not written."""
    model = onnx.load(folder / GRAPH_FILE)
    slots = weight_slots(interface)
    offset = 0
    graph = model.graph
    for each in [each for each in graph.input if each.name in slots]:
        graph.input.remove(each)
        slot = slots[each.name]
        length = slot.size
        tensor = graph.initializer.add(
            name=each.name,
            dims=slot.shape,
            data_type=each.type.tensor_type.elem_type,
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in {"location": DATA_FILE, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        offset += -(-length // _ALIGNMENT) * _ALIGNMENT
    return model


def external_places(model: onnx.ModelProto) -> dict[str, int]:
    """The offset of each weight in DATA_FILE."""
    return {
        tensor.name: int(entry.value)
        for tensor in model.graph.initializer
        for entry in tensor.external_data
        if entry.key == "offset"
    }
