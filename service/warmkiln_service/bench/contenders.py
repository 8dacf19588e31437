"""The contenders. Each turn starts a process, warms it, times one image, and ends it."""

import base64
import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from warmkiln import Client, EngineOutcome
from warmkiln.errors import FailedPreconditionError
from warmkiln_service.bench.trial import (
    WARM_UP_PROMPT,
    WARM_UP_STEPS,
    Measurement,
    Trial,
    peak_rss_bytes,
)
from warmkiln_service.processes import ServerProcess

_SAMPLE_SECONDS = 0.2


def diffusers_eager(trial: Trial) -> Measurement:
    started = time.monotonic()
    peer = subprocess.run(
        [sys.executable, "-P", "-m", "warmkiln_service.bench.peer_process"],
        input=json.dumps(asdict(trial)),
        capture_output=True,
        text=True,
        check=False,
    )
    if peer.returncode:
        last = peer.stderr.strip().rpartition("\n")[2]
        raise FailedPreconditionError(f"diffusers failed with status {peer.returncode}: {last}")
    result = json.loads(peer.stdout.splitlines()[-1])
    png = base64.b64decode(result["png"])
    return Measurement(
        result["seconds"], result["ready_at"] - started, result["peak_rss_bytes"], png
    )


@dataclass(frozen=True)
class Warmkiln:
    source: str
    data_dir: Path
    cache: str
    log: Path

    @contextmanager
    def replica(self) -> Iterator[tuple[Client, int]]:
        command = "serve", f"--model=bench={self.source}", "--cache", self.cache, "--device=cpu"
        with ServerProcess(command, self.data_dir, self.log) as server:
            with Client(server.address) as kiln:
                yield kiln, server.process.pid

    def __call__(self, trial: Trial) -> Measurement:
        started = time.monotonic()
        with self.replica() as (kiln, pid):
            loaded = time.monotonic()
            uses = kiln.compile([(trial.width, trial.height)])
            ready = time.monotonic()
            if {use.outcome for use in uses} != {EngineOutcome.ENGINE_OUTCOME_FETCHED}:
                raise FailedPreconditionError("the replica did not get its engines from the cache")

            def draw(prompt: str, steps: int) -> bytes:
                return kiln.generate(
                    prompt,
                    width=trial.width,
                    height=trial.height,
                    steps=steps,
                    guidance_scale=trial.guidance_scale,
                    seed=trial.seed,
                    miss_policy="fail",
                ).files[0]

            draw(WARM_UP_PROMPT, WARM_UP_STEPS)
            asked = time.perf_counter()
            png = draw(trial.prompt, trial.steps)
            seconds = time.perf_counter() - asked
            return Measurement(seconds, ready - started, peak_rss_bytes(pid), png, ready - loaded)


@contextmanager
def memory_of_children(pid: int) -> Iterator[list[int]]:
    """Samples the resident bytes of all that a process has started: a build and its compilers."""
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            with suppress(psutil.NoSuchProcess):  # one ended as it was read; take the next sample
                children = psutil.Process(pid).children(recursive=True)
                samples.append(sum(child.memory_info().rss for child in children))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()
