"""Export a component with its weights as inputs, and compile it with AOTInductor.

Only the build process imports this: it sets that process's environment.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch._inductor

from warmkiln_service.backends.base import Blueprint
from warmkiln_service.backends.choices import Choices
from warmkiln_service.backends.inductor import toolchain
from warmkiln_service.backends.inductor.interface import (
    INTERFACE_FILE,
    LIBRARY_FILE,
    Interface,
    Slot,
)
from warmkiln_service.backends.inductor.native import NativeKernels, declaration
from warmkiln_service.kernels import KERNELS
from warmkiln_service.rewrites import rewrite
from warmkiln_service.rewrites.base import DTYPES, Context
from warmkiln_service.rewrites.graph import Graph, fakes, trace, value
from warmkiln_service.rewrites.tuning import Tuner


def compile_plan(blueprint: Blueprint, folder: Path, scratch: Path) -> None:
    os.environ["LIBRARY_PATH"] = os.pathsep.join(
        filter(None, [str(scratch), os.environ.get("LIBRARY_PATH")])
    )
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")

    print("compiling kernels and exporting", flush=True)
    with ThreadPoolExecutor(1) as meanwhile:
        kernels = meanwhile.submit(toolchain.compile_kernels, scratch)
        graph = _export(blueprint)

    tuner = Tuner(NativeKernels(kernels.result()))
    print("timing candidates", flush=True)
    places = rewrite(graph, Context(blueprint.recipe, tuner, blueprint.repeated, blueprint.lasting))
    module = graph.finish()
    slots = tuple(Slot.of(source, value(node)) for node, source in graph.sources.items())
    examples = fakes([value(node) for node in graph.sources])
    for node in module.graph.nodes:
        node.meta.clear()  # inductor would take its meta tensors for the device to compile for

    print("compiling the graph", flush=True)
    with torch.no_grad():
        library = torch._inductor.aot_compile(module, examples, options=_options())
    shutil.move(str(library), folder / LIBRARY_FILE)
    interface = Interface(arguments=slots, outputs=graph.outputs)
    (folder / INTERFACE_FILE).write_text(interface.model_dump_json())
    Choices(rewrites=places, measured=tuner.choices).write(folder)


def _export(blueprint: Blueprint) -> Graph:
    dtype = DTYPES[blueprint.recipe.precision]
    inputs = {
        name: torch.empty(size, device="meta", dtype=None if name in blueprint.exact else dtype)
        for name, size in blueprint.signature.items()
    }
    return trace(torch.nn.Module.to(blueprint.module, dtype), blueprint.run, inputs)


def _options() -> dict[str, object]:
    return {
        "cpp.march": toolchain.target(),
        # Our kernels have just compiled for this target, so skip inductor's slow test of the same.
        "cpp.vec_isa_ok": True,
        # The builder's core count must not be baked into a plan that a fleet shares.
        "cpp.dynamic_threads": True,
        "force_layout_optimization": True,
        "compile_threads": 1,
        # Each build has a folder of its own, so a precompiled header would be used only once.
        "aot_inductor.precompile_headers": False,
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.custom_op_libs": [toolchain.KERNEL_LIBRARY],
        "aot_inductor.custom_ops_to_c_shims": {kernel: [declaration(kernel)] for kernel in KERNELS},
    }
