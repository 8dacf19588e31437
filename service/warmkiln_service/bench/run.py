"""A whole benchmark run: a cold start for each contender, then rounds in which they take turns."""

import statistics
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError, WarmkilnError
from warmkiln.v1.inference_pb2 import GenerateRequest
from warmkiln_service.backends import EAGER
from warmkiln_service.bench.contenders import Contender, Peer, Servers, Warmkiln
from warmkiln_service.bench.matmul import library_rates, matmul_gflops
from warmkiln_service.bench.measures import psnr
from warmkiln_service.bench.peers import RUNTIMES
from warmkiln_service.bench.timing import used_device_bytes
from warmkiln_service.bench.trial import Measurement, Trial
from warmkiln_service.config.recipe import Precision
from warmkiln_service.engines.hardware import fast_precisions
from warmkiln_service.models.weights import CPU
from warmkiln_service.pipeline.families import FAMILIES
from warmkiln_service.system.packages import version_of
from warmkiln_service.system.processes import ServerProcess

DEEP_CACHE_INTERVAL = 3
_PACKAGES = (
    "warmkiln",
    "torch",
    "diffusers",
    "openvino",
    "onnxruntime",
    "nncf",
    "stable-diffusion-cpp-python",
)
_REQUIRED = 2  # the reference, and ours beside it: with either missing there is nothing to say


@dataclass(frozen=True)
class Benchmark:
    source: str
    data_dir: Path
    size: tuple[int, int] | None
    steps: int
    rounds: int
    skip: Collection[str]
    cache: str | None  # None starts an empty one
    announce: Callable[[str, int], None]  # gets what starts now, and how many tasks there are
    backends: Sequence[str] = ()  # ours beside inductor
    device: str = "auto"

    def run(self) -> dict[str, Any]:
        with ExitStack() as stack:
            # Peers export gigabytes, and the system's temporary folder may be held in memory.
            self.data_dir.mkdir(parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(prefix="bench-", dir=self.data_dir)
            scratch = Path(stack.enter_context(folder))
            log = scratch / "log"
            command = ("cache", "serve")
            cache = self.cache or stack.enter_context(ServerProcess(command, scratch, log)).address
            servers = Servers(self.source, self.data_dir, cache, log, self.device)
            trial, hardware, precision = self._survey(servers)
            precisions = self._precisions(precision, trial)
            rates = {p: library_rates(p, trial.threads) for p in precisions if not trial.on_gpu}
            rows, absent = self._race(trial, self._field(servers, scratch, precisions, trial))
        return {
            "format_version": 2,
            "hardware": hardware | {"matmul_gflops": rates},
            "versions": {name: found for name in _PACKAGES if (found := version_of(name))},
            "model": self.source,
            "width": trial.width,
            "height": trial.height,
            "steps": trial.steps,
            "guidance_scale": trial.guidance_scale,
            "rows": rows,
            "absent": absent,
        }

    def _survey(self, servers: Servers) -> tuple[Trial, dict[str, Any], str]:
        """With the precision that `auto` gives the denoiser."""
        self.announce(f"loading {self.source}", 1)
        with servers.replica() as (kiln, _):
            model = kiln.list_models()[0]
            if model.min_frames:
                raise InvalidArgumentError(
                    "it times pictures, and this model makes videos: give an image model",
                    field="model",
                )
            server = kiln.server_info()
            defaults = model.defaults
            width, height = self.size or (defaults.width, defaults.height)
            # Have the server refuse a bad size or step count now, before minutes of building.
            example = GenerateRequest(width=width, height=height, steps=self.steps)
            kiln.compile_dry_run(requests=[example])
        hardware = {field.name: value for field, value in server.hardware.ListFields()}
        is_transformer = model.family in FAMILIES and bool(FAMILIES[model.family].denoiser.blocks)
        trial = Trial(
            source=self.source,
            data_dir=str(self.data_dir),
            width=width,
            height=height,
            steps=self.steps,
            guidance_scale=defaults.guidance_scale,
            threads=server.hardware.threads,
            device=server.hardware.device,
            is_transformer=is_transformer,
        )
        return replace(trial, family=model.family), hardware, server.precision

    def _precisions(self, auto: str, trial: Trial) -> list[Precision]:
        if trial.on_gpu:
            return [cast(Precision, auto)]
        return [each for each in fast_precisions(CPU)[::-1] if each not in self.skip]

    def _field(
        self, servers: Servers, scratch: Path, precisions: Sequence[str], trial: Trial
    ) -> list[Contender]:
        on_gpu = trial.on_gpu
        has_a_choice = not on_gpu and len(fast_precisions(CPU)) > 1
        runtimes = (each for each in RUNTIMES if each.has_gpu or not on_gpu)
        runtimes = (
            each
            for each in runtimes
            if (each.has_transformers if trial.is_transformer else each.has_unets)
        )
        reference, *others = (each for each in runtimes if each.flag not in self.skip)
        field: list[Contender] = []
        for precision in precisions:
            field += [
                Peer(reference, precision, scratch),
                Warmkiln(servers, precision, is_default=not has_a_choice),
            ]
            able = (each for each in others if each.has_bf16 or precision == "fp32")
            field += [Peer(runtime, precision, scratch) for runtime in able]
        if has_a_choice:
            field.append(Warmkiln(servers, "auto", is_default=True))
        ours = (Warmkiln(servers, precisions[0], backend=name) for name in self.backends)
        field += dict.fromkeys(ours)
        lossy = Warmkiln(servers, precisions[-1], DEEP_CACHE_INTERVAL)
        optional = {"miss": Warmkiln(servers, precisions[-1], backend=EAGER)}
        if trial.is_transformer:
            optional["int8"] = Warmkiln(servers, precisions[-1], quantization="int8_dynamic")
        else:
            optional["deep-cache"] = lossy
            optional |= {} if on_gpu else {"int8": replace(lossy, quantization="int8_dynamic")}
        return field + [each for flag, each in optional.items() if flag not in self.skip]

    def _race(
        self, trial: Trial, field: list[Contender]
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        tasks = 1 + len(field) * (1 + self.rounds)
        absent = []
        cold: dict[Contender, dict[str, Any]] = {}
        turns: dict[Contender, list[Measurement]] = {each: [] for each in field}
        for number in range(self.rounds + 1):
            # A new prompt each round, so that no cache can answer.
            turn = replace(trial, prompt=f"a red circle {number}", seed=number)
            for contender in list(turns)[:: -1 if number and number % 2 == 0 else 1]:
                name = "{name} at {precision}".format(**contender.label())
                stage = f"round {number} of {self.rounds}" if number else "cold start"
                self.announce(f"{stage}: {name}", tasks)
                try:
                    if number:
                        rate = matmul_gflops()
                        idle = used_device_bytes(turn)
                        measured = contender.take_turn(turn)
                        if "peak_device_bytes" in measured.details:
                            measured.details["peak_device_bytes"] -= idle
                        turns[contender].append(replace(measured, matmul_gflops=rate))
                    else:
                        cold[contender] = contender.start_cold(turn)
                except WarmkilnError as error:
                    if contender in field[:_REQUIRED]:
                        raise FailedPreconditionError(f"{name}: {error}") from error
                    absent.append(contender.label() | {"reason": str(error)})
                    del turns[contender]
        rows = [c.label() | _row(turns[c], turns[field[0]]) | cold[c] for c in turns]
        return sorted(rows, key=lambda row: row["name"].startswith("warmkiln")), absent


def _row(rounds: Sequence[Measurement], reference: Sequence[Measurement]) -> dict[str, Any]:
    row = {
        "seconds_per_image": statistics.median(each.seconds for each in rounds),
        "seconds_by_round": [each.seconds for each in rounds],
        "matmul_gflops_by_round": [each.matmul_gflops for each in rounds],
        "ready_seconds": statistics.median(each.ready_seconds for each in rounds),
        "peak_rss_bytes": max(each.peak_rss_bytes for each in rounds),
        "psnr": min(psnr(a.png, b.png) for a, b in zip(rounds, reference, strict=True)),
    }
    for name in rounds[0].details:
        summary = statistics.median if name.endswith(("_seconds", "_share")) else max
        row[name] = summary([each.details[name] for each in rounds])
    return row
