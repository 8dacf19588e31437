"""What the lossy options cost on `demo`. Run it as `python -m benchmarks.quality PICTURE`."""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from tests.support.pictures import COLOURS, SHAPES, describe, oracle, psnr
from warmkiln import Client
from warmkiln_service.processes import ServerProcess

# Few of so small a model's layers are faster in int8, so every one is quantised: the worst case.
INTERVALS_BY_METHOD = {"": (0, 2, 3, 4, 5), "int8_weights": (0,), "int8_dynamic": (0, 3)}
SHOWN, SIDE, LABEL = 12, 64, 190


def rows(home: Path, cases: list, cache: str | None):
    for method, intervals in INTERVALS_BY_METHOD.items():
        command = ["serve", "--device=cpu", "--precision=fp32", "--max-builds=2"]
        command += [f"--quantize=denoiser={method}", "--quantize-layers=all"] if method else []
        command += [f"--cache={cache}"] if cache else []
        with ServerProcess(command, home, home / "log") as server, Client(server.address) as kiln:
            for interval in intervals:
                options = {"deep_cache_interval": interval, "miss_policy": "wait"}
                name = " + ".join(filter(None, [interval and f"DeepCache {interval}", method]))
                results = (kiln.generate(prompt(asked), seed=s, **options) for s, asked in cases)
                yield name or "exact engines", [result.images[0] for result in results]


def prompt(asked: tuple[str, str]) -> str:
    return "a {} {}".format(*asked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="gets the first picture of each prompt")
    parser.add_argument("--seeds", type=int, default=8, help="for each of the twelve prompts")
    parser.add_argument("--cache", help="a cache service that may already have the engines")
    given = parser.parse_args()
    cases = list(enumerate(list(itertools.product(COLOURS, SHAPES)) * given.seeds))
    references = [oracle(prompt(asked), seed) for seed, asked in cases]
    with tempfile.TemporaryDirectory() as home:
        table = {"diffusers": references, **dict(rows(Path(home), cases, given.cache))}
    sheet = Image.new("RGB", (LABEL + SHOWN * SIDE, len(table) * SIDE), "white")
    for row, (name, images) in enumerate(table.items()):
        scores = list(map(psnr, images, references))
        right = sum(describe(each) == asked for each, (_, asked) in zip(images, cases, strict=True))
        print(
            f"{name}: {right} of {len(cases)} match the prompt; "
            f"PSNR median {statistics.median(scores):.1f} dB, worst {min(scores):.1f} dB"
        )
        ImageDraw.Draw(sheet).text((4, row * SIDE + 24), name, "black", font_size=13)
        for column, image in enumerate(images[:SHOWN]):
            sheet.paste(image.resize((SIDE, SIDE)), (LABEL + column * SIDE, row * SIDE))
    sheet.save(given.picture, optimize=True)


if __name__ == "__main__":
    main()
