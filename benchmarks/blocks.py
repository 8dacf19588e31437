"""A transformer's denoiser alone: its build, a new size, and a step beside diffusers' own."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from warmkiln import Client, EngineOutcome
from warmkiln_cache.hosting.allocator import ask_for_huge_pages, keep_freed_memory
from warmkiln_service.config.settings import Settings
from warmkiln_service.processes import ServerProcess

CONTENDERS = "warmkiln", "compile_repeated_blocks", "eager"
TOKENS = 512


def ready_times(given: argparse.Namespace) -> dict:
    """Through gRPC, with an empty cache. The build includes binding the weights, and the check."""
    flags = [f"--model=bench={given.model}", "--device=cpu", f"--precision={given.precision}"]
    flags += ["--components=denoiser", "--no-local-copy"]
    with (
        tempfile.TemporaryDirectory(dir=given.data_dir) as folder,
        ServerProcess(["cache", "serve"], Path(folder), log := Path(folder, "log")) as cache,
        ServerProcess(["serve", *flags, "--cache", cache.address], given.data_dir, log) as server,
        Client(server.address) as kiln,
    ):
        kiln.list_models()
        figures = {}
        for name, side, outcome in (("build", given.side, "BUILT"), ("new_size", 1024, "REBOUND")):
            started = time.perf_counter()
            (use,) = kiln.compile([(side, side)])
            figures[f"{name}_seconds"] = time.perf_counter() - started
            assert EngineOutcome.Name(use.outcome).endswith(outcome)
        status = kiln.list_engines()[0]
        return figures | {
            "compile_seconds": status.build_seconds,
            "plan_bytes": status.plan_bytes,
            "rewrites": dict(use.rewrites),
        }


def steps(name: str, given: argparse.Namespace) -> dict:
    """In a process of its own, as only one copy of the weights fits."""
    import torch

    from warmkiln_service.bench import memory
    from warmkiln_service.models.precision import DTYPES

    keep_freed_memory()
    torch.set_grad_enabled(False)
    step = (ours if name.startswith("warmkiln") else theirs)(name, given)
    side, noise = given.side // 16, torch.Generator().manual_seed(0)
    grid = torch.cartesian_prod(*map(torch.arange, (1, side, side, 1)))
    inputs = {
        "hidden_states": torch.randn(1, side * side, 128, generator=noise),
        "encoder_hidden_states": torch.randn(1, TOKENS, 7680, generator=noise),
        "timestep": torch.tensor([0.5]),
        "img_ids": grid[None],
        "txt_ids": torch.cartesian_prod(*map(torch.arange, (1, 1, 1, TOKENS)))[None],
    }
    output = step(inputs, DTYPES[given.precision])
    seconds = []
    for _ in range(given.steps):
        started = time.perf_counter()
        step(inputs, DTYPES[given.precision])
        seconds.append(time.perf_counter() - started)
    peak = memory.counter(os.getpid(), "VmHWM")
    sample = output.float().flatten()[::16].tolist()
    return {"seconds": seconds, "peak_rss_bytes": peak, "sample": sample}


def ours(name: str, given: argparse.Namespace):
    from dataclasses import replace

    import torch

    from warmkiln_service.backends.blocks import build_blocks, load_blocks
    from warmkiln_service.backends.inductor import InductorBackend
    from warmkiln_service.config.models import ModelSettings
    from warmkiln_service.memory.block_engine import BlockEngine
    from warmkiln_service.models.architecture import architecture_of, without_weights
    from warmkiln_service.models.weight_store import open_weight_store
    from warmkiln_service.pipeline.block_probe import find_blocks
    from warmkiln_service.pipeline.loading import Loader
    from warmkiln_service.recipe import Recipe

    backend, precision = InductorBackend(torch.device("cpu")), given.precision
    with open_weight_store(given.data_dir) as store:
        model = Loader(store, torch.device("cpu")).model("bench", ModelSettings(source=given.model))
    denoiser, part = model.family.denoiser, model.held["transformer"]
    specs = find_blocks(model, precision)
    if name == "warmkiln-fixed":
        specs = replace(
            specs, planned=tuple(at_one_size(each, given.side) for each in specs.planned)
        )
    if not (folder := given.scratch / name).exists():
        (scratch := given.scratch / f"{name}-build").mkdir()
        folder.mkdir()
        module = without_weights(denoiser.kind, architecture_of(part.value))
        blocks = json.loads(json.dumps([each.for_worker() for each in specs.planned]))
        build_blocks(backend, module, blocks, Recipe(precision, for_profile=True), folder, scratch)
    engine = BlockEngine(
        backend,
        specs,
        load_blocks(backend, specs, folder),
        model.placed_module(part, denoiser, precision),
        lambda module, inputs: denoiser.run_eager(module, precision, inputs),
    )

    def step(inputs, dtype):
        output = engine(inputs)["output"]
        assert not engine.report.unplanned
        return output

    return step


def at_one_size(spec, side: int):
    """The sizes that it was traced at are those of a batch of two at 1024×1024."""
    from dataclasses import replace

    from warmkiln_service.backends.base import ShapeRange

    image = (side // 16) ** 2
    sides, (least, most) = (
        {2: 1, 4096: image, 4096 + TOKENS: image + TOKENS},
        (spec.shape_range.least, spec.shape_range.most),
    )
    sizes = {
        name: tuple(
            s if low == high else sides[s]
            for s, low, high in zip(size, least[name], most[name], strict=True)
        )
        for name, size in spec.shape_range.traced.items()
    }
    return replace(spec, shape_range=ShapeRange(sizes, sizes, sizes))


def theirs(name: str, given: argparse.Namespace):
    import diffusers

    from warmkiln_service.models.precision import DTYPES

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(given.scratch / "inductor")
    folder = given.data_dir / "weights" / given.model.replace(":", "-") / "transformer"
    module = diffusers.Flux2Transformer2DModel.from_pretrained(
        folder, dtype=DTYPES[given.precision]
    )
    if name == "compile_repeated_blocks":
        module.compile_repeated_blocks(fullgraph=True)

    def step(inputs, dtype):
        given = {n: t.to(dtype) if n.endswith("states") else t for n, t in inputs.items()}
        return module(**given, return_dict=False)[0]

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--precision", default="fp32", choices=("fp32", "bf16"))
    parser.add_argument("--steps", type=int, default=2, help="timed in each turn")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--fixed", action="store_true", help="also time plans for this size alone")
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    parser.add_argument("--turn", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args(namespace=argparse.Namespace(model="random:klein"))
    if given.turn:
        print("\n" + json.dumps(steps(given.turn, given)))
        return
    ask_for_huge_pages()
    given.data_dir.mkdir(parents=True, exist_ok=True)
    results = {"model": given.model, "side": given.side, "precision": given.precision}
    results |= ready_times(given)
    print(results, file=sys.stderr)
    turns = {name: [] for name in (*CONTENDERS, *["warmkiln-fixed"] * given.fixed)}
    with tempfile.TemporaryDirectory(dir=given.data_dir) as scratch:
        for number in range(given.rounds):
            for name in list(turns)[:: -1 if number % 2 else 1]:
                command = [sys.executable, *sys.argv, "--turn", name, "--scratch", scratch]
                last = subprocess.check_output(command, text=True).splitlines()[-1]
                turns[name].append(json.loads(last))
                print(name, turns[name][-1]["seconds"], file=sys.stderr)
    reference = turns["eager"][0]["sample"]
    results["steps"] = {
        name: {
            "median_seconds": statistics.median(s for each in own for s in each["seconds"]),
            "seconds": [s for each in own for s in each["seconds"]],
            "peak_rss_bytes": own[-1]["peak_rss_bytes"],
            "relative_error": math.dist(own[0]["sample"], reference) / math.hypot(*reference),
        }
        for name, own in turns.items()
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
