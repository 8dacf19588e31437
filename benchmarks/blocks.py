"""A transformer's denoiser alone: its build, a new size, and a step beside diffusers' own."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.klein import MODEL, TOKENS, inputs_for
from warmkiln import Client, EngineOutcome
from warmkiln_hosting.allocator import ask_for_huge_pages, keep_freed_memory
from warmkiln_service.backends.base import ShapeRange
from warmkiln_service.backends.blocks import build_blocks, load_blocks
from warmkiln_service.backends.inductor import InductorBackend
from warmkiln_service.config.models import ModelSettings
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.config.settings import Settings
from warmkiln_service.memory.block_engine import BlockEngine
from warmkiln_service.models.add_ons.lora.factors import LayerFactors, linear_layers
from warmkiln_service.models.architecture import architecture_of, without_weights
from warmkiln_service.models.module_copies import copied
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.models.weights import CPU, Weights
from warmkiln_service.pipeline.loading.loader import Loader
from warmkiln_service.pipeline.precisions import PrecisionRule
from warmkiln_service.pipeline.tracing.block_probe import find_blocks
from warmkiln_service.system.processes import ServerProcess

SPAWN = multiprocessing.get_context("spawn")


def ready_times(given: argparse.Namespace) -> dict:
    """Through gRPC, with an empty cache. The build includes binding the weights, and the check."""
    flags = [f"--model=bench={MODEL}", "--device=cpu", f"--precision={given.precision}"]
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


def contenders(given: argparse.Namespace, scratch: Path) -> dict:
    """They all run on one copy of the weights, which diffusers loads."""
    precision, inputs = given.precision, inputs_for(given.side, DTYPES[given.precision])
    with open_weight_store(given.data_dir) as store:
        unpacked = PrecisionRule(widened=["denoiser"])
        model = Loader(store, CPU).model("bench", ModelSettings(source=MODEL), precisions=unpacked)
        folder = Loader(store, CPU).locate(MODEL).path / "transformer"
    denoiser, part = model.family.denoiser, model.held["transformer"]
    backend, specs = InductorBackend(CPU), find_blocks(model, denoiser, precision)
    fixed = replace(specs, planned=tuple(at_one_size(each, given.side) for each in specs.planned))
    kinds = {"warmkiln": specs, "warmkiln, a LoRA as factors": specs.factored}
    kinds |= {"warmkiln, plans for this size": fixed} if given.fixed else {}
    plans = {}
    for at, (name, each) in enumerate(kinds.items()):
        (place := scratch / str(at)).mkdir()
        blocks = json.loads(json.dumps([block.for_worker() for block in each.planned]))
        with (
            tempfile.TemporaryDirectory(dir=scratch) as work,
            ProcessPoolExecutor(1, SPAWN) as pool,
        ):
            recipe = Recipe(precision, for_profile=True)
            pool.submit(
                build, denoiser.kind, architecture_of(part.value), blocks, recipe, place, Path(work)
            ).result()
        plans[name] = load_blocks(backend, each, place)

    eager = denoiser.kind.from_pretrained(folder, dtype=DTYPES[precision]).requires_grad_(False)
    (compiled := copied(eager)).compile_repeated_blocks(fullgraph=True)
    part.weights.sources = Weights(eager).sources
    steps = {
        "eager": lambda: eager(**inputs).sample,
        "compile_repeated_blocks": lambda: compiled(**inputs).sample,
    }
    placed = model.placed_module(part, denoiser, precision)
    for name, each in kinds.items():
        engine = BlockEngine(backend, each, plans[name], placed, denoiser.run)
        factors = rank_32(eager) if each is specs.factored else None
        steps[name] = partial(on_engine, engine, inputs, factors)
    return steps


def build(kind, config, *arguments) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    build_blocks(InductorBackend(CPU), without_weights(kind, config), *arguments)


def on_engine(engine, inputs, factors):
    output = engine(inputs, factors)["output"]
    assert not engine.report.unplanned
    return output


def rank_32(module) -> dict:
    """At bf16, as files have it, on every linear layer of the blocks."""
    blanks = {
        path: LayerFactors.blank(each, 32, CPU) for path, each in linear_layers(module).items()
    }
    return {
        path: LayerFactors(*(t.normal_(std=0.02).bfloat16() for t in each[:2]), each.gains + 1)
        for path, each in blanks.items()
        if "blocks" in path
    }


def at_one_size(spec, side: int):
    """The sizes that it was traced at are those of a batch of two at 1024×1024."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--precision", default="fp32", choices=("fp32", "bf16"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fixed", action="store_true", help="also time plans for this size alone")
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    given = parser.parse_args()
    ask_for_huge_pages()
    keep_freed_memory()
    given.data_dir.mkdir(parents=True, exist_ok=True)
    results = {"model": MODEL, "side": given.side, "precision": given.precision}
    print(results := results | ready_times(given), file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=given.data_dir) as scratch, torch.no_grad():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/inductor"
        steps, seconds, outputs = contenders(given, Path(scratch)), defaultdict(list), {}
        steps["compile_repeated_blocks"]()
        for number in range(given.rounds):
            for name in list(steps)[:: -1 if number % 2 else 1]:
                started, outputs[name] = time.perf_counter(), steps[name]().float()
                seconds[name].append(time.perf_counter() - started)
                print(name, seconds[name], file=sys.stderr)
    results["steps"] = {
        name: {
            "median_seconds": statistics.median(each),
            "seconds": each,
            "difference": float(
                (outputs[name] - outputs["eager"]).norm() / outputs["eager"].norm()
            ),
        }
        for name, each in seconds.items()
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
