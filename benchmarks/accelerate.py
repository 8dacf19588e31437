"""`random:klein`'s denoiser in new processes: plain, regional torch.compile, and `accelerate`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from diffusers import Flux2Transformer2DModel

from benchmarks.klein import MODEL, TOKENS, inputs_for

CONTENDERS = "plain", "compile_repeated_blocks", "accelerate"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def peak_bytes() -> int:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) << 10


@torch.no_grad()
def script(name, folder, scratch, precision, side, tokens, steps) -> None:
    """As a user's, which has not yet imported anything of ours."""
    model = Flux2Transformer2DModel.from_pretrained(folder, dtype=DTYPES[precision])
    inputs = inputs_for(int(side), DTYPES[precision], int(tokens))
    for each in model.parameters():  # or the first step would read a mapped file
        each.sum()
    Path("/proc/self/clear_refs").write_text("5")  # loading's peak would hide all else
    started = time.perf_counter()
    if name == "compile_repeated_blocks":
        model.compile_repeated_blocks(fullgraph=True)
    elif name == "accelerate":
        import warmkiln

        handle = warmkiln.accelerate(model, wait=True, data_dir=Path(scratch, "data"))
    seconds, outcomes = [], []
    for _ in range(int(steps)):
        output = model(**inputs).sample
        seconds.append(time.perf_counter() - started)
        if name == "accelerate":
            outcomes += [warmkiln.EngineOutcome.Name(each.outcome) for each in handle.engines]
        started = time.perf_counter()
    torch.save(output.float(), Path(scratch, f"{name}.pt"))
    print(json.dumps({"seconds": seconds, "peak_bytes": peak_bytes(), "outcomes": outcomes}))


def in_a_new_process(name: str, folder: Path, scratch: str, given, steps: int) -> dict:
    arguments = name, folder, scratch, given.precision, given.side, given.tokens, steps
    code = "import sys; from benchmarks.accelerate import script; script(*sys.argv[1:])"
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor"}
    printed = subprocess.check_output(
        [sys.executable, "-c", code, *map(str, arguments)], env=variables
    )
    print(name, run := json.loads(printed), file=sys.stderr, flush=True)
    return run


def summary(runs: list[dict]) -> dict:
    """The overhead is what a process's first step takes beyond its later ones."""
    overheads = [each["seconds"][0] - statistics.mean(each["seconds"][1:]) for each in runs]
    return {
        "overhead_seconds": statistics.median(overheads),
        "step_seconds": statistics.median(s for each in runs for s in each["seconds"][1:]),
        "peak_bytes": max(each["peak_bytes"] for each in runs),
        "runs": runs,
    }


def main() -> None:
    from warmkiln_service.config.settings import Settings
    from warmkiln_service.models.sources.weight_store import open_weight_store
    from warmkiln_service.pipeline.loading.loader import Loader

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=TOKENS, help="of the text")
    parser.add_argument("--precision", default="fp32", choices=DTYPES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    given = parser.parse_args()
    given.data_dir.mkdir(parents=True, exist_ok=True)
    with open_weight_store(given.data_dir) as store:
        folder = Loader(store, torch.device("cpu")).locate(MODEL).path / "transformer"
    with tempfile.TemporaryDirectory(dir=given.data_dir) as scratch:
        cold = {name: in_a_new_process(name, folder, scratch, given, 1) for name in CONTENDERS[1:]}
        runs = {name: [] for name in CONTENDERS}
        for number in range(given.rounds):
            for name in CONTENDERS[:: -1 if number % 2 else 1]:
                runs[name].append(in_a_new_process(name, folder, scratch, given, 3))
        outputs = {name: torch.load(Path(scratch, f"{name}.pt")) for name in CONTENDERS}
    assert all(each["outcomes"][0] == "ENGINE_OUTCOME_FETCHED" for each in runs["accelerate"])
    results = {"model": MODEL, "side": given.side, "tokens": given.tokens}
    results |= {"precision": given.precision, "cold": cold}
    for name, output in outputs.items():
        difference = (output - outputs["plain"]).norm() / outputs["plain"].norm()
        results[name] = {"difference": float(difference), **summary(runs[name])}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
