"""What is chosen about a component's engines. Importing this does not import torch."""

from dataclasses import dataclass, replace
from typing import Literal

Precision = Literal["fp32", "bf16", "fp16"]
Quantization = Literal["int8_weights", "int8_dynamic", "int4_weights", "fp8"]
# What runs the graph: inductor on a CPU or on a GPU, a runtime of ONNX, or any other compiler.
Target = Literal["cpu", "gpu", "onnx", "other"]
INT4_GROUP = 32  # weights that share a scale


@dataclass(frozen=True)
class Recipe:
    precision: Precision = "fp32"
    disabled_rewrites: tuple[str, ...] = ()
    quantization: Quantization | None = None
    quantize_layers: Literal["faster", "all"] = "faster"
    # The rest are the backend's and the request's doing.
    target: Target = "cpu"
    for_profile: bool = False
    lean: bool = False  # memory is tight, so no rewrite may enlarge weights
    packed_int8: bool = False  # its int8 layers are packed already, and no others are rounded
    fp32_graph: bool = False  # the runtime narrows it
    baked: bool = False  # the plan is made from one model's weights

    @property
    def may_use_strassen(self) -> bool:
        """Other plans have few large layers or none, and so do not compile that kernel."""
        return self.precision == "fp32" and self.for_profile

    def of_graph(self) -> "Recipe":
        """Only what an ONNX graph depends on, so that backends share one."""
        precision = "fp32" if self.fp32_graph else self.precision
        plain = Recipe(precision, self.disabled_rewrites)
        return replace(plain, target=self.target, for_profile=self.for_profile)
