"""What a GPU would feel of a full-size model, counted on the null driver. Run it as a module.

It fails if the budget is not within 15% of the allocator's peak, or if a build takes more of the
device than it has reserved. `make test-cuda` makes the environment that it needs.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.cuda import null_driver
from tests.cuda.counting import one_step
from tests.cuda.null_gpu import ENVIRONMENT, NullGpu
from tests.support.pictures import outcomes
from warmkiln_service.bench.memory import watch

PEAK, SLACK = "warmkiln_memory_peak_bytes", 0.15
REQUEST = {"prompt": "a harbour at dawn"}


def build(kiln: Any, component: str) -> dict[str, int]:
    """What its process took of the device, and what was reserved for that."""

    def reserved() -> int:
        held = (each for each in kiln.server_info().residents if each.device != "cpu")
        return sum(each.size_bytes for each in held if each.kind == "build")

    kiln.counts.peak_of_an_ended_process = 0
    with watch(reserved) as samples:
        kiln.compile(requests=[REQUEST], components=[component])
    return {"reserved": max(samples), "peak": kiln.counts.peak_of_an_ended_process}


def measure(gpu: NullGpu, source: str) -> dict[str, Any]:
    with gpu.serve(models={"it": source}) as kiln:
        needed = [each.component for each in kiln.compile_dry_run(requests=[REQUEST])]
        builds = {each: found for each in needed if (found := build(kiln, each))["reserved"]}
    with gpu.serve(models={"it": source}) as kiln:  # as a replica that only fetches
        assert set(outcomes(kiln.compile(requests=[REQUEST]))) == {"FETCHED"}
        step = one_step(kiln, REQUEST, further_steps=140, miss_policy="fail")
        serving = {"counted": int(kiln.metric(PEAK)), "peak": kiln.counts.peak_device_bytes}
    return {"builds": builds, "serving": serving, "step": step._asdict()}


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
            if any(each["peak"] > each["reserved"] for each in found["builds"].values()):
                problems.append(f"a build of {source} took more than it had reserved")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
