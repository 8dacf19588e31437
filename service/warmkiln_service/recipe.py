"""What an operator chooses about a component's engines. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "bf16", "fp16"]
Quantization = Literal["int8_weights", "int8_dynamic"]
# What runs the graph: inductor on a CPU or on a GPU, a runtime of ONNX, or any other compiler.
Target = Literal["cpu", "gpu", "onnx", "other"]


@dataclass(frozen=True)
class Recipe:
    precision: Precision = "fp32"
    disabled_rewrites: tuple[str, ...] = ()
    quantization: Quantization | None = None
    quantize_layers: Literal["faster", "all"] = "faster"
    target: Target = "cpu"
