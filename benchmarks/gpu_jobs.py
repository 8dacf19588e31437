"""The jobs of `gpu_report`, each in a process of its own. They tell it things in marked lines."""

import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

MARK = "gpu-report: "


def tell(**event: object) -> None:
    print(f"\n{MARK}{json.dumps(event)}", flush=True)


def wait_for_a_turn() -> None:
    """When this returns, every other job is paused."""
    tell(ready=True)
    sys.stdin.readline()


def machine() -> None:
    import torch

    assert torch.cuda.is_available(), "torch sees no GPU"
    found = torch.cuda.get_device_properties(0)
    name, generation = found.name, f"sm_{found.major}{found.minor}"
    memory = torch.cuda.mem_get_info()[0]
    tell(found={"gpu": name, "sm": generation, "free_bytes": memory, "torch": torch.__version__})


def doctor() -> None:
    found = json.loads(
        subprocess.check_output([sys.executable, "-m", "warmkiln", "doctor", "--json"])
    )
    tell(found=found)
    (inductor,) = (each for each in found["backends"] if each["name"] == "inductor")
    assert inductor["can_build"], inductor["reason"]


def tests(*arguments: str) -> None:
    import pytest

    class Teller:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if report.failed:
                tell(failed={report.nodeid: report.longreprtext[-1500:]})
            if report.when == "call" or not report.passed:
                tell(count=report.outcome)

    sys.exit(pytest.main(["-m", "gpu", "--tb=short", *arguments], [Teller()]))


def write(source: str, data_dir: str) -> None:
    command = "fetch", f"--model=timed={source}", f"--data-dir={data_dir}"
    subprocess.run([sys.executable, "-m", "warmkiln", *command], check=True)


def _trial(listed: str):
    from warmkiln_service.bench.trial import Trial

    return replace(Trial(**json.loads(listed)), prompt="a red circle")


def ours(listed: str, folder: str) -> None:
    from warmkiln import Client
    from warmkiln_service.bench.timing import time_images
    from warmkiln_service.bench.trial import Drawn
    from warmkiln_service.system.processes import ServerProcess

    trial, log, started = _trial(listed), Path(folder, "log"), time.monotonic()
    request = {
        name: getattr(trial, name) for name in ("width", "height", "steps", "guidance_scale")
    }
    with ServerProcess(["cache", "serve"], Path(folder), log) as cache:
        command = "serve", f"--model=timed={trial.source}", "--device=cuda", "--max-builds=4"
        command += f"--cache={cache.address}", "--no-local-copy"
        with ServerProcess(command, Path(trial.data_dir), log) as server:
            kiln = Client(server.address)
            uses = kiln.compile(requests=[request])
            rewrites = {use.component: dict(use.rewrites) for use in uses}
            tell(found={"ready_seconds": time.monotonic() - started, "rewrites": rewrites})

            def draw(prompt: str) -> Drawn:
                result = kiln.generate(prompt, **request, seed=trial.seed, miss_policy="fail")
                return Drawn(result.files[0], result.timings.image_encoding_seconds)

            draw("a first picture")
            wait_for_a_turn()
            png, figures = time_images(draw, trial)
            Path(folder, "picture.png").write_bytes(png)
            tell(found={"seconds": figures["seconds"]})


def peer(listed: str, folder: str) -> None:
    import base64

    import torch

    from warmkiln_service.bench.peers import Setup
    from warmkiln_service.bench.peers.turn import take_turn
    from warmkiln_service.engines.hardware import fast_precisions

    trial, started = _trial(listed), time.monotonic()
    has_bf16 = "bf16" in fast_precisions(torch.device(trial.device))
    setup = Setup(trial, "bf16" if trial.is_transformer and has_bf16 else "fp16", Path(folder))
    found = take_turn("compiled", setup, False, wait_for_a_turn)
    Path(folder, "picture.png").write_bytes(base64.b64decode(found["png"]))
    figures = {"ready_seconds": found["ready_at"] - started, "seconds": found["figures"]["seconds"]}
    tell(found=figures)


if __name__ == "__main__":
    from warmkiln_service.system.quiet import quiet_libraries

    quiet_libraries()
    jobs = {each.__name__: each for each in (machine, doctor, tests, write, ours, peer)}
    jobs[sys.argv[1]](*sys.argv[2:])
