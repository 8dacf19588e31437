"""What each rewrite gives: a denoising step with just that one off, against one with all on.

The engines take turns in one process. Each step is compared with the full engine's steps on either
side of it, because a shared machine drifts by more than the smaller rewrites give.
"""

import argparse
import asyncio
import statistics
import time
from contextlib import closing
from pathlib import Path

from warmkiln_hosting.allocator import ask_for_huge_pages, keep_freed_memory
from warmkiln_service.config.settings import Settings
from warmkiln_service.system.quiet import quiet_libraries


async def measure(given: argparse.Namespace) -> None:
    import torch

    from warmkiln_service.backends.base import MEMO
    from warmkiln_service.backends.choices import Choices
    from warmkiln_service.backends.inductor import InductorBackend
    from warmkiln_service.config.models import ModelSettings
    from warmkiln_service.config.recipe import Recipe
    from warmkiln_service.engines.build.launcher import BuildLauncher
    from warmkiln_service.engines.keys.keyed import environment_fields
    from warmkiln_service.engines.keys.spec import spec_for
    from warmkiln_service.engines.loading.verification import example_inputs
    from warmkiln_service.models.sources.weight_store import open_weight_store
    from warmkiln_service.pipeline.job import RequestShape
    from warmkiln_service.pipeline.loading.loader import Loader
    from warmkiln_service.pipeline.shape import Shape
    from warmkiln_service.pipeline.tracing.shape_trace import trace_shapes
    from warmkiln_service.rewrites import EXACT
    from warmkiln_service.system.scratch import Scratch

    device = torch.device("cpu")
    with open_weight_store(given.data_dir) as weight_store:
        model = Loader(weight_store, device).model("bench", ModelSettings(source=given.model))
    shape = Shape(model.defaults.width, model.defaults.height, 1, True, 77)
    call = next(
        each
        for each in trace_shapes(RequestShape(model, shape))
        if each.component.name == "denoiser"
    )
    backend, slots = InductorBackend(device), asyncio.Semaphore(given.builds)

    async def build(name: str, recipe: Recipe):
        spec = spec_for(call, recipe, environment_fields(backend.name, {}))
        folder, inputs = scratch.new_folder(), dict(example_inputs(spec))
        async with slots:
            print(f"building {name}", flush=True)
            await BuildLauncher({backend.name: backend}, scratch, 3600).build(spec, folder)
        engine = backend.bind(backend.load(folder), call.part.weights)

        def step() -> float:
            started = time.perf_counter()
            inputs.update({k: v for k, v in engine(inputs).items() if k.startswith(MEMO)})
            return time.perf_counter() - started

        print(f"{name}: {Choices.read(folder).rewrites}", flush=True)
        return step

    recipes = {f"without {name}": Recipe(disabled_rewrites=(name,)) for name in EXACT}
    recipes |= {f"with {name}": Recipe(quantization=name) for name in given.int8}
    with closing(Scratch(given.data_dir)) as scratch:
        builds = build("with every rewrite", Recipe()), *map(build, recipes, recipes.values())
        full, *others = await asyncio.gather(*builds)
    steps = dict(zip(recipes, others, strict=True))
    for step in (full, *steps.values()):
        step()
    ratios, fulls = {name: [] for name in steps}, [full()]
    for _ in range(given.rounds):
        for name, step in steps.items():
            seconds = step()
            fulls.append(full())
            ratios[name].append(100 * (seconds / statistics.mean(fulls[-2:]) - 1))
    print(f"a step with every rewrite: {statistics.median(fulls):.2f} s")
    for name, each in ratios.items():
        spread = f"{statistics.median(each):+.0f}% ({min(each):+.0f} to {max(each):+.0f})"
        print(f"{name}: {spread}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:sd15")
    parser.add_argument("--int8", nargs="*", default=["int8_dynamic"], help="methods to time too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--builds", type=int, default=2, help="how many run at once")
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    quiet_libraries()
    ask_for_huge_pages()
    keep_freed_memory()
    asyncio.run(measure(parser.parse_args()))
