"""Other runtimes. Each file has an `accelerate` that puts its runtime into diffusers' pipeline."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from warmkiln_service.bench.trial import Trial
from warmkiln_service.recipe import Precision


@dataclass(frozen=True)
class Runtime:
    name: str
    flag: str
    module: str
    packages: tuple[str, ...] = ()
    has_bf16: bool = True
    has_gpu: bool = False
    has_transformers: bool = False

    def missing(self) -> list[str]:
        return [package for package in self.packages if find_spec(package) is None]


@dataclass(frozen=True)
class Setup:
    trial: Trial
    precision: Precision
    folder: Path  # the runtime's own cache, which is empty at its first start


RUNTIMES = (
    Runtime("diffusers eager", "eager", "eager", has_gpu=True, has_transformers=True),
    Runtime("torch.compile", "torch-compile", "compiled", has_gpu=True, has_transformers=True),
    Runtime("OpenVINO", "openvino", "openvino", ("openvino",)),
    Runtime(
        "ONNX Runtime",
        "onnxruntime",
        "onnxruntime",
        ("onnxruntime", "onnx", "onnxscript"),
        has_bf16=False,
    ),
)
