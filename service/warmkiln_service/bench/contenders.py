"""The contenders. Each turn starts a process, warms it, times whole images, and ends it."""

import base64
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from warmkiln import Client, EngineOutcome
from warmkiln.calls import Generation
from warmkiln.errors import FailedPreconditionError
from warmkiln.v1.inference_pb2 import GenerateRequest
from warmkiln_service.backends import EAGER
from warmkiln_service.bench import memory, peers
from warmkiln_service.bench.timing import time_images
from warmkiln_service.bench.trial import WARM_UP_PROMPT, WARM_UP_STEPS, Drawn, Measurement, Trial
from warmkiln_service.pipeline.families import FAMILIES
from warmkiln_service.system.processes import ServerProcess


class Contender(Protocol):
    def label(self) -> dict[str, Any]:
        """Its row's name, its precision, and whether it is lossy."""

    def start_cold(self, trial: Trial) -> dict[str, Any]:
        """Fill its cache, and return what that showed."""

    def take_turn(self, trial: Trial) -> Measurement: ...


@dataclass(frozen=True)
class Peer:
    runtime: peers.Runtime
    precision: str
    scratch: Path

    def label(self) -> dict[str, Any]:
        return {
            "name": self.runtime.name,
            "precision": self.precision,
            "lossy": self.runtime.is_lossy,
        }

    def start_cold(self, trial: Trial) -> dict[str, Any]:
        if missing := self.runtime.missing():
            raise FailedPreconditionError(
                f"not installed ({', '.join(missing)}): {self.runtime.install}"
            )
        return {"cold_ready_seconds": self._run(trial, first_start=True)["ready_seconds"]}

    def take_turn(self, trial: Trial) -> Measurement:
        result = self._run(trial, first_start=False)
        png = base64.b64decode(result["png"])
        details = {"settings": result["settings"]}
        details |= result["figures"]
        return Measurement(
            details.pop("seconds"), result["ready_seconds"], result["peak_rss_bytes"], png, details
        )

    def _run(self, trial: Trial, first_start: bool) -> Any:
        folder = self.scratch / f"{self.runtime.flag}-{self.precision}"
        folder.mkdir(exist_ok=True)
        task = {
            "module": self.runtime.module,
            "precision": self.precision,
            "folder": str(folder),
            "is_lossy": self.runtime.is_lossy,
            "first_start": first_start,
            "trial": asdict(trial),
        }
        started = time.monotonic()
        peer = subprocess.run(
            [sys.executable, "-P", "-m", peers.__name__],
            input=json.dumps(task),
            capture_output=True,
            text=True,
            check=False,
        )
        if peer.returncode:
            last = peer.stderr.strip().rpartition("\n")[2]
            cause = "perhaps for lack of memory" if peer.returncode == -9 else last
            raise FailedPreconditionError(f"it failed with status {peer.returncode}: {cause}")
        result = json.loads(peer.stdout.splitlines()[-1])
        return result | {"ready_seconds": result["ready_at"] - started}


@dataclass(frozen=True)
class Servers:
    """Starts replicas that have one model and share one cache."""

    source: str
    data_dir: Path
    cache: str
    log: Path
    device: str

    @contextmanager
    def replica(self, *flags: str) -> Iterator[tuple[Client, int]]:
        command = "serve", f"--model=bench={self.source}", "--cache", self.cache
        flags = "--max-running-jobs=0", *flags  # its data directory may be a real replica's
        # Each turn fetches, as a new replica would.
        flags = "--no-local-copy", "--warm-from-traffic=0", f"--device={self.device}", *flags
        server = ServerProcess((*command, *flags), self.data_dir, self.log)
        with server, Client(server.address) as kiln:
            yield kiln, server.process.pid


@dataclass(frozen=True)
class Warmkiln:
    servers: Servers
    precision: str
    deep_cache_interval: int = 0
    quantization: str = ""
    backend: str = "inductor"
    is_default: bool = False  # a server with no settings runs as this does

    def label(self) -> dict[str, Any]:
        lossy = [f"DeepCache {self.deep_cache_interval}"] if self.deep_cache_interval else []
        lossy += [self.quantization] if self.quantization else []
        path = "on a miss" if self.backend == EAGER else self.backend
        path = "by default" if self.is_default else path
        name = " + ".join([f"warmkiln {path}", *lossy])
        return {"name": name, "precision": self.precision, "lossy": bool(lossy)}

    def start_cold(self, trial: Trial) -> dict[str, Any]:
        started = time.monotonic()
        with self._replica(trial) as (kiln, pid):
            loaded = time.monotonic()
            with memory.watch(lambda: memory.of_children(pid)) as samples:
                uses = self._compile(kiln, trial)
            built = time.monotonic()
            self._draw(kiln, trial, WARM_UP_PROMPT, WARM_UP_STEPS)
            ready = time.monotonic()
            engines = kiln.list_engines()
        found: dict[str, Any] = {
            "plan_bytes": {_name(each): each.plan_bytes for each in engines},
            "backends": {_name(use): use.backend for use in uses},
            "precisions": {_name(use): use.precision for use in uses},
            "rewrites": {_name(use): dict(sorted(use.rewrites.items())) for use in uses},
        }
        # Rows share some engines, and only the first to need them starts cold.
        if {use.outcome for use in uses} == {EngineOutcome.ENGINE_OUTCOME_BUILT}:
            found["cold_ready_seconds"] = ready - started
            found["cold_engine_ready_seconds"] = built - loaded
            found["build_peak_rss_bytes"] = max(samples)
        return found

    def take_turn(self, trial: Trial) -> Measurement:
        started = time.monotonic()
        with (
            self._replica(trial) as (kiln, pid),
            memory.watch(lambda: memory.counter(pid, "RssAnon")) as anonymous,
        ):
            loaded = time.monotonic()
            uses = self._compile(kiln, trial)
            fetched = time.monotonic()
            outcomes = {use.outcome for use in uses}
            if self.backend != EAGER and outcomes != {EngineOutcome.ENGINE_OUTCOME_FETCHED}:
                raise FailedPreconditionError("the replica did not get its engines from the cache")
            self._draw(kiln, trial, WARM_UP_PROMPT, WARM_UP_STEPS)
            ready = time.monotonic()
            stages = []

            def draw_file(prompt: str) -> Drawn:
                result = self._draw(kiln, trial, prompt, trial.steps)
                stages.append(result.timings)
                return Drawn(result.files[0], result.timings.image_encoding_seconds)

            png, figures = time_images(draw_file, trial)
            peak = memory.counter(pid, "VmHWM")
        details = figures | {
            "cached_engine_ready_seconds": fetched - loaded,
            "text_seconds": stages[-1].text_seconds,
            "loading_seconds": stages[-1].model_load_seconds + stages[-1].offload_seconds,
            "denoise_seconds": stages[-1].denoise_seconds,
            "decode_seconds": stages[-1].decode_seconds,
            "peak_anonymous_bytes": max(anonymous),
        }
        return Measurement(details.pop("seconds"), ready - started, peak, png, details)

    def _replica(self, trial: Trial) -> Any:
        # On a GPU that is the denoiser's, and `auto` may give the VAE another.
        flags = [f"--precision={'auto' if trial.on_gpu else self.precision}"]
        flags.append(f"--threads={trial.threads}")
        flags.append(f"--backend={self.backend}")
        if self.quantization:
            has_chat = trial.family in FAMILIES and FAMILIES[trial.family].chat
            rounded = ("denoiser", "text_encoder") if has_chat else ("denoiser",)
            flags.append(
                f"--quantize={','.join(f'{name}={self.quantization}' for name in rounded)}"
            )
        return self.servers.replica(*flags)

    def _compile(self, kiln: Client, trial: Trial) -> list[Any]:
        example = GenerateRequest(
            width=trial.width, height=trial.height, deep_cache_interval=self.deep_cache_interval
        )
        return kiln.compile(requests=[example])

    def _draw(self, kiln: Client, trial: Trial, prompt: str, steps: int) -> Generation:
        return kiln.generate(
            prompt,
            width=trial.width,
            height=trial.height,
            steps=steps,
            guidance_scale=trial.guidance_scale,
            seed=trial.seed,
            deep_cache_interval=self.deep_cache_interval,
            miss_policy="fail",
        )


def _name(engine: Any) -> str:
    return "shallow step" if engine.shape.deep_cache else str(engine.component)
