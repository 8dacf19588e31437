"""A replica's memory while it is sent many huge images at once, and afterwards."""

import argparse
import io
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image

from warmkiln import Client
from warmkiln.transport import LIVENESS
from warmkiln_service.bench import memory
from warmkiln_service.system.processes import ServerProcess

KINDS = {
    "RGBA PNG": ("RGBA", "png", {}),
    "JPEG": ("RGB", "jpeg", {"quality": 90}),
    "progressive JPEG": ("RGB", "jpeg", {"progressive": True, "subsampling": 0}),
    "16-bit PNG": ("I;16", "png", {}),
    "WebP": ("RGBA", "webp", {"method": 0}),
}


def image_file(kind: str, side: int) -> bytes:
    mode, name, options = KINDS[kind]
    noise = np.random.default_rng(0).integers(0, 256, (side // 20, side // 20, 4), np.uint8)
    smooth = Image.Resampling.BICUBIC if name == "jpeg" else Image.Resampling.NEAREST
    small = Image.fromarray(noise)
    small = small.convert("L").convert(mode) if mode == "I;16" else small.convert(mode)
    small.resize((side, side), smooth).save(file := io.BytesIO(), name, **options)
    return file.getvalue()


def measure(kind: str, callers: int, side: int, home: Path) -> dict:
    small, large = image_file(kind, 200), image_file(kind, side)
    command = "serve", "--backend=eager", "--device=cpu", "--memory-budget=2GB"
    with (
        ServerProcess(command, home, home / "log") as server,
        Client(server.address) as kiln,
        grpc.insecure_channel(server.address) as channel,
        ThreadPoolExecutor(callers) as threads,
    ):

        def burst(file: bytes) -> None:
            options = {"init_image": file, "width": 128, "height": 128, "steps": 2}
            list(threads.map(lambda _: kiln.generate("a red circle", **options), range(callers)))

        def idle() -> int:
            time.sleep(3)
            return memory.counter(server.process.pid, "VmRSS")

        def probe_milliseconds() -> int:
            started = time.monotonic()
            health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=LIVENESS)
            )
            return round(1000 * (time.monotonic() - started))

        burst(small)
        before, started = idle(), time.monotonic()
        with memory.watch(probe_milliseconds) as probes:
            burst(large)
        seconds, peak = time.monotonic() - started, memory.counter(server.process.pid, "VmHWM")
        return {
            "file_mb": round(len(large) / 1e6, 1),
            "seconds": round(seconds, 1),
            "idle_before_mb": before // 10**6,
            "peak_mb": peak // 10**6,
            "idle_after_mb": idle() // 10**6,
            "slowest_liveness_ms": max(probes),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--callers", type=int, default=16)
    parser.add_argument("--side", type=int, default=8000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in given.kinds:
            print(
                name, json.dumps(measure(name, given.callers, given.side, Path(folder))), flush=True
            )
