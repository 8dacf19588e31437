"""OpenVINO, converted straight from PyTorch so that attention stays one operation."""

from collections.abc import Callable
from typing import Any

import openvino
from torch import Tensor

from warmkiln_service.bench.peers import Setup
from warmkiln_service.bench.peers.drawing import Flat, replace_modules


def accelerate(pipeline: Any, setup: Setup) -> str:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        # Left alone, it would pick bf16 where the CPU has it.
        "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[setup.precision],
        "INFERENCE_NUM_THREADS": setup.trial.threads,
    }

    def convert(module: Flat, examples: tuple[Tensor, ...]) -> Callable[[list[Any]], Any]:
        file = setup.folder / f"{module.component.name}.xml"
        if not file.exists():
            shapes = [list(example.shape) for example in examples]
            model = openvino.convert_model(module, example_input=examples, input=shapes)
            openvino.save_model(model, file, compress_to_fp16=False)
            del model
        request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
        return lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    replace_modules(pipeline, convert)
    return "latency hint, static shapes"
