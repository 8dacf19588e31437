"""The `inductor` backend: AOTInductor plans that hold our kernels and no weights."""

import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from warmkiln_service.backends.base import Availability, Blueprint, Runner
from warmkiln_service.backends.inductor import toolchain
from warmkiln_service.backends.inductor.binding import BoundPlan
from warmkiln_service.backends.inductor.interface import (
    INTERFACE_FILE,
    LIBRARY_FILE,
    Interface,
)
from warmkiln_service.backends.inductor.runtime import Library
from warmkiln_service.models.weights import Weights


@dataclass(frozen=True)
class Plan:
    library: Library
    interface: Interface


class InductorBackend:
    name = "inductor"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def availability(self) -> Availability:
        if self._device.type != "cpu":
            reason = f"the inductor backend runs on the CPU, not {self._device}: use --device cpu"
            return Availability(reason, reason)
        if sys.platform != "linux" or toolchain.target() is None:
            reason = "the inductor backend needs Linux on x86-64 or Arm64"
            return Availability(reason, reason)
        if toolchain.find_compiler() is None:
            return Availability(
                cannot_build=f"no C++ compiler: {Path(toolchain.compiler_name()).name} was not "
                "found. Install one (`apt-get install g++` or `dnf install gcc-c++`), "
                "or set CXX to its path"
            )
        return Availability()

    def fingerprint(self) -> Mapping[str, str]:
        return {
            "hardware": toolchain.instruction_set(),
            "libc_version": "-".join(platform.libc_ver()),
        }

    def build(self, blueprint: Blueprint, folder: Path, scratch: Path) -> None:
        from warmkiln_service.backends.inductor.compiler import compile_plan

        compile_plan(blueprint, folder, scratch)

    def load(self, folder: Path) -> Plan:
        interface = Interface.model_validate_json((folder / INTERFACE_FILE).read_bytes())
        return Plan(Library(folder / LIBRARY_FILE), interface)

    def bind(self, plan: Plan, weights: Weights) -> Runner:
        return BoundPlan(plan.library, plan.interface, weights)
