"""What is wrong with this machine's drivers and libraries, each with its cure."""

import ctypes
from collections.abc import Iterator
from pathlib import Path

import torch

from warmkiln_service.backends.inductor.gpu_toolchain import INSTALL
from warmkiln_service.system.packages import version_of

_NVIDIA_DEVICE = Path("/dev/nvidiactl")
_CUDA_RELEASES = ("12", "13")


def problems() -> list[str]:
    return [*_with_the_driver(), *_with_cuda_libraries()]


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs. None if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


def _with_the_driver() -> Iterator[str]:
    driver = driver_version()
    needed = torch.version.cuda
    if not needed:
        if driver or _NVIDIA_DEVICE.exists():
            yield f"there is an NVIDIA GPU, but this torch has no CUDA: remove it, and {INSTALL}"
    elif not driver:
        yield (
            "NVIDIA's driver (libcuda.so.1) was not found, so no GPU is used: install it, "
            "or give the container a GPU"
        )
    elif driver[0] < int(needed.partition(".")[0]):
        yield (
            f"the driver runs CUDA up to {driver[0]}.{driver[1]}, and torch needs {needed}: "
            "upgrade the driver, or install a torch for the older CUDA"
        )
    elif not torch.cuda.is_available():
        yield "the driver shows torch no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


def _with_cuda_libraries() -> Iterator[str]:
    if not (release := (torch.version.cuda or "").partition(".")[0]):
        return
    for name in ("tensorrt", "tensorrt-rtx"):
        for other in _CUDA_RELEASES:
            if other != release and version_of(f"{name}-cu{other}"):
                yield (
                    f"{name}-cu{other} is for another CUDA than torch's {release}: "
                    f"replace it with {name}-cu{release}"
                )
    if not torch.cuda.is_available():
        return
    try:
        torch.backends.cudnn.version()
    except RuntimeError as error:
        yield f"cuDNN does not load ({error}): take other copies out of LD_LIBRARY_PATH"
    if version_of("onnxruntime-gpu") and not _onnxruntime_finds_cuda():
        yield "onnxruntime-gpu cannot load its CUDA libraries: pip install 'warmkiln[cuda]'"


def _onnxruntime_finds_cuda() -> bool:
    import onnxruntime
    from onnxruntime.datasets import get_example

    wanted = "CUDAExecutionProvider"
    session = onnxruntime.InferenceSession(get_example("mul_1.onnx"), providers=[wanted])
    return wanted in session.get_providers()
