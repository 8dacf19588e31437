"""What this machine computes on."""

import platform
import re
from dataclasses import dataclass

import psutil
import torch

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, quoted
from warmkiln_service.backends.inductor.toolchain import instruction_set
from warmkiln_service.config.recipe import Precision
from warmkiln_service.config.settings import DEVICES

_GPUS = "cuda", "xpu"
MODERN_GPU: tuple[Precision, ...] = ("fp16", "bf16", "fp32")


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
    kind = match[1]
    index = int(match[2] or 0)
    if index >= (count := torch.get_device_module(kind).device_count()):
        raise FailedPreconditionError(
            f"there is no device {name}: torch sees {count} {kind.upper()} devices. "
            "Try --device cpu, or run `warmkiln doctor`"
        )
    return torch.device(kind, index)


def fast_precisions(device: torch.device) -> tuple[Precision, ...]:
    """Those that the hardware multiplies in: an emulated one is slower than fp32."""
    if device.type == "cpu":
        present = torch.cpu.get_capabilities()
        has_bf16 = present.get("amx_bf16") or present.get("avx512_bf16")
        return ("bf16", "fp32") if has_bf16 else ("fp32",)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "fp16", "fp32"
    return MODERN_GPU


def describe(device: torch.device, threads: int) -> Hardware:
    if device.type in _GPUS:
        name = torch.get_device_module(device).get_device_name(device)
    else:
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    memory = psutil.virtual_memory().total
    return Hardware(str(device), name, instruction_set(), threads, memory)
