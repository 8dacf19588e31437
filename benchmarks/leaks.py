"""A replica's threads, open files and memory over many requests. It fails unless they are flat.

Every request has another LoRA scale. They go to a model for each way of offloading, and to more
checkpoints than may be open. Run it as `python -m benchmarks.leaks`.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from tests.support import loras
from tests.support.checkpoints import WEIGHTS, edit_weights, write_tiny_sd2
from tests.support.pictures import diffusers_pipeline, outcomes
from tests.support.transformer_zoo import TransformerZoo
from tests.support.zoo import seeded
from warmkiln import Client
from warmkiln_service.bench import memory
from warmkiln_service.system.processes import ServerProcess
from warmkiln_service.system.quiet import quiet_libraries

CHECKPOINTS, MOST_OPEN, LORAS, CALLERS = 5, 2, 3, 2
ROUND = 20  # requests, after which one checkpoint gives way to the next
TRANSFORMER = "krea2-turbo"
SMALL = {"width": 32, "height": 32, "steps": 1, "guidance_scale": 0}
OFFLOADS = {
    "none": 'offload = "none"',
    "model": 'offload = "model"',
    "group": 'offload = "group", group_size = "200kB"',
    "sequential": 'offload = "sequential"',
    "balanced": 'offload = "balanced"',
}
# How far each may pass its peak in the first tenth. A pool adds a thread when all of its are busy.
SLACK = {"threads": 4, "open_files": 4, "mapped_files": 16, "memory_mb": 25}


def write_files(home: Path) -> Path:
    """Gives the config file."""
    unet, zoo = write_tiny_sd2(home / "unet"), TransformerZoo(home)
    zoo.pipeline(TRANSFORMER)
    for number in range(LORAS):
        with seeded(number):
            tensors = loras.in_peft_style(loras.train(diffusers_pipeline(unet)))
        loras.save(tensors, home / "loras" / f"{number}.safetensors")
    for number in range(CHECKPOINTS):
        edit_weights(
            write_tiny_sd2(home / "checkpoints" / f"mix-{number}") / "unet" / WEIGHTS,
            lambda tensors, number=number: tensors["conv_out.bias"].add_(number + 1),
        )
    lines = [
        'model_dir = "./checkpoints"\nlora_dir = "./loras"\ncomponents = ["denoiser"]',
        f'max_open_checkpoints = {MOST_OPEN}\nwarm_from_traffic = 0\ndevice = "cpu"',
        'precision = "fp32"\n[models]',
        *(f'{name} = {{source = "./unet", {how}}}' for name, how in OFFLOADS.items()),
        f'blocks = {{source = "./{TRANSFORMER}", offload = "group", group_size = "20kB"}}',
    ]
    (config := home / "warmkiln.toml").write_text("\n".join(lines))
    return config


def requests_of(number: int, chance: random.Random) -> Iterator[dict[str, Any]]:
    """One round. The last round's checkpoint is still open, and its own is not."""
    models = [*OFFLOADS, "group", "blocks", "blocks"]
    models += (f"mix-{each % CHECKPOINTS}" for each in (number - 1, number))
    for model in chance.sample(models * (ROUND // len(models)), ROUND):
        name = TRANSFORMER if model == "blocks" else str(chance.randrange(LORAS))
        lora = {"name": name, "scale": chance.uniform(0.1, 1)}
        yield SMALL | {"model": model, "prompt": "a circle", "loras": [lora]}


def sample(server: psutil.Process) -> dict[str, int]:
    mapped = {each.path for each in server.memory_maps() if each.path.startswith("/")}
    return {
        "threads": server.num_threads(),
        "open_files": server.num_fds(),
        "mapped_files": len(mapped),
        "memory_mb": memory.counter(server.pid, "RssAnon") // 10**6,
    }


def measure(kiln: Client, server: psutil.Process, count: int) -> dict[str, Any]:
    chance, samples, ran = random.Random(0), [], Counter[str]()
    examples = {each["model"]: each for each in requests_of(0, chance)}
    for name in ("none", "blocks"):  # the others share the first one's plan
        kiln.compile(requests=[examples[name]], model=name)
    started, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
    with ThreadPoolExecutor(CALLERS) as callers:
        for number in range(count // ROUND):
            for result in callers.map(lambda e: kiln.generate(**e), requests_of(number, chance)):
                ran.update(outcomes(result.engines))
            samples.append(sample(server))
    each = len(samples) // 10
    tenths = [samples[at * each : (at + 1) * each] for at in range(10)]
    return {
        "requests": count,
        "seconds": round(time.perf_counter() - started),
        "server_cpu_seconds": round(sum(server.cpu_times()[:2]) - cpu),
        "denoisers": dict(ran),
        "peak_of_each_tenth": {n: [max(s[n] for s in tenth) for tenth in tenths] for n in SLACK},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--data-dir", type=Path, help="to keep the plans (default: a new one)")
    given = parser.parse_args()
    if given.requests <= 0 or given.requests % (10 * ROUND):
        parser.error(f"--requests must be a multiple of {10 * ROUND}")
    quiet_libraries()
    with tempfile.TemporaryDirectory() as folder:
        command = ["serve", f"--config={write_files(home := Path(folder))}"]
        with (
            ServerProcess(command, given.data_dir or home / "data", home / "log") as server,
            Client(server.address, retries=0) as kiln,
        ):
            found = measure(kiln, psutil.Process(server.process.pid), given.requests)
    peaks = found["peak_of_each_tenth"]
    grew = [name for name, each in peaks.items() if max(each) > each[0] + SLACK[name]]
    print(json.dumps(found | {"grew": grew}))
    if grew:
        sys.exit(f"not flat: {', '.join(grew)}")


if __name__ == "__main__":
    main()
