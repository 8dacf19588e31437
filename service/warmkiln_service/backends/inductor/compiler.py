"""Export a component with its weights as inputs, and compile it with AOTInductor.

Only the build process imports this: it sets that process's environment.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch._inductor
import torch.utils.cpp_extension

from warmkiln_service.backends.base import BuildSpec
from warmkiln_service.backends.exporting import rewritten, traced
from warmkiln_service.backends.inductor import gpu_toolchain, toolchain
from warmkiln_service.backends.inductor.native import NativeKernels, declaration
from warmkiln_service.backends.inductor.options import InductorOptions
from warmkiln_service.backends.inductor.runtime import LIBRARY_FILE
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.kernels import KERNELS
from warmkiln_service.rewrites.gpu import flash_libraries
from warmkiln_service.rewrites.tuning import GpuTuner, Tuner

_MOST_TRITON_WORKERS = 8
# The embedded kernels would ask for an executable stack, which glibc 2.41 refuses. Inductor takes
# no flags for its linker, but puts each library's name into the command as it is.
_NO_EXECUTABLE_STACK = "c -Wl,-z,noexecstack"
_CALLS_PYTORCH = b"aoti_torch_proxy_executor_call_function"  # which our loader does not offer


def compile_plan(
    build_spec: BuildSpec,
    device: torch.device,
    options: InductorOptions,
    folder: Path,
    scratch: Path,
) -> None:
    os.environ["LIBRARY_PATH"] = os.pathsep.join(
        filter(None, [str(scratch), os.environ.get("LIBRARY_PATH")])
    )
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")

    print("exporting", flush=True)
    if device.type == "cpu":
        with ThreadPoolExecutor(1) as meanwhile:
            flags = _kernel_flags(build_spec.recipe)
            kernels = meanwhile.submit(toolchain.compile_kernels, scratch, *flags)
            graph = traced(build_spec)
        tuner = Tuner(NativeKernels(kernels.result()))
        own = _cpu_settings()
    else:
        _prepare_gpu(device, scratch)
        graph = traced(build_spec)
        tuner = GpuTuner(device)
        own = _gpu_settings()

    print("timing candidates", flush=True)
    exported = rewritten(graph, build_spec, tuner, device, options.conv_1x1_as_mm)

    print("compiling the graph", flush=True)
    module = (
        exported.program().module(check_guards=False) if build_spec.shape_range else exported.module
    )
    with torch.no_grad():
        settings = _settings(options) | own
        library = torch._inductor.aot_compile(module, exported.examples, options=settings)
    if _CALLS_PYTORCH in Path(str(library)).read_bytes():
        raise RuntimeError(
            "it has an operator that a plan cannot call, such as one on complex numbers, "
            "or on a type that this GPU lacks"
        )
    shutil.move(str(library), folder / LIBRARY_FILE)
    exported.interface.write(folder)
    exported.choices.write(folder)


def _kernel_flags(recipe: Recipe) -> list[str]:
    """A kernel takes seconds to compile, so those that this plan cannot use are left out."""
    flags = toolchain.kernel_flags(recipe.precision)
    flags += [toolchain.STRASSEN] if recipe.may_use_strassen else []
    return flags + (toolchain.int8_flags() if recipe.quantization == "int8_dynamic" else [])


def _prepare_gpu(device: torch.device, scratch: Path) -> None:
    torch.accelerator.set_device_index(device)
    if device.type == "cuda" and torch.version.cuda:
        gpu_toolchain.link_driver(scratch)
        if flash_libraries.installed():
            gpu_toolchain.compile_shim(scratch)
        # torch read the environment when it was imported, and does not know of the wheels.
        torch.utils.cpp_extension.CUDA_HOME = str(gpu_toolchain.cuda_home())


def _settings(options: InductorOptions) -> dict[str, object]:
    return {
        "max_autotune": options.max_autotune,
        "coordinate_descent_tuning": options.coordinate_descent,
        "conv_1x1_as_mm": options.conv_1x1_as_mm,
        "force_layout_optimization": True,
        # Skips inductor's slow test of what the compiler can vectorise for.
        "cpp.vec_isa_ok": True,
        # Each build has a folder of its own, so a precompiled header would be used only once.
        "aot_inductor.precompile_headers": False,
        "aot_inductor.compile_wrapper_opt_level": "O0",
    }


def _cpu_settings() -> dict[str, object]:
    return {
        "cpp.march": toolchain.target(),
        # The builder's core count must not be baked into a plan that a fleet shares.
        "cpp.dynamic_threads": True,
        "compile_threads": 1,
        "aot_inductor.custom_op_libs": [toolchain.KERNEL_LIBRARY],
        "aot_inductor.custom_ops_to_c_shims": {kernel: [declaration(kernel)] for kernel in KERNELS},
    }


def _gpu_settings() -> dict[str, object]:
    can_name_the_cpu = hasattr(torch._inductor.config.cpp, "march")
    shims = [gpu_toolchain.SHIM_LIBRARY] if flash_libraries.installed() else []
    attention = flash_libraries.LIBRARY_ATTENTION
    return {
        "aot_inductor.custom_op_libs": [*shims, _NO_EXECUTABLE_STACK],
        "aot_inductor.custom_ops_to_c_shims": {attention: [declaration(attention, "cuda")]},
        "aot_inductor.embed_kernel_binary": True,  # or else it names files in the scratch folder
        "compile_threads": min(len(os.sched_getaffinity(0)), _MOST_TRITON_WORKERS),
        **({"cpp.march": toolchain.target()} if can_name_the_cpu else {}),
    }
