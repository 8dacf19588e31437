"""What this machine computes on."""

import platform
import re
from dataclasses import dataclass

import psutil
import torch

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted
from warmkiln_service.backends.inductor.toolchain import instruction_set
from warmkiln_service.recipe import Precision
from warmkiln_service.settings import DEVICES

_GPUS = "cuda", "xpu"


@dataclass(frozen=True)
class Hardware:
    device: str
    name: str
    instruction_set: str
    threads: int
    memory_bytes: int


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = next((kind for kind in _GPUS if torch.get_device_module(kind).is_available()), "cpu")
    match = re.fullmatch(r"cpu|(cuda|xpu)(?::([0-9]{1,2}))?", name)
    if not match:
        raise InvalidArgumentError(f"unknown device {quoted(name)}: use {DEVICES}")
    if name == "cpu":
        return torch.device("cpu")
    kind, index = match[1], int(match[2] or 0)
    if index >= (count := torch.get_device_module(kind).device_count()):
        raise FailedPreconditionError(
            f"there is no device {name}: torch sees {count} {kind.upper()} devices. "
            "Try --device cpu, or run `warmkiln doctor`"
        )
    return torch.device(kind, index)


def best_precision(device: torch.device) -> Precision:
    """bf16 only where the hardware multiplies in it: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    if device.type == "xpu":
        return "fp16"
    present = torch.cpu.get_capabilities()
    return "bf16" if present.get("amx_bf16") or present.get("avx512_bf16") else "fp32"


def describe(device: torch.device, threads: int) -> Hardware:
    if device.type in _GPUS:
        name = torch.get_device_module(device).get_device_name(device)
    else:
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    memory = psutil.virtual_memory().total
    return Hardware(str(device), name, instruction_set(), threads, memory)
