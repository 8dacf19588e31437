"""The build subprocess: `python -m warmkiln_service.engines.build.worker FOLDER NICENESS`.

It gets a config and shapes, and weights only to bake in, so most builds cost no copy of the model.
"""

import gc
import json
import os
import signal
import sys
import threading
from importlib import import_module
from pathlib import Path

from warmkiln_service.system.plain_paths import plain_name
from warmkiln_service.system.quiet import quiet_libraries

SPEC_FILE = "build.json"
PLAN_FOLDER = "plan"
WEIGHTS_FILE = "weights.safetensors"
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # imports and tracing make millions, and keep most


def _end_with_the_server() -> None:
    # The server holds the other end of stdin, which closes however the server dies.
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(0, signal.SIGKILL)


def build(folder: Path) -> None:
    """It changes settings of its process, so that must be its own."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    import torch

    from warmkiln_service.backends import open_backends
    from warmkiln_service.backends.base import BuildSpec, ShapeRange, signature_from_json
    from warmkiln_service.backends.blocks import build_blocks
    from warmkiln_service.backends.calls import build_call
    from warmkiln_service.config.recipe import Recipe
    from warmkiln_service.models.architecture import without_weights
    from warmkiln_service.models.quantized.packed_layers import with_packed_layers

    description = json.loads((folder / SPEC_FILE).read_bytes())
    name = description["backend"]
    recipe = Recipe(**description["recipe"])
    device = torch.device(description["device"])
    backend = open_backends(device, {name: description["options"]})[name]
    if description.get("is_a_call"):
        build_call(backend, recipe, folder, folder / PLAN_FOLDER)
        return

    home, kind = description["class"]
    module = without_weights(getattr(import_module(home), kind), description["config"])
    module = with_packed_layers(module, description["packings"])
    if description["blocks"]:
        build_blocks(backend, module, description["blocks"], recipe, folder / PLAN_FOLDER, folder)
        return

    from warmkiln_service.pipeline import components
    from warmkiln_service.pipeline.families import FAMILIES

    family = FAMILIES[description["family"]]
    component = family.component(description["component"], description["variant"])
    build_spec = BuildSpec(
        module,
        component.run,
        signature_from_json(description["signature"]),
        recipe,
        exact=components.EXACT_INPUTS,
        repeated=component.repeated if description["guided"] else (),
        invariant_inputs=component.invariant_inputs,
        shape_range=description["shape_range"] and ShapeRange.from_json(description["shape_range"]),
        weights_file=folder / WEIGHTS_FILE if recipe.baked else None,
    )
    backend.build(build_spec, folder / PLAN_FOLDER, folder)


if __name__ == "__main__":
    quiet_libraries()
    os.nice(int(sys.argv[2]))
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    sys.path[:] = map(plain_name, sys.path)
    build(Path(plain_name(sys.argv[1])))
