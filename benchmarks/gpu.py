"""Whole images on a GPU, and a LoRA switch: warmkiln beside diffusers, eager and compiled."""

import argparse
import copy
import io
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import torch
from lora import USUAL, draw, switches, write_lora

from warmkiln import Client
from warmkiln_service.bench.measures import psnr
from warmkiln_service.bench.reference import diffusers_pipeline
from warmkiln_service.models.hub import Hub
from warmkiln_service.models.sources import locate
from warmkiln_service.processes import ServerProcess
from warmkiln_service.rewrites.base import DTYPES

GUIDANCE = 7.5
Draw = Callable[[str], bytes]


def drawing_with(pipeline, given: argparse.Namespace) -> Draw:
    def draw_one(prompt: str) -> bytes:
        # A pipeline in half precision would draw other noise from the same seed.
        side, file = given.side // pipeline.vae_scale_factor, io.BytesIO()
        noise = torch.randn(1, 4, side, side, generator=torch.Generator().manual_seed(1))
        pipeline(
            prompt,
            negative_prompt="blurred",
            width=given.side,
            height=given.side,
            num_inference_steps=given.steps,
            guidance_scale=GUIDANCE,
            latents=noise.to(pipeline.unet.dtype),
        ).images[0].save(file, "png", compress_level=1)
        return file.getvalue()

    return draw_one


def compiled(eager, mode: str):
    """As diffusers advises. The VAE is recast for each image, so a CUDA graph cannot hold it."""
    pipeline = copy.deepcopy(eager)
    pipeline.fuse_qkv_projections()
    for module, chosen in ((pipeline.unet, mode), (pipeline.vae.decoder, None)):
        module.to(memory_format=torch.channels_last)
        module.compile(mode=chosen, fullgraph=True, dynamic=False)
    return pipeline


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return round(time.perf_counter() - started, 3)


def race(contenders: dict[str, Draw], rounds: int) -> dict[str, dict]:
    seconds, files = {name: [] for name in contenders}, {}
    for number in range(rounds + 1):  # the first round warms them
        for name, draw_one in contenders.items():
            started = time.perf_counter()
            files[name] = draw_one(f"a red circle {number}")
            seconds[name].append(round(time.perf_counter() - started, 3))
    return {
        name: {
            "seconds_per_image": statistics.median(times[1:]),
            "rounds": times[1:],
            "psnr_against_eager": None if name == "eager" else psnr(files[name], files["eager"]),
        }
        for name, times in seconds.items()
    }


def switch_in_diffusers(pipeline, model: Path, file: Path) -> float:
    write_lora(model, USUAL, 0, file)

    def switch() -> None:
        pipeline.load_lora_weights(file.parent, weight_name=file.name)
        pipeline.fuse_lora()
        torch.cuda.synchronize()

    return seconds_of(switch)


def compare(given: argparse.Namespace, home: Path, loras: Path, results: dict) -> None:
    request = {"width": given.side, "height": given.side, "guidance_scale": GUIDANCE}
    request |= {"negative_prompt": "blurred", "steps": given.steps}
    flags = f"--model=bench={given.model}", "--device=cuda", f"--precision={given.precision}"
    flags += f"--lora-dir={loras}", "--max-builds=2", f"--backend-options={given.backend_options}"
    model = locate(given.model, home / "weights", Hub()).path
    with ThreadPoolExecutor(1) as meanwhile:
        starting = meanwhile.submit(ServerProcess, ("serve", *flags), home, home / "log")
        eager = diffusers_pipeline(str(model), home / "peer", DTYPES[given.precision]).to("cuda")
        peers = {"eager": drawing_with(eager, given)}
        with starting.result() as server, Client(server.address) as kiln:
            building = meanwhile.submit(seconds_of, lambda: kiln.compile([(given.side,) * 2]))
            if given.compile_mode:
                peer = drawing_with(compiled(eager, given.compile_mode), given)
                results["torch_compile_ready_seconds"] = seconds_of(lambda: peer("a circle"))
                peers["torch.compile"] = peer
            results["warmkiln_ready_seconds"] = building.result()

            def ours(prompt: str) -> bytes:
                return draw(kiln, prompt, **request).files[0]

            results["rows"] = race({"warmkiln": ours, **peers}, given.rounds)
            timings = draw(kiln, "a green square", **request).timings
            results["warmkiln_stages"] = {f.name: round(s, 4) for f, s in timings.ListFields()}
            results["warmkiln_switch_lora"] = switches(kiln, model, loras, USUAL, 3)
            with_lora = [seconds_of(lambda: draw(kiln, **request, loras=["2"])) for _ in range(3)]
            results["warmkiln_seconds_with_lora"] = statistics.median(with_lora)
    file = loras / "diffusers.safetensors"
    results["diffusers_switch_lora_seconds"] = switch_in_diffusers(eager, model, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:sdxl", choices=["random:sdxl", "random:sd15"])
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", choices=DTYPES, default="fp16")
    parser.add_argument("--backend-options", default="")
    parser.add_argument("--compile-mode", default="reduce-overhead", help="empty leaves it out")
    parser.add_argument("--data-dir", type=Path, help="keeps the weights and the engines")
    given = parser.parse_args()
    results = {
        "gpu": torch.cuda.get_device_name(),
        "versions": {"torch": torch.__version__, "diffusers": diffusers.__version__},
        **{name: value for name, value in vars(given).items() if name != "data_dir"},
    }
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as loras:
        try:
            compare(given, given.data_dir or Path(home), Path(loras), results)
        finally:  # what was measured took minutes
            json.dump(results, sys.stdout, indent=2)


if __name__ == "__main__":
    main()
