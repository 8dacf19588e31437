"""ONNX Runtime's execution providers, and whether the chosen one can run here."""

import ctypes
from dataclasses import dataclass
from importlib import import_module
from types import MappingProxyType
from typing import Literal

import torch
from pydantic import Field

from warmkiln_service.backends.base import Options
from warmkiln_service.system.packages import is_installed, missing, version_of

ProviderName = Literal["cpu", "cuda", "tensorrt", "rocm", "migraphx", "directml", "openvino"]


class OnnxRuntimeOptions(Options, frozen=True):
    provider: ProviderName | None = None  # by default, the one for --device
    provider_options: dict[str, str | int | float | bool] = Field(default_factory=dict)
    allow_cpu_nodes: bool = False  # for operators that the provider lacks
    olive: bool = False


@dataclass(frozen=True)
class Provider:
    name: str
    package: str
    in_torch_memory: bool = False  # it can read and write a `cuda` tensor
    second: str = ""  # takes the nodes that it leaves, on the same device


CPU = Provider("CPUExecutionProvider", "'warmkiln[onnxruntime]'")
_CUDA = Provider("CUDAExecutionProvider", "'warmkiln[onnxruntime-gpu]'", True)
PROVIDERS = MappingProxyType(
    {
        "cpu": CPU,
        "cuda": _CUDA,
        "tensorrt": Provider("TensorrtExecutionProvider", _CUDA.package, True, _CUDA.name),
        "rocm": Provider("ROCMExecutionProvider", "onnxruntime-rocm", True),
        "migraphx": Provider("MIGraphXExecutionProvider", "onnxruntime-migraphx", True),
        "directml": Provider("DmlExecutionProvider", "onnxruntime-directml"),
        "openvino": Provider("OpenVINOExecutionProvider", "onnxruntime-openvino"),
    }
)
_TENSORRT_LIBRARY = "libnvinfer.so.10"  # which ONNX Runtime links
# They all own one import name, so each overwrites the others' files.
_PACKAGES = [
    f"onnxruntime{end}" for end in ("", "-gpu", "-rocm", "-migraphx", "-directml", "-openvino")
]


def provider_for(device: torch.device, options: OnnxRuntimeOptions) -> Provider:
    usual = {"cpu": "cpu", "xpu": "openvino", "cuda": "migraphx" if torch.version.hip else "cuda"}
    return PROVIDERS[options.provider or usual[device.type]]


def provider_chain(
    provider: Provider, options: OnnxRuntimeOptions, device: torch.device
) -> list[tuple[str, dict[str, str]]]:
    def defaults(name: str) -> dict[str, str]:
        placed = {"device_id": str(device.index)} if provider.in_torch_memory else {}
        # Eager multiplies matrices in true fp32, and an engine is checked against it.
        return placed | ({"use_tf32": "0"} if name == _CUDA.name else {})

    given = {name: str(value) for name, value in options.provider_options.items()}
    first = provider.name, defaults(provider.name) | given
    return [first, (provider.second, defaults(provider.second))] if provider.second else [first]


def unavailable(provider: Provider, device: torch.device) -> str:
    if missing("onnxruntime", "onnxruntime"):
        return f"onnxruntime is not installed: pip install {provider.package}"
    installed = [name for name in _PACKAGES if version_of(name)]
    replace = f"pip uninstall {' '.join(installed)}, and then pip install {provider.package}"
    if len(installed) > 1:
        return f"{' and '.join(installed)} overwrite each other: {replace}"
    import onnxruntime

    if provider.name not in onnxruntime.get_available_providers():
        return f"this onnxruntime has no {provider.name}: {replace}"
    if provider.in_torch_memory and device.type != "cuda":
        return f"{provider.name} runs on a GPU, not on {device}: use --device cuda"
    if provider is PROVIDERS["tensorrt"] and not _loads_tensorrt():
        return (
            f"{provider.name} needs {_TENSORRT_LIBRARY}, and the `cuda` extra has TensorRT 11: "
            "pip install 'tensorrt-cu13<11', or use --backend tensorrt"
        )
    return ""


def _loads_tensorrt() -> bool:
    try:
        if is_installed("tensorrt_libs"):  # the wheel's, which loads them from its own folder
            import_module("tensorrt_libs")
        ctypes.CDLL(_TENSORRT_LIBRARY)
    except OSError:
        return False
    return True
