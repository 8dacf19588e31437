"""FLUX.2 klein 4B with random values, served from three files in a ComfyUI folder, on engines.

It needs the `dev` extra, 25 GB of disk and 12 GB of memory. Run it as a module.
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from tests.support import comfy_files, comfy_tree, published_models
from tests.support.pictures import outcomes
from warmkiln import Client, EngineMissError
from warmkiln_service.bench import memory
from warmkiln_service.models.random import transformers as random_transformers
from warmkiln_service.system.processes import ServerProcess

MODEL = "flux-2-klein-4b-int8-convrot"
# By part: where it lies, whose names it has, and how its blocks are quantised.
FILES = {
    "transformer": (f"diffusion_models/{MODEL}", "klein", "int8-convrot"),
    "text_encoder": ("text_encoders/qwen_3_4b_fp8_mixed", "qwen3", "comfy-fp8"),
    "vae": ("vae/flux2-vae", "flux2-vae", ""),
}
MOST_RESIDENT, MOST_CONVERTING = 1.15, 3e9


def write(root: Path) -> None:
    pipeline = random_transformers.on_meta_device("random:klein", None)
    generator = torch.Generator().manual_seed(0)
    for part, (path, names, form) in FILES.items():
        shapes, stored = comfy_tree.as_downloaded(names, pipeline.components[part].state_dict()), {}
        for name, like in shapes.items():
            one = {name: random_transformers.random_weight(name, like, generator)}
            stored |= comfy_files.quantised(one, form, r"(blocks|layers)\.")[0] if form else one
        (file := root / f"{path}.safetensors").parent.mkdir(parents=True)
        save_file(stored, file)
    published_models.qwen_tokenizer().save_pretrained(root / "tokenizers/qwen3")


def measure(root: Path, home: Path) -> dict[str, object]:
    command = ["serve", f"--model-dir={root}", f"--tokenizer-dir={root}/tokenizers", "--offline"]
    with ServerProcess(command, home / "data", home / "log") as server:
        kiln, process = Client(server.address), server.process.pid

        def resident() -> int:
            return memory.counter(process, "VmRSS")

        idle, started = resident(), time.perf_counter()
        # A call that names it opens it. This one is then refused, as no engine is built yet.
        with suppress(EngineMissError):
            kiln.generate("a", model=MODEL, width=256, height=256, miss_policy="fail")
        converting, opening = memory.counter(process, "VmHWM"), time.perf_counter() - started
        request = {"model": MODEL, "width": 256, "height": 256, "seed": 1, "miss_policy": "wait"}
        kiln.generate("a harbour at dawn", **request)
        started = time.perf_counter()
        with memory.watch(resident) as samples:
            result = kiln.generate("a lighthouse at night", **request)
        return {
            "files_bytes": sum(each.stat().st_size for each in root.rglob("*.safetensors")),
            "idle_bytes": idle,
            "converting_peak_bytes": converting,
            "weights_bytes": kiln.server_info().memory[0].used_bytes,
            "resident_bytes": resident(),
            "drawing_peak_bytes": max(samples),
            "opening_seconds": opening,
            "image_seconds": time.perf_counter() - started,
            "engines": dict(
                zip((e.component for e in result.engines), outcomes(result.engines), strict=True)
            ),
            "deviation_of_pixels": float(np.asarray(result.images[0]).std()),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, help="a folder in which to keep the random files")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.home) as scratch:
        root = (given.home or Path(scratch)) / "models"
        if not (root / "tokenizers").exists():
            with ProcessPoolExecutor(1) as writer:  # so that its memory is given back
                writer.submit(write, root).result()
        found = measure(root, Path(scratch))
    ratio = (found["resident_bytes"] - found["idle_bytes"]) / found["files_bytes"]
    print(json.dumps(found | {"growth_over_files": ratio}, indent=2))
    if ratio > MOST_RESIDENT or found["converting_peak_bytes"] > MOST_CONVERTING:
        sys.exit("it takes more memory than it should")
    if "EAGER" in found["engines"].values():
        sys.exit("a component ran with no engine")


if __name__ == "__main__":
    main()
