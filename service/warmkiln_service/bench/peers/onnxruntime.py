"""ONNX Runtime's CPU provider."""

from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from warmkiln_service.bench.peers import Setup
from warmkiln_service.bench.peers.drawing import Flat, replace_modules

_OPSET = 23  # the first with an attention operator, which makes a step about 15% faster


def accelerate(pipeline: Any, setup: Setup) -> str:
    def convert(module: Flat, examples: tuple[Tensor, ...]) -> Callable[[list[Any]], Any]:
        file = setup.folder / f"{module.component.name}.onnx"
        if not file.exists():
            torch.onnx.export(
                module, examples, file, opset_version=_OPSET, external_data=True, verbose=False
            )
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = setup.trial.threads
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]

    replace_modules(pipeline, convert)
    return f"all optimisations, static shapes, opset {_OPSET}"
