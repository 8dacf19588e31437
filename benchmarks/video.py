"""Wan's 1.3B: a step beside diffusers' regional `torch.compile`, and its decoder's memory."""

import argparse
import asyncio
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import diffusers
import torch

from warmkiln_hosting.allocator import ask_for_huge_pages, keep_freed_memory
from warmkiln_service.bench import memory
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines import hardware
from warmkiln_service.engines.entries import EngineUse
from warmkiln_service.engines.setup import open_engines, open_machine
from warmkiln_service.models.module_copies import copied
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.pipeline.job import RequestShape
from warmkiln_service.pipeline.loading.loader import Loader
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.videos.clips import Clip, from_signed
from warmkiln_service.pipeline.videos.wan_vae import WAN_DECODER
from warmkiln_service.serving.output.videos import encode_video
from warmkiln_service.system.quiet import quiet_libraries
from warmkiln_service.system.threads import default_threads

MODEL, PEER = "random:wan", "compile_repeated_blocks"
TEXT_TOKENS, TEXT_WIDTH = 512, 4096


def latents_for(given: argparse.Namespace, frames: int) -> torch.Tensor:
    size = 1, 16, (frames - 1) // 4 + 1, given.height // 8, given.width // 8
    return torch.randn(size, generator=torch.Generator().manual_seed(0)).to(given.device)


def folder_of(given: argparse.Namespace) -> Path:
    with open_weight_store(given.data_dir) as store:
        return Loader(store, torch.device("cpu")).locate(MODEL).path


async def our_engine(given: argparse.Namespace, stack: AsyncExitStack, quantize: dict):
    """As a server gets it: built or fetched, bound, and checked."""
    settings = Settings(
        models={"wan": MODEL},
        data_dir=given.data_dir,
        device=given.device,
        precision=given.precision,
        backend="inductor",
        components=["denoiser"],
        quantize=quantize,
    )
    machine = await stack.enter_async_context(open_machine(settings))
    engines = await stack.enter_async_context(open_engines(settings, machine))
    rule = machine.precision_rules(settings)["wan"]
    with open_weight_store(given.data_dir) as store:
        loader = Loader.of(settings, store, machine.device)
        model = loader.model("wan", settings.of_model("wan"), precisions=rule)
    shape = Shape(given.width, given.height, 1, True, 1, frames=given.frames)
    wanted = engines.planner(settings, [model]).to_compile(RequestShape.usual(model, shape), False)
    events = []
    await engines.manager.compile(wanted, events.append)
    (use,) = (each for each in events if isinstance(each, EngineUse))
    print(f"{use.outcome.name} in {use.plan.build_seconds:.0f} s: {use.rewrites}", file=sys.stderr)
    engine = use.engine.value()

    def call(**keywords):
        output = engine(model.family.denoiser.gather(**keywords))["output"]
        assert not engine.report.unplanned
        return output

    return call


def in_diffusers(module, dtype, *, timestep, return_dict, **tensors):
    narrowed = {name: each.to(dtype) for name, each in tensors.items()}
    return module(**narrowed, timestep=timestep).sample.float()


def timed_steps(given: argparse.Namespace, calls: dict) -> dict:
    """A step calls the denoiser for each of two prompts. The contenders take turns."""
    latents = latents_for(given, given.frames)
    prompts = torch.randn(2, 1, TEXT_TOKENS, TEXT_WIDTH).to(given.device)
    same = {"hidden_states": latents, "timestep": latents.new_tensor([700.0]), "return_dict": False}
    seconds, busy, outputs = defaultdict(list), defaultdict(list), {}
    for name, call in calls.items():
        outputs[name] = call(**same, encoder_hidden_states=prompts[0]).cpu()
    for number in range(given.rounds):
        for name in list(calls)[:: -1 if number % 2 else 1]:
            started, worked = time.perf_counter(), time.process_time()
            for prompt in prompts:
                calls[name](**same, encoder_hidden_states=prompt).cpu()
            seconds[name].append(round(time.perf_counter() - started, 3))
            busy[name].append(round(time.process_time() - worked, 3))
            print(name, seconds[name], busy[name], file=sys.stderr)
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    return {
        name: {
            "median_seconds": medians[name],
            "speed": round(medians[PEER] / medians[name], 3),
            "seconds": each,
            "cpu_seconds": busy[name],  # on one thread, other work disturbs these far less
            "difference": float(
                (outputs[name] - outputs["eager"]).norm() / outputs["eager"].norm()
            ),
        }
        for name, each in seconds.items()
    }


async def steps(given: argparse.Namespace) -> dict:
    dtype = DTYPES[given.precision]
    async with AsyncExitStack() as stack:
        calls = {
            "warmkiln": await our_engine(given, stack, {}),
            "warmkiln, int8": await our_engine(given, stack, {"denoiser": "int8_dynamic"}),
        }
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=given.data_dir))
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
        place = folder_of(given) / "transformer"
        eager = diffusers.WanTransformer3DModel.from_pretrained(place, dtype=dtype)
        eager.requires_grad_(False).to(given.device)
        (compiled := copied(eager)).compile_repeated_blocks(fullgraph=True)
        calls["eager"] = partial(in_diffusers, eager, dtype)
        calls[PEER] = partial(in_diffusers, compiled, dtype)
        with torch.no_grad():
            return timed_steps(given, calls)


@torch.no_grad()
def decoding(given: argparse.Namespace, frames: int) -> dict:
    """In a process of its own. It counts the VAE and the MP4's encoder, and not the weights."""
    set_up()
    dtype = DTYPES[given.precision]
    vae = diffusers.AutoencoderKLWan.from_pretrained(folder_of(given) / "vae", dtype=dtype)
    latents = latents_for(given, frames).to(dtype)
    vae.to(given.device)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = memory.counter(os.getpid(), "VmRSS"), time.perf_counter()
    chunks = WAN_DECODER.chunks(vae, latents, lambda work: work(vae))
    video = encode_video(Clip(map(from_signed, chunks), 16, 0), "mp4")
    figures = {
        "frames": video.frames,
        "seconds": round(time.perf_counter() - started, 1),
        "working_bytes": memory.counter(os.getpid(), "VmHWM") - before,
        "file_bytes": len(video.data),
    }
    if given.device != "cpu":
        figures["device_bytes"] = torch.accelerator.max_memory_allocated()
    return figures


def in_a_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def set_up() -> None:
    """As a server does, for every contender."""
    quiet_libraries()
    ask_for_huge_pages()
    keep_freed_memory()
    torch.set_num_threads(default_threads())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--height", type=int, default=256)
    parser.add_argument("--frames", type=int, default=17)
    parser.add_argument("--precision", default="bf16", choices=("fp32", "bf16"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=("steps", "decoding"))
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    given = parser.parse_args()
    set_up()
    given.data_dir.mkdir(parents=True, exist_ok=True)
    results = {name: each for name, each in vars(given).items() if name not in ("data_dir", "only")}
    results["hardware"] = hardware.describe(torch.device(given.device), default_threads()).name
    results["threads"] = default_threads()
    results["load_before"] = os.getloadavg()[0]
    if given.only != "decoding":
        results["steps"] = asyncio.run(steps(given))
    if given.only != "steps":
        lengths = given.frames, 10 * given.frames // 4 * 4 + 5
        results["decoding"] = [in_a_new_process(decoding, given, each) for each in lengths]
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
