"""What this machine computes on."""

import platform
import re
from dataclasses import dataclass

import psutil
import torch

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted
from warmkiln_service.backends.inductor.toolchain import instruction_set
from warmkiln_service.recipe import Precision


@dataclass(frozen=True)
class Hardware:
    device: str
    name: str
    instruction_set: str
    threads: int
    memory_bytes: int


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,2}))?", name)
    if not match:
        raise InvalidArgumentError(f"unknown device {quoted(name)}: use auto, cpu, cuda or cuda:N")
    if name == "cpu":
        return torch.device("cpu")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise FailedPreconditionError(
            f"there is no device {name}: torch sees {count} CUDA devices. Try --device cpu"
        )
    return torch.device("cuda", index)


def best_precision(device: torch.device) -> Precision:
    """bf16 only where the hardware multiplies in it: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    present = torch.cpu.get_capabilities()
    return "bf16" if present.get("amx_bf16") or present.get("avx512_bf16") else "fp32"


def describe(device: torch.device, threads: int) -> Hardware:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    memory = psutil.virtual_memory().total
    return Hardware(str(device), name, instruction_set(), threads, memory)
