"""What fp8, int8 and the step cache cost on the model of `scripts/train_demo.py --transformer`.

Run it as `python -m benchmarks.transformer_quality MODEL PICTURE`.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

from benchmarks.quality import draw_sheet, summary
from tests.support.pictures import COLOURS, SHAPES, diffusers_pipeline, oracle
from warmkiln import Client
from warmkiln_service.system.processes import ServerProcess

THRESHOLDS_BY_METHOD = {"": (0, 0.05, 0.1, 0.2), "fp8": (0,), "int8_dynamic": (0,)}
# At a guidance of just 1, diffusers guides Z-Image and the server does not.
REQUEST = {"width": 128, "height": 128, "steps": 28, "guidance_scale": 1.001}


def settings(model: Path):
    """Each row's name, its server and its threshold."""
    for method, thresholds in THRESHOLDS_BY_METHOD.items():
        command = ["serve", f"--model=shapes={model}", "--device=cpu", "--precision=fp32"]
        command += ["--components=denoiser", "--quantize-layers=all"]
        command += [*[f"--quantize=denoiser={method}"] * bool(method)]
        with (
            tempfile.TemporaryDirectory() as home,
            ServerProcess(command, Path(home), Path(home, "log")) as server,
            Client(server.address) as kiln,
        ):
            for each in thresholds:
                yield f"step cache {each}" if each else method or "exact", kiln, each


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("picture", type=Path, help="gets the first picture of each prompt")
    parser.add_argument("--seeds", type=int, default=4, help="for each of the twelve prompts")
    given = parser.parse_args()
    asked = list(itertools.product(COLOURS, SHAPES)) * given.seeds
    prompts = list(enumerate("a {} {}".format(*each) for each in asked))
    pipeline, shown = diffusers_pipeline(given.model), {}
    expected = [oracle(prompt, seed, pipeline, **REQUEST) for seed, prompt in prompts]
    for name, kiln, threshold in settings(given.model.absolute()):
        options = REQUEST | {"step_cache_threshold": threshold, "miss_policy": "wait"}
        results = [kiln.generate(text, seed=seed, **options) for seed, text in prompts]
        assert all(each.engines[0].backend == "inductor" for each in results)
        shown[name] = [each.images[0] for each in results]
        skipped = statistics.fmean(each.skipped_steps for each in results)
        seconds = statistics.median(each.timings.denoise_seconds for each in results)
        cost = f"{skipped:.1f} steps skipped; {seconds:.2f} s of denoising"
        print(f"{name}: {summary(shown[name], expected, asked)}; {cost}", flush=True)
    draw_sheet(shown, given.picture)


if __name__ == "__main__":
    main()
