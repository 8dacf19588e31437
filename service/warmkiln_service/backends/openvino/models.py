"""OpenVINO's own form of the ONNX graph, and the same with one model's weights in it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import openvino
from openvino import opset13 as operations
from torch import Tensor

from warmkiln_service.backends.interface import Interface
from warmkiln_service.backends.onnx import named_slots
from warmkiln_service.config.recipe import INT4_GROUP, Quantization

_COMPRESSED = {"int8_weights": ("i8", "u8"), "int4_weights": ("i4", "u4")}


def convert(core: Any, graph: Path, interface: Interface) -> Any:
    model = core.read_model(graph)
    for node in model.get_ops():
        _absorb_transpose(node)
    slots = named_slots(interface)
    ranges = {
        port: openvino.PartialShape(list(map(openvino.Dimension, slot.least, slot.most)))
        for port in model.inputs
        if (slot := slots[port.node.friendly_name]).least
    }
    if ranges:
        model.reshape(ranges)
    return model


def _absorb_transpose(node: Any) -> None:
    """NNCF finds a linear layer only if its weight goes straight into the multiplication."""
    if node.get_type_name() != "MatMul" or node.get_attributes()["transpose_b"]:
        return
    turned = node.input_value(1).node
    if turned.get_type_name() != "Transpose" or len(turned.get_output_partial_shape(0)) != 2:
        return
    if (weight := turned.input_value(0)).node.get_type_name() == "Parameter":
        first_turned = node.get_attributes()["transpose_a"]
        direct = operations.matmul(node.input_value(0), weight, first_turned, True)
        node.output(0).replace(direct.output(0))


def fill_in(model: Any, weights: Mapping[str, Tensor]) -> None:
    """The model shares these tensors' memory."""
    for parameter in model.get_parameters():
        if (weight := weights.get(parameter.friendly_name)) is not None:
            constant = operations.constant(weight.numpy(), shared_memory=weight.ndim > 0)
            parameter.output(0).replace(constant.output(0))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()


def compressed(model: Any, method: Quantization) -> Any:
    """Linear layers only, as inductor's int8: convolutions lose more and gain no speed."""
    import nncf

    settings: dict[str, Any] = {"mode": nncf.CompressWeightsMode.INT8_SYM}
    if method == "int4_weights":
        leave_odd_layers = nncf.AdvancedCompressionParameters(
            group_size_fallback_mode=nncf.GroupSizeFallbackMode.IGNORE
        )
        settings = {"mode": nncf.CompressWeightsMode.INT4_SYM, "group_size": INT4_GROUP}
        settings |= {"all_layers": True, "advanced_parameters": leave_odd_layers}
    others = nncf.IgnoredScope(types=["Convolution", "GroupConvolution", "Gather"], validate=False)
    return nncf.compress_weights(model, ignored_scope=others, **settings)


def count_compressed(model: Any, method: Quantization) -> int:
    constants = (node for node in model.get_ops() if node.get_type_name() == "Constant")
    return sum(each.get_element_type().to_string() in _COMPRESSED[method] for each in constants)
