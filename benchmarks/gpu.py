"""A whole image on a GPU, where warmkiln runs eager, against diffusers at the same precision."""

import argparse
import io
import json
import statistics
import tempfile
import time
from pathlib import Path

import diffusers
import torch

from warmkiln import Client
from warmkiln_service.bench.measures import psnr
from warmkiln_service.bench.reference import diffusers_pipeline
from warmkiln_service.processes import ServerProcess
from warmkiln_service.rewrites.base import DTYPES

REQUEST = {"width": 512, "height": 512, "guidance_scale": 7.5}
STEPS = 20


def compare(source: str, precision: str, home: Path, rounds: int) -> dict[str, object]:
    command = "serve", f"--model=bench={source}", "--device=cuda", f"--precision={precision}"
    with ServerProcess(command, home, home / "log") as server, Client(server.address) as kiln:
        pipeline = diffusers_pipeline(source, home, DTYPES[precision]).to("cuda")

        def ours(prompt: str) -> bytes:
            return kiln.generate(prompt, steps=STEPS, seed=0, **REQUEST).files[0]

        def theirs(prompt: str) -> bytes:
            noise, file = torch.Generator("cpu").manual_seed(0), io.BytesIO()
            output = pipeline(prompt, num_inference_steps=STEPS, generator=noise, **REQUEST)
            output.images[0].save(file, "png", compress_level=1)
            return file.getvalue()

        seconds, files = {ours: [], theirs: []}, {}
        for number in range(rounds + 1):  # the first round warms both
            for draw, times in seconds.items():
                started = time.perf_counter()
                files[draw] = draw(f"a red circle {number}")
                times.append(time.perf_counter() - started)
    row = {
        "precision": precision,
        "warmkiln_seconds": statistics.median(seconds[ours][1:]),
        "diffusers_seconds": statistics.median(seconds[theirs][1:]),
    }
    # A pipeline in half precision draws other noise from the same seed.
    return row | ({"psnr": psnr(*files.values())} if precision == "fp32" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:sd15")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--precision", nargs="+", choices=DTYPES, default=list(DTYPES))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        rows = [compare(given.model, each, Path(home), given.rounds) for each in given.precision]
    versions = {"torch": torch.__version__, "diffusers": diffusers.__version__}
    results = {"gpu": torch.cuda.get_device_name(), "versions": versions, "model": given.model}
    print(json.dumps({**results, **REQUEST, "steps": STEPS, "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
