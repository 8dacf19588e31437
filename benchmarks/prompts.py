"""How long Z-Image takes to read a short prompt, through gRPC and in diffusers.

Its language model is that of `random:klein`, which has the same architecture. The transformer is
tiny, as it is not timed. Run it as `python -m benchmarks.prompts`.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from diffusers import ZImagePipeline
from transformers import AutoTokenizer, Qwen3Model

from tests.support import transformer_models
from warmkiln import Client
from warmkiln_service.config.settings import Settings
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.models.weights import CPU
from warmkiln_service.pipeline.loading.loader import Loader
from warmkiln_service.system.processes import ServerProcess

REQUEST = {"width": 64, "height": 64, "steps": 1, "miss_policy": "wait"}


def prompt(number: int) -> str:
    """Twenty tokens, as this tokenizer has one for each letter. Its template adds seven."""
    return f"a red fox in snow {number:02}"


def write_model(klein: Path, folder: Path) -> None:
    pipeline = transformer_models.make("z-image-turbo")
    transformer = type(pipeline.transformer).from_config(
        pipeline.transformer.config, cap_feat_dim=2560
    )
    tokenizer = AutoTokenizer.from_pretrained(klein / "tokenizer")
    pipeline.register_modules(transformer=transformer, tokenizer=tokenizer)
    transformer_models.save(pipeline, folder)
    (folder / "text_encoder").rename(folder.parent / "unused")
    (folder / "text_encoder").symlink_to(klein / "text_encoder")


def through_grpc(folder: Path, data_dir: Path, rounds: int) -> list[float]:
    command = "serve", f"--model=z={folder}", "--device=cpu", "--precision=fp32"
    command += ("--components=text_encoder",)
    with (
        ServerProcess(command, data_dir, folder.parent / "log") as server,
        Client(server.address) as kiln,
    ):
        results = [kiln.generate(prompt(number), **REQUEST) for number in range(1 + rounds)]
    return [each.timings.text_seconds for each in results[1:]]


@torch.no_grad()
def in_diffusers(folder: Path, rounds: int) -> list[float]:
    encoder = Qwen3Model.from_pretrained(folder / "text_encoder", dtype=torch.float32)
    pipeline, seconds = ZImagePipeline.from_pretrained(folder, text_encoder=encoder), []
    for number in range(rounds):
        started = time.perf_counter()
        pipeline.encode_prompt(prompt(number), do_classifier_free_guidance=False)
        seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    parser.add_argument("--alone", action="store_true", help="leave diffusers out")
    given = parser.parse_args()
    with open_weight_store(given.data_dir) as store:
        klein = Loader(store, CPU).locate("random:klein").path
    with tempfile.TemporaryDirectory() as scratch:
        write_model(klein, folder := Path(scratch, "model"))
        seconds = {"warmkiln": through_grpc(folder, given.data_dir, given.rounds)}
        seconds |= {} if given.alone else {"diffusers": in_diffusers(folder, given.rounds)}
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    print(json.dumps({"median_seconds": medians, "seconds": seconds}, indent=2))


if __name__ == "__main__":
    main()
