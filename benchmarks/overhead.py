"""What gRPC, the queue and bookkeeping add to a warm `demo` request."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from warmkiln import Client
from warmkiln_service.system.processes import ServerProcess

WORK = "text_seconds", "denoise_seconds", "decode_seconds", "image_encoding_seconds"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--cache", help="a cache service that may already have the engines")
    given = parser.parse_args()
    command = ["serve", "--device=cpu", *([f"--cache={given.cache}"] if given.cache else [])]
    totals, added = [], []
    with (
        tempfile.TemporaryDirectory() as home,
        ServerProcess(command, Path(home), Path(home, "log")) as server,
        Client(server.address) as kiln,
    ):
        kiln.generate("a red circle", miss_policy="wait")
        for number in range(given.requests):
            started = time.perf_counter()
            result = kiln.generate(f"a red circle {number}", seed=number, miss_policy="fail")
            totals.append(1000 * (time.perf_counter() - started))
            added.append(totals[-1] - 1000 * sum(getattr(result.timings, name) for name in WORK))
    for name, values in {"the whole request": totals, "not spent on the picture": added}.items():
        high = statistics.quantiles(values, n=20)[-1]
        print(f"{name}: median {statistics.median(values):.1f} ms, 95th percentile {high:.1f} ms")


if __name__ == "__main__":
    main()
