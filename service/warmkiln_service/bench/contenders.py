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
from typing import Any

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


@dataclass(frozen=True)
class DiffusersEager:
    channels_last: list[str]  # the modules that run in that layout

    @staticmethod
    def at_its_best(trial: Trial) -> "DiffusersEager":
        return DiffusersEager(_run_peer(trial, None)["channels_last"])

    def __call__(self, trial: Trial) -> Measurement:
        started = time.monotonic()
        result = _run_peer(trial, self.channels_last)
        ready_seconds, png = result["ready_at"] - started, base64.b64decode(result["png"])
        return Measurement(result["seconds"], ready_seconds, result["peak_rss_bytes"], png)


def _run_peer(trial: Trial, channels_last: list[str] | None) -> Any:
    peer = subprocess.run(
        [sys.executable, "-P", "-m", "warmkiln_service.bench.peer_process"],
        input=json.dumps({"trial": asdict(trial), "channels_last": channels_last}),
        capture_output=True,
        text=True,
        check=False,
    )
    if peer.returncode:
        last = peer.stderr.strip().rpartition("\n")[2]
        raise FailedPreconditionError(f"diffusers failed with status {peer.returncode}: {last}")
    return json.loads(peer.stdout.splitlines()[-1])


@dataclass(frozen=True)
class Warmkiln:
    source: str
    data_dir: Path
    cache: str
    log: Path

    @contextmanager
    def replica(self) -> Iterator[tuple[Client, int]]:
        command = "serve", f"--model=bench={self.source}", "--cache", self.cache, "--device=cpu"
        server = ServerProcess(command, self.data_dir, self.log)
        with server, Client(server.address) as kiln:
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
