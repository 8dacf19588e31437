"""What a GPU would feel of a full-size model, counted on the null driver. Run it as a module.

It fails if the budget is not within 15% of the allocator's peak, or if a build takes more of the
device than it has reserved. `make test-cuda` makes the environment that it needs.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.cuda import null_driver
from tests.cuda.counting import one_step
from tests.cuda.null_gpu import ENVIRONMENT, NullGpu
from tests.support.pictures import outcomes

PEAK, SLACK = "warmkiln_memory_peak_bytes", 0.15


def measure(gpu: NullGpu, source: str, **settings: object) -> dict[str, Any]:
    found: dict[str, Any] = {}
    request, settings = {"prompt": "a harbour at dawn"}, {"models": {"it": source}, **settings}
    with gpu.serve(**settings) as kiln:
        started, uses = time.monotonic(), kiln.compile(requests=[request])
        if "BUILT" in outcomes(uses):
            found["build_seconds"] = round(time.monotonic() - started)
            found["building"] = {
                "counted": kiln.metric(PEAK),
                "peak": kiln.counts.peak_device_bytes,
            }
    with gpu.serve(**settings) as kiln:  # as a replica that only fetches
        kiln.compile(requests=[request])
        step = one_step(kiln, request, miss_policy="fail")
        found["serving"] = {"counted": kiln.metric(PEAK), "peak": kiln.counts.peak_device_bytes}
    return found | {"step": step._asdict()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=["random:sdxl", "random:klein"])
    parser.add_argument("--home", type=Path, help="a folder in which to keep models and plans")
    given, problems = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        null_driver.build(Path(scratch), ENVIRONMENT)
        (home := given.home or Path(scratch)).mkdir(exist_ok=True)
        for source in given.sources:
            found = measure(NullGpu(Path(scratch), home), source)
            print(json.dumps({"model": source} | found), flush=True)
            if abs(found["serving"]["counted"] / found["serving"]["peak"] - 1) > SLACK:
                problems.append(f"the budget for {source} is not within {SLACK:.0%} of its peak")
            if "building" in found and found["building"]["peak"] > found["building"]["counted"]:
                problems.append(f"a build of {source} took more than it had reserved")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
