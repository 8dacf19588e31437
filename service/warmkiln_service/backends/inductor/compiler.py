"""Export a component with its weights as inputs, and compile it with AOTInductor.

Only the build process imports this: it sets that process's environment.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
import torch._inductor
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from warmkiln_service.backends.base import Blueprint
from warmkiln_service.backends.inductor import toolchain
from warmkiln_service.backends.inductor.interface import (
    INTERFACE_FILE,
    LIBRARY_FILE,
    Interface,
    Slot,
)
from warmkiln_service.models.weights import named_tensors
from warmkiln_service.rewrites import rewrite_layers

_WINOGRAD_DECLARATION = (
    "AOTITorchError aoti_torch_cpu_winograd_conv("
    "AtenTensorHandle, AtenTensorHandle, AtenTensorHandle, int64_t, AtenTensorHandle*)"
)


class _Weightless(nn.Module):
    """Takes weights and inputs alike as arguments. The blueprint hides its module from export."""

    def __init__(self, blueprint: Blueprint, weight_names: Sequence[str]) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.weight_names = weight_names

    def forward(self, *tensors: Tensor) -> Tensor:
        count = len(self.weight_names)
        weights = dict(zip(self.weight_names, tensors[:count], strict=True))
        inputs = dict(zip(self.blueprint.signature, tensors[count:], strict=True))
        # functional_call reaches only `forward`, and a VAE is called through `decode`.
        with torch.nn.utils.stateless._reparametrize_module(self.blueprint.module, weights):
            return self.blueprint.run(self.blueprint.module, inputs).contiguous()


def compile_plan(blueprint: Blueprint, folder: Path, scratch: Path) -> None:
    print("compiling kernels", flush=True)
    toolchain.compile_kernels(scratch)
    os.environ["LIBRARY_PATH"] = os.pathsep.join(
        filter(None, [str(scratch), os.environ.get("LIBRARY_PATH")])
    )
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")

    print("exporting", flush=True)
    module = blueprint.module
    inputs = {name: torch.empty(size, device="meta") for name, size in blueprint.signature.items()}
    layouts = rewrite_layers(module, lambda: blueprint.run(module, inputs))
    weights = named_tensors(module)
    with FakeTensorMode():
        examples = tuple(
            torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            for tensor in (*weights.values(), *inputs.values())
        )
    program = torch.export.export(_Weightless(blueprint, list(weights)), examples, strict=False)

    print("compiling the graph", flush=True)
    library = torch._inductor.aot_compile(program.module(), examples, options=_options())
    shutil.move(str(library), folder / LIBRARY_FILE)
    interface = Interface(
        weights=tuple(Slot.of(name, t, layouts.get(name, "")) for name, t in weights.items()),
        inputs=tuple(Slot.of(name, tensor) for name, tensor in inputs.items()),
    )
    (folder / INTERFACE_FILE).write_text(interface.model_dump_json())


def _options() -> dict[str, object]:
    return {
        "cpp.march": toolchain.target(),
        # Our kernel has just compiled for this target, so skip inductor's slow test of the same.
        "cpp.vec_isa_ok": True,
        # The builder's core count must not be baked into a plan that a fleet shares.
        "cpp.dynamic_threads": True,
        "force_layout_optimization": True,
        "conv_1x1_as_mm": True,
        "compile_threads": 1,
        # Each build has a folder of its own, so a precompiled header would be used only once.
        "aot_inductor.precompile_headers": False,
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.custom_op_libs": [toolchain.KERNEL_LIBRARY],
        "aot_inductor.custom_ops_to_c_shims": {
            torch.ops.warmkiln.winograd_conv.default: [_WINOGRAD_DECLARATION]
        },
    }
