"""How fast the CPU multiplies matrices: the best rate of any library that is installed."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch.utils.mkldnn import to_mkldnn

from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.precision import DTYPES

_SIDE, _PRODUCTS = 2048, 5
Product = Callable[[], object]


def matmul_gflops() -> float:
    """With NumPy alone, which is quick enough to show how the machine drifts."""
    return _rate(partial(np.matmul, _matrix(), _matrix(), out=_matrix()))


def library_rates(precision: Precision, threads: int) -> dict[str, float]:
    """In GFLOP/s. A library may repack the weights beforehand, as it does for a model."""
    rates = {"numpy": matmul_gflops()} if precision == "fp32" else {}
    return rates | {name: _rate(each) for name, each in _products(precision, threads)}


def _products(precision: Precision, threads: int) -> Iterator[tuple[str, Product]]:
    dtype = DTYPES[precision]
    layer = torch.nn.Linear(_SIDE, _SIDE, bias=False, dtype=dtype).requires_grad_(False)
    tokens = torch.from_numpy(_matrix()).to(dtype)
    yield "torch", partial(layer, tokens)
    if torch.backends.mkldnn.is_available():
        packed = to_mkldnn(layer, dtype)
        yield "onednn", partial(packed, tokens.to_mkldnn())
    if find_spec("openvino"):
        yield "openvino", _on_openvino(precision, threads)
    if find_spec("onnxruntime") and find_spec("onnx") and precision == "fp32":
        yield "onnxruntime", _on_onnxruntime(threads)


def _on_openvino(precision: Precision, threads: int) -> Product:
    import openvino
    from openvino import opset13

    tokens = opset13.parameter([_SIDE, _SIDE], np.float32)
    model = openvino.Model([opset13.matmul(tokens, _matrix(), False, True)], [tokens])
    hint = "f32" if precision == "fp32" else precision
    settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return partial(request.infer, [_matrix()], share_inputs=True, share_outputs=True)


def _on_onnxruntime(threads: int) -> Product:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    given, made = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, [_SIDE] * 2)] for n in "xy")
    node = helper.make_node("MatMul", "xw", "y")
    weight = numpy_helper.from_array(_matrix(), "w")
    graph = helper.make_graph([node], "product", given, made, [weight])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return partial(session.run, None, {"x": _matrix()})


def _matrix() -> np.ndarray:
    return np.random.default_rng(0).random((_SIDE, _SIDE), np.float32)


def _rate(product: Product) -> float:
    seconds = []
    for _ in range(_PRODUCTS):
        started = time.perf_counter()
        product()
        seconds.append(time.perf_counter() - started)
    return 2 * _SIDE**3 / min(seconds) / 1e9
