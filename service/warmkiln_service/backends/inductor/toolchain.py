"""The C++ compiler, and the instruction set that it may use."""

import os
import platform
import shutil
import subprocess
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from types import MappingProxyType, ModuleType

import torch

from warmkiln_service import kernels
from warmkiln_service.config.recipe import Precision
from warmkiln_service.kernels.winograd_forms import cpp_header

KERNEL_LIBRARY = "warmkiln_kernels"
BF16, TILES = "-DWARMKILN_BF16", "-DWARMKILN_TILES"
BF16_INSTRUCTIONS = MappingProxyType(
    {"avx512_bf16": ("-mavx512bf16",), "amx_bf16": (TILES, "-mamx-tile", "-mamx-bf16")}
)
STRASSEN = "-DWARMKILN_STRASSEN"
INT8, VNNI, INT8_TILES = "-DWARMKILN_INT8", "-DWARMKILN_VNNI", "-DWARMKILN_INT8_TILES"
# The best comes first. Each has the level whose vectors it works on.
INT8_INSTRUCTIONS = MappingProxyType(
    {
        "amx_int8": ("x86-64-v4", (INT8_TILES, "-mamx-tile", "-mamx-int8")),
        "avx512_vnni": ("x86-64-v4", (VNNI, "-mavx512vnni")),
        "avx_vnni": ("x86-64-v3", (VNNI, "-mavxvnni")),
    }
)
_UNLOADABLE = Path(__file__).with_name("unloadable.cpp")

# Named levels, never `native`: a plan must run on every CPU that has its key.
_X86_LEVELS = {"AVX512": "x86-64-v4", "AVX2": "x86-64-v3"}
_BASELINES = {"x86_64": "x86-64", "aarch64": "armv8-a"}
# Inductor, or the kernels, use these where they find them.
_EXTENSIONS = (
    "avx_vnni",
    "avx512_vnni",
    "avx512_bf16",
    "amx_tile",
    "amx_bf16",
    "amx_int8",
    "amx_fp16",
    "bf16",
    "sve",
    "sve2",
)


def compiler_name() -> str:
    return os.environ.get("CXX", "g++")


def find_compiler() -> str | None:
    return shutil.which(compiler_name())


def target() -> str | None:
    """The value for -march, or None on a processor that is not supported."""
    level = _X86_LEVELS.get(torch.backends.cpu.get_cpu_capability())
    return level or _BASELINES.get(platform.machine())


def extensions() -> list[str]:
    """An old Linux, or a sandbox, may not let a process use the AMX that its CPU has."""
    present = [name for name in _EXTENSIONS if torch.cpu.get_capabilities().get(name)]
    return [name for name in present if not name.startswith("amx") or torch.cpu._init_amx()]


def instruction_set() -> str:
    vectors = torch.backends.cpu.get_cpu_capability().lower()
    return "+".join([f"{platform.machine()}-{vectors}", *extensions()])


def kernel_flags(precision: Precision) -> list[str]:
    """The kernels of one library take one type, and multiply it as fast as this CPU can."""
    if precision != "bf16":
        return []
    usable = extensions() if target() == _X86_LEVELS["AVX512"] else []
    return [BF16, *(flag for name in usable for flag in BF16_INSTRUCTIONS.get(name, ()))]


def int8_flags() -> list[str]:
    """They add the int8 kernels to a library."""
    usable = (
        flags
        for name, (level, flags) in INT8_INSTRUCTIONS.items()
        if name in extensions() and level == target()
    )
    return [INT8, *next(usable, ())]


def compile_kernels(folder: Path, *flags: str, only: Collection[str] = ()) -> Path:
    """A static library, so that a plan stays one file, and a shared one to call them directly.

    `only` names the source files, if not all are wanted.
    """
    (folder / "winograd_forms.h").write_text(cpp_header(BF16 in flags))
    pattern = "**/*.cpp" if INT8 in flags else "*.cpp"
    found = sorted(Path(kernels.__file__).parent.glob(pattern))
    sources = *(each for each in found if each.name in only or not only), _UNLOADABLE
    # One translation unit: their common headers are then compiled once.
    whole = folder / "kernels.cpp"
    shared = folder / "kernels.so"
    if shared.exists():  # for an earlier block of the same build
        return shared
    whole.write_text("".join(f'#include "{source.name}"\n' for source in sources))
    folders = dict.fromkeys([folder, *(source.parent for source in sources)])
    options = "-O3", "-fopenmp", "-ffp-contract=fast", *flags, *(f"-I{path}" for path in folders)
    compiled = static_library(folder / f"lib{KERNEL_LIBRARY}.a", whole, *options)
    torch_cpu = f"-L{cpp_extension().library_paths()[0]}", "-ltorch_cpu"
    _run(compiler_name(), "-shared", "-fopenmp", compiled, *torch_cpu, "-o", shared)
    return shared


def cpp_extension() -> ModuleType:
    """It imports setuptools, which a process that only loads plans need not wait for."""
    return import_module("torch.utils.cpp_extension")


def static_library(library: Path, source: Path, *options: str) -> Path:
    """Gives the object file that is in it."""
    compiled = library.with_suffix(".o")
    includes = (f"-I{path}" for path in cpp_extension().include_paths())
    usual = "-std=c++17", "-fPIC", f"-march={target()}"
    _run(compiler_name(), *usual, *options, *includes, "-c", source, "-o", compiled)
    _run("ar", "rcs", library, compiled)
    return compiled


def _run(program: str, *arguments: str | Path) -> None:
    if status := subprocess.call([program, *arguments]):
        raise RuntimeError(f"{Path(program).name} exited with status {status}")
