"""Other runtimes. Each file has an `accelerate` that puts its runtime into diffusers' pipeline.

One that has a pipeline of its own has a `start` instead.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from warmkiln_service.bench.peers.residence import Residence
from warmkiln_service.bench.trial import Trial
from warmkiln_service.config.recipe import Precision

Draw = Callable[[str, int], Any]  # a picture, from a prompt and a number of steps


@dataclass(frozen=True)
class Runtime:
    name: str
    flag: str
    module: str
    packages: tuple[str, ...] = ()
    has_bf16: bool = True
    has_gpu: bool = False
    has_transformers: bool = False
    has_unets: bool = True
    narrows: bool = False  # it is given fp32 weights at any precision
    is_lossy: bool = False
    install: str = "pip install 'warmkiln[bench]'"

    def missing(self) -> list[str]:
        return [package for package in self.packages if find_spec(package) is None]


@dataclass(frozen=True)
class Setup:
    trial: Trial
    precision: Precision
    folder: Path  # the runtime's own cache, which is empty at its first start
    is_lossy: bool = False
    residence: Residence = field(default_factory=Residence)


RUNTIMES = (
    Runtime("diffusers eager", "eager", "eager", has_gpu=True, has_transformers=True),
    Runtime("torch.compile", "torch-compile", "compiled", has_gpu=True, has_transformers=True),
    Runtime("OpenVINO", "openvino", "openvino", ("openvino",), has_transformers=True, narrows=True),
    Runtime(
        "ONNX Runtime",
        "onnxruntime",
        "onnxruntime",
        ("onnxruntime", "onnx", "onnxscript"),
        has_bf16=False,
    ),
    Runtime(
        "OpenVINO, int8 weights",
        "openvino-int8",
        "openvino",
        ("openvino", "nncf"),
        has_transformers=True,
        has_unets=False,
        narrows=True,
        is_lossy=True,
    ),
    Runtime(
        "stable-diffusion.cpp, Q8_0",
        "sd-cpp",
        "sd_cpp",
        ("stable_diffusion_cpp",),
        has_bf16=False,
        has_transformers=True,
        has_unets=False,
        is_lossy=True,
        install="CMAKE_ARGS=-DGGML_LLAMAFILE=ON pip install stable-diffusion-cpp-python",
    ),
)
