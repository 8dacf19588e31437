"""One CPU backend through gRPC, beside its runtime used directly. They draw in turn."""

import argparse
import importlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from warmkiln import Client
from warmkiln_hosting.allocator import ask_for_huge_pages, keep_freed_memory
from warmkiln_service.config.settings import Settings
from warmkiln_service.system.processes import ServerProcess

PEERS = {"openvino": "openvino", "onnxruntime": "onnxruntime", "torch-compile": "compiled"}
MODEL, GUIDANCE = "random:sd15", 7.5
Draw = Callable[[str, int], bytes]


def through_warmkiln(backend: str, given: argparse.Namespace, stack: ExitStack) -> Draw:
    command = ["serve", f"--model=bench={MODEL}", "--device=cpu", "--precision=fp32"]
    command += [f"--backend={backend}", *([f"--cache={given.cache}"] if given.cache else [])]
    log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
    server = stack.enter_context(ServerProcess(command, given.data_dir, log))
    kiln = stack.enter_context(Client(server.address))
    kiln.compile([(given.side, given.side)])
    request = {"width": given.side, "height": given.side, "guidance_scale": GUIDANCE, "seed": 0}
    return lambda text, steps: kiln.generate(
        text, **request, steps=steps, miss_policy="fail"
    ).files[0]


def directly(backend: str, given: argparse.Namespace) -> Draw:
    import torch

    from warmkiln_service.bench.peers import Setup
    from warmkiln_service.bench.peers.drawing import draw
    from warmkiln_service.bench.reference import diffusers_pipeline
    from warmkiln_service.bench.trial import Trial

    sizes = given.side, given.side, given.steps, GUIDANCE, torch.get_num_threads()
    trial = Trial(MODEL, str(given.data_dir), *sizes)
    folder = given.data_dir / "peers" / str(given.side) / f"{PEERS[backend]}-fp32"
    folder.mkdir(parents=True, exist_ok=True)
    pipeline = diffusers_pipeline(MODEL, given.data_dir)
    runtime = importlib.import_module(f"warmkiln_service.bench.peers.{PEERS[backend]}")
    runtime.accelerate(pipeline, Setup(trial, "fp32", folder))

    def draw_one(text: str, steps: int) -> bytes:
        draw(pipeline, trial, text, steps).save(file := io.BytesIO(), "png")
        return file.getvalue()

    return draw_one


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=[*PEERS, "fastest"])
    parser.add_argument("--best", default="inductor", help="the backend that fastest is beside")
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    parser.add_argument("--cache", help="a cache service that may already have the engines")
    given = parser.parse_args()
    ask_for_huge_pages()
    keep_freed_memory()

    from warmkiln_service.bench.measures import psnr

    with ExitStack() as stack, ThreadPoolExecutor(1) as meanwhile:
        starting = meanwhile.submit(through_warmkiln, given.backend, given, stack)
        if given.backend in PEERS:
            other = directly(given.backend, given)
        else:
            other = through_warmkiln(given.best, given, stack)
        other("a square", 1)
        pair = {"warmkiln": starting.result(), "other": other}
        pair["warmkiln"]("a square", 1)
        seconds, files = {name: [] for name in pair}, {}
        for number in range(given.rounds):
            for name in list(pair)[:: -1 if number % 2 else 1]:
                started = time.perf_counter()
                files[name] = pair[name](f"a red circle {number}", given.steps)
                seconds[name].append(round(time.perf_counter() - started, 2))
    ratios = [ours / theirs for ours, theirs in zip(*seconds.values(), strict=True)]
    results = {name: vars(given)[name] for name in ("backend", "side", "steps")}
    results |= {"seconds": seconds, "ratio": round(statistics.median(ratios), 3)}
    print(json.dumps(results | {"psnr": round(psnr(*files.values()))}))


if __name__ == "__main__":
    main()
