"""What a GPU's plans are built with, and what they depend on."""

import ctypes
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from warmkiln_service.backends.inductor.toolchain import (
    cpp_extension,
    instruction_set,
    static_library,
)
from warmkiln_service.rewrites.gpu import flash_libraries
from warmkiln_service.system.packages import version_of

INSTALL = "pip install 'warmkiln[inductor-cuda]'"
SHIM_LIBRARY = "warmkiln_shims"
_SHIM = Path(__file__).with_name("library_attention.cpp")
_HEADERS = "cuda.h", "cuda_runtime_api.h", "crt/host_defines.h", "nv/target"


def hardware_fields(device: torch.device) -> dict[str, str]:
    """Kernels are tuned for a number of processors, and not only compiled for a generation."""
    host = instruction_set()
    if device.type == "cpu":
        return {"hardware": host}
    if device.type == "xpu":
        name = torch.xpu.get_device_name(device)
        return {"hardware": f"{name} {host}", "xpu_version": str(torch.version.xpu)}
    found = torch.cuda.get_device_properties(device)
    generation = found.gcnArchName if torch.version.hip else f"sm_{found.major}{found.minor}"
    return {
        "hardware": f"{generation}x{found.multi_processor_count} {host}",
        "cuda_version": str(torch.version.cuda or torch.version.hip),
        "cudnn_version": str(torch.backends.cudnn.version()),
        **{f"flash_attention_{n}_version": each for n, each in flash_libraries.installed().items()},
    }


def cuda_home() -> Path | None:
    """A folder with CUDA's headers. NVIDIA's wheels match torch, and a toolkit may not."""
    places = []
    if release := version_of("nvidia-cuda-runtime"):
        inside = f"nvidia/cu{release.partition('.')[0]}"
        places.append(Path(str(distribution("nvidia-cuda-runtime").locate_file(inside))))
    places += [Path(toolkit)] if (toolkit := cpp_extension().CUDA_HOME) else []
    return next(filter(_has_headers, places), None)


def _has_headers(home: Path) -> bool:
    return all((home / "include" / each).exists() for each in _HEADERS)


def build_unavailable_reason(device: torch.device) -> str:
    if find_spec("triton") is None:
        return "Triton, which writes a GPU's kernels, is missing: install torch with its own Triton"
    if torch.version.cuda and device.type == "cuda" and cuda_home() is None:
        return f"CUDA's headers were not found: {INSTALL}, or set CUDA_HOME to a CUDA toolkit"
    return ""


def link_driver(folder: Path) -> None:
    """The linker wants libcuda.so, and a container is given only libcuda.so.1."""
    if (folder / "libcuda.so").exists():  # for an earlier block of the same build
        return
    ctypes.CDLL("libcuda.so.1")
    mapped = (Path(each.path) for each in psutil.Process().memory_maps())
    (folder / "libcuda.so").symlink_to(next(p for p in mapped if p.name.startswith("libcuda.so")))


def compile_shim(folder: Path) -> None:
    static_library(folder / f"lib{SHIM_LIBRARY}.a", _SHIM)
