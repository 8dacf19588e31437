"""A whole benchmark run: one cold build, then rounds in which the contenders take turns."""

import io
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from warmkiln.v1.inference_pb2 import GenerateRequest
from warmkiln_service.bench.contenders import DiffusersEager, Warmkiln, memory_of_children
from warmkiln_service.bench.trial import Measurement, Trial
from warmkiln_service.processes import ServerProcess

REFERENCE = "diffusers eager"
OURS = "warmkiln inductor"
IDENTICAL_DB = 100.0  # JSON has no infinity


@dataclass(frozen=True)
class Benchmark:
    source: str
    data_dir: Path
    size: tuple[int, int] | None
    steps: int
    rounds: int
    announce: Callable[[str], None]

    def run(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="warmkiln-bench-") as scratch:
            log = Path(scratch, "log")
            with ServerProcess(("cache", "serve"), Path(scratch), log) as cache:
                ours = Warmkiln(self.source, self.data_dir, cache.address, log)
                trial, hardware, cold = self._build(ours)
                self.announce("finding the fastest memory layouts for diffusers")
                eager = DiffusersEager.at_its_best(trial)
                results = self._take_turns(trial, {REFERENCE: eager, OURS: ours})
        rows = {name: _row(name, each, results[REFERENCE]) for name, each in results.items()}
        rows[OURS] |= cold
        rows[REFERENCE]["channels_last"] = eager.channels_last
        return {
            "format_version": 1,
            "hardware": hardware,
            "versions": {name: version(name) for name in ("warmkiln", "torch", "diffusers")},
            "model": self.source,
            "width": trial.width,
            "height": trial.height,
            "steps": trial.steps,
            "guidance_scale": trial.guidance_scale,
            "rows": list(rows.values()),
        }

    def _build(self, ours: Warmkiln) -> tuple[Trial, dict[str, Any], dict[str, Any]]:
        self.announce(f"loading {self.source}")
        with ours.replica() as (kiln, pid):
            defaults, machine = kiln.list_models()[0].defaults, kiln.server_info().hardware
            width, height = self.size or (defaults.width, defaults.height)
            # Have the server refuse a bad size or step count now, before minutes of building.
            example = GenerateRequest(width=width, height=height, steps=self.steps)
            self.announce("building engines into an empty cache")
            started = time.monotonic()
            with memory_of_children(pid) as samples:
                kiln.compile(requests=[example])
            seconds, engines = time.monotonic() - started, kiln.list_engines()
        cold = {
            "cold_engine_ready_seconds": seconds,
            "build_peak_rss_bytes": max(samples),
            "plan_bytes": {engine.component: engine.plan_bytes for engine in engines},
        }
        hardware = {field.name: value for field, value in machine.ListFields()}
        guidance = defaults.guidance_scale
        trial = Trial(self.source, str(self.data_dir), width, height, self.steps, guidance, "", 0)
        return trial, hardware, cold

    def _take_turns(
        self, trial: Trial, contenders: dict[str, Callable[[Trial], Measurement]]
    ) -> dict[str, list[Measurement]]:
        results: dict[str, list[Measurement]] = {name: [] for name in contenders}
        for number in range(1, self.rounds + 1):
            # A new prompt each round, so that no cache can answer.
            turn = replace(trial, prompt=f"a red circle {number}", seed=number)
            for name in list(contenders)[:: 1 if number % 2 else -1]:
                self.announce(f"round {number} of {self.rounds}: {name}")
                results[name].append(contenders[name](turn))
        return results


def _row(
    name: str, rounds: Sequence[Measurement], reference: Sequence[Measurement]
) -> dict[str, Any]:
    row = {
        "name": name,
        "precision": "fp32",
        "lossy": False,
        "seconds_per_image": statistics.median(each.seconds for each in rounds),
        "seconds_by_round": [each.seconds for each in rounds],
        "ready_seconds": statistics.median(each.ready_seconds for each in rounds),
        "peak_rss_bytes": max(each.peak_rss_bytes for each in rounds),
        "psnr": min(psnr(a.png, b.png) for a, b in zip(rounds, reference, strict=True)),
    }
    if fetches := [each.engine_ready_seconds for each in rounds if each.engine_ready_seconds]:
        row["cached_engine_ready_seconds"] = statistics.median(fetches)
    return row


def psnr(first: bytes, second: bytes) -> float:
    a, b = (np.asarray(Image.open(io.BytesIO(file)), np.float64) for file in (first, second))
    error = float(np.mean((a - b) ** 2))
    return min(IDENTICAL_DB, 10 * math.log10(255**2 / error)) if error else IDENTICAL_DB
