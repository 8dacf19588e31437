"""What the lossy options cost on `demo`. Run it as `python -m benchmarks.quality PICTURE`."""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

from diffusers import EulerDiscreteScheduler
from PIL import Image, ImageDraw

from tests.support.pictures import COLOURS, SHAPES, describe, diffusers_pipeline, oracle, psnr
from warmkiln import Client
from warmkiln_service.system.processes import ServerProcess

# Every layer is quantised: the worst case, and the same whatever a build would time as faster.
INTERVALS_BY_METHOD = {"": (0, 2, 3, 5), "int8_weights": (0,), "int8_dynamic": (0, 3)}
SHOWN, SIDE, LABEL = 12, 64, 190


def settings(cache: str | None):
    """Each row's name, its server and its request's options."""
    for method, intervals in INTERVALS_BY_METHOD.items():
        command = ["serve", "--device=cpu", "--precision=fp32", "--max-builds=2"]
        command += [f"--quantize=denoiser={method}", "--quantize-layers=all"] if method else []
        command += [f"--cache={cache}"] if cache else []
        with (
            tempfile.TemporaryDirectory() as home,
            ServerProcess(command, Path(home), Path(home, "log")) as server,
            Client(server.address) as kiln,
        ):
            for interval in intervals:
                name = " + ".join(filter(None, [interval and f"DeepCache {interval}", method]))
                yield name or "exact", kiln, {"deep_cache_interval": interval}


def summary(images: list[Image.Image], expected: list[Image.Image], asked: list[tuple]) -> str:
    scores = list(map(psnr, images, expected))
    right = sum(describe(image) == each for image, each in zip(images, asked, strict=True))
    return (
        f"{right} of {len(asked)} match the prompt; "
        f"PSNR median {statistics.median(scores):.0f} dB, worst {min(scores):.0f} dB"
    )


def draw_sheet(rows: dict[str, list[Image.Image]], path: Path) -> None:
    sheet = Image.new("RGB", (LABEL + SHOWN * SIDE, len(rows) * SIDE), "white")
    for row, (name, images) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((4, row * SIDE + 24), name, "black", font_size=13)
        for column, image in enumerate(images[:SHOWN]):
            sheet.paste(image.resize((SIDE, SIDE)), (LABEL + column * SIDE, row * SIDE))
    sheet.save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="gets the first picture of each prompt")
    parser.add_argument("--seeds", type=int, default=4, help="for each of the twelve prompts")
    parser.add_argument("--cache", help="a cache service that may already have the engines")
    given = parser.parse_args()
    asked = list(itertools.product(COLOURS, SHAPES)) * given.seeds
    prompts = list(enumerate("a {} {}".format(*each) for each in asked))
    euler, shown = diffusers_pipeline(), {}
    euler.scheduler = EulerDiscreteScheduler.from_config(euler.scheduler.config)
    references = {
        scheduler: [oracle(prompt, seed, pipeline) for seed, prompt in prompts]
        for scheduler, pipeline in {"default": None, "euler": euler}.items()
    }
    for name, kiln, options in settings(given.cache):
        for scheduler, expected in references.items():
            options |= {"scheduler": scheduler, "miss_policy": "wait"}
            images = [kiln.generate(text, seed=seed, **options).images[0] for seed, text in prompts]
            print(f"{name}, {scheduler} scheduler: {summary(images, expected, asked)}", flush=True)
            shown.setdefault(name, images)
    draw_sheet(shown, given.picture)


if __name__ == "__main__":
    main()
