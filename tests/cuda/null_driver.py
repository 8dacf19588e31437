"""Builds the null driver. A plan passes every check on it, so none may reach a real cache."""

import ctypes
import re
import subprocess
from pathlib import Path

SOURCES = Path(__file__).with_name("driver")
_LIBRARIES = "libcudart.so.*", "libcublas.so.*", "libcublasLt.so.*", "libcudnn.so.*"
_DRIVER_FUNCTION = re.compile(r"\b(cu[A-Z]\w+)\b")
_OF_NVML = (  # torch asks these who holds the memory, when there is none left
    *("nvmlInit_v2", "nvmlDeviceGetHandleByPciBusId_v2", "nvmlDeviceGetComputeRunningProcesses"),
    *("nvmlDeviceGetNvLinkRemoteDeviceType", "nvmlDeviceGetNvLinkRemotePciInfo_v2"),
    *("nvmlSystemGetCudaDriverVersion_v2", "nvmlDeviceGetGpuFabricInfoV"),
)


class Counts(ctypes.Structure):
    """As in driver/device.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("launches", "waits", "pageable_copies"),
            *("device_bytes", "peak_device_bytes", "pinned_bytes", "peak_of_an_ended_process"),
        )
    )


def build(folder, environment):
    """With the headers of NVIDIA's wheels in a virtual environment."""
    (wheels,) = environment.glob("lib/python*/site-packages/nvidia")
    (header,) = wheels.glob("*/include/cuda.h")
    names = {*_DRIVER_FUNCTION.findall(header.read_text()), *_OF_NVML}
    for library in (each for pattern in _LIBRARIES for each in wheels.glob(f"*/lib/{pattern}")):
        listed = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
        names.update(re.findall(r" T (_*cu\w+)", listed))
    idle = (f'int {name}(void) __attribute__((weak, alias("nothing")));\n' for name in names)
    (folder / "idle.c").write_text("static int nothing(void) { return 0; }\n" + "".join(idle))
    includes = (f"-I{each}" for each in wheels.glob("*/include"))
    sources = *SOURCES.glob("*.c"), folder / "idle.c"
    options = "-shared", "-fPIC", "-O1", "-Werror", "-Wl,-soname,libcuda.so.1"
    subprocess.run(
        ["gcc", *options, *includes, *sources, "-o", folder / "libcuda.so.1"], check=True
    )


def variables(folder):
    """Preloaded, its functions come before those of NVIDIA's libraries, which still load."""
    return {
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "CUDA_HOME": str(folder),  # so that no toolkit of this machine hides what a wheel lacks
    }
