"""Olive's passes, which need the real weights and bake them into the plan. For builds only."""

import shutil
from pathlib import Path

import onnx
from olive.hardware.accelerator import AcceleratorSpec
from olive.model import ONNXModelHandler
from olive.passes.olive_pass import create_pass_from_dict
from olive.passes.onnx.transformer_optimization import OrtTransformersOptimization

from warmkiln_service.backends.base import BuildSpec
from warmkiln_service.backends.binding import weight_for
from warmkiln_service.backends.interface import Interface
from warmkiln_service.backends.onnx import weight_slots
from warmkiln_service.backends.onnx.export import DATA_FILE, external_places
from warmkiln_service.backends.onnxruntime.providers import Provider

# These fuse into operators that only the CUDA and ROCm providers have.
_GPU_FUSIONS = (
    "enable_nhwc_conv",
    "enable_group_norm",
    "enable_skip_group_norm",
    "enable_bias_splitgelu",
    "enable_bias_add",
    "enable_packed_qkv",
    "enable_packed_kv",
)


def optimise(
    model: onnx.ModelProto,
    interface: Interface,
    build_spec: BuildSpec,
    provider: Provider,
    destination: Path,
    scratch: Path,
) -> None:
    weights = build_spec.real_weights()
    slots = weight_slots(interface)
    with (scratch / DATA_FILE).open("wb") as file:
        for name, offset in external_places(model).items():
            file.seek(offset)
            file.write(weight_for(slots[name], weights).numpy().data)
    (source := scratch / destination.name).write_bytes(model.SerializeToString())
    on_gpu = provider.name.startswith(("CUDA", "ROCM"))
    settings = {
        "model_type": "unet",
        "opt_level": 0,  # the runtime's own optimisations depend on the machine that loads it
        "optimization_options": dict.fromkeys(_GPU_FUSIONS, on_gpu),
        "float16": build_spec.recipe.precision == "fp16",
        "keep_io_types": True,
        "save_as_external_data": True,
    }
    hardware = AcceleratorSpec("gpu" if on_gpu else "cpu", provider.name)
    step = create_pass_from_dict(OrtTransformersOptimization, settings, True, hardware)
    print("running Olive", flush=True)
    result = step.run(ONNXModelHandler(str(source)), str(scratch / "olive" / destination.name))
    for made in Path(result.model_path).parent.iterdir():
        shutil.move(made, destination.parent)
