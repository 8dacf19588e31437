"""A full-size ESRGAN with random weights: warmkiln through gRPC, PyTorch and OpenVINO."""

import argparse
import io
import json
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tests.support.pictures import psnr
from tests.support.upscalers import ESRGAN, as_tensor, textured
from warmkiln import Client
from warmkiln_hosting.allocator import ask_for_huge_pages, keep_freed_memory
from warmkiln_service.bench import memory
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.system.processes import ServerProcess

SIDE, NAME = 256, "esrgan"
LAYOUTS = {"pytorch": torch.contiguous_format, "pytorch channels-last": torch.channels_last}


@torch.no_grad()
def write_weights(file: Path, blocks: int) -> None:
    """As its trainers start them, with the last layer scaled so that the result is a picture."""
    torch.manual_seed(0)
    net = ESRGAN(num_blocks=blocks).eval()
    for path, layer in net.named_modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight).mul_(0.1 if "RDB" in path else 1)
            layer.bias.zero_()
    last, result = net.model[-1], net(as_tensor(textured((48, 48))))
    gain = 0.15 / result.std((0, 2, 3))
    last.weight *= gain[:, None, None, None]
    last.bias.copy_(0.5 - gain * result.mean((0, 2, 3)))
    torch.save(net.state_dict(), file)


@cache
def peer(name: str, file: Path, precision: str):
    import spandrel

    keep_freed_memory()
    net = spandrel.ModelLoader().load_from_file(file).model.eval()
    if name in LAYOUTS:
        own = {"dtype": DTYPES[precision], "memory_format": LAYOUTS[name]}
        net.to(**own)
        return lambda pixels: net(pixels.to(**own)).float()
    import openvino

    model = openvino.convert_model(
        net, example_input=torch.rand(1, 3, 32, 32), input=[1, 3, SIDE, SIDE]
    )
    hint = "f32" if precision == "fp32" else precision
    settings = {"INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY"}
    settings["INFERENCE_NUM_THREADS"] = torch.get_num_threads()
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda pixels: torch.from_numpy(request.infer([pixels.contiguous().numpy()])[0])


@torch.inference_mode()
def by_a_peer(name: str, file: Path, precision: str, png: bytes) -> bytes:
    larger = peer(name, file, precision)(as_tensor(Image.open(io.BytesIO(png))))
    pixels = (larger[0].clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy()
    return as_png(Image.fromarray(pixels))


def as_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "png", compress_level=1)
    return file.getvalue()


def working_bytes(server: ServerProcess, kiln: Client, side: int) -> int:
    """The peak of a request, above the server's idle size. It has the pictures in it."""
    pid, png = server.process.pid, as_png(textured((side, side)))
    time.sleep(3)
    idle = memory.counter(pid, "VmRSS")
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    kiln.upscale(png, NAME, miss_policy="fail")
    return memory.counter(pid, "VmHWM") - idle


def measure(file: Path, precision: str, given: argparse.Namespace) -> tuple[dict, dict]:
    png, home = as_png(textured((SIDE, SIDE))), given.data_dir or file.parent
    command = "serve", "--device=cpu", f"--precision={precision}", f"--upscaler={NAME}={file}"
    with ExitStack() as stack:
        server = stack.enter_context(ServerProcess(command, home, file.parent / "log"))
        kiln = stack.enter_context(Client(server.address))
        started = time.monotonic()
        (use,) = kiln.compile(kinds=[{"task": "upscale", "upscaler": NAME}])
        figures = {"ready_seconds": time.monotonic() - started, "rewrites": dict(use.rewrites)}
        runs = {"warmkiln": lambda: kiln.upscale(png, NAME, miss_policy="fail").files[0]}
        for name in given.peers:
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            work = partial(stack.enter_context(pool).submit, by_a_peer, name, file, precision, png)
            runs[name] = lambda work=work: work().result()
        images = {name: Image.open(io.BytesIO(run())) for name, run in runs.items()}
        seconds = {name: [] for name in runs}
        for number in range(given.rounds):
            for name in list(runs)[:: -1 if number % 2 else 1]:
                started = time.perf_counter()
                runs[name]()
                seconds[name].append(time.perf_counter() - started)
            print(precision, seconds, file=sys.stderr, flush=True)
        medians = {name: statistics.median(each) for name, each in seconds.items()}
        fastest = min(medians[name] for name in given.peers)
        figures |= {"seconds": seconds, "medians": medians, "speed": fastest / medians["warmkiln"]}
        if given.times_the_pixels:
            sides = SIDE, math.ceil(SIDE * math.sqrt(given.times_the_pixels))
            figures["working_bytes"] = {side: working_bytes(server, kiln, side) for side in sides}
    return figures, images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", nargs="+", default=["fp32"], choices=["fp32", "bf16"])
    parser.add_argument("--peers", nargs="+", default=[*LAYOUTS, "openvino"])
    parser.add_argument("--blocks", type=int, default=23)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--times-the-pixels", type=int, default=10, help="0 leaves memory out")
    parser.add_argument("--data-dir", type=Path)
    given = parser.parse_args()
    ask_for_huge_pages()
    results, exact = {"blocks": given.blocks}, None
    with tempfile.TemporaryDirectory() as folder:
        write_weights(file := Path(folder, "esrgan.pth"), given.blocks)
        for precision in given.precision:
            results[precision], images = measure(file, precision, given)
            exact = exact or images[given.peers[0]]
            decibels = {name: min(psnr(each, exact), 99) for name, each in images.items()}
            results[precision]["decibels"] = decibels
    results["deviation"] = float(np.std(exact))
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
