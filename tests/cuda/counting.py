"""What the null driver counts of a request."""

import subprocess
from typing import NamedTuple

_FEW = 4


class Step(NamedTuple):
    launches: float
    waits: float
    pageable_copies: float
    host_seconds: float


def one_step(kiln, request, further_steps=4, **options):
    """What a request with more steps has more of, for each of them."""

    def counted(steps):
        before = [getattr(kiln.counts, name) for name in Step._fields[:3]]
        result = kiln.generate(**request | options | {"steps": steps})
        after = (getattr(kiln.counts, name) for name in Step._fields[:3])
        return *(a - b for a, b in zip(after, before, strict=True)), result.timings.total_seconds

    counted(_FEW)  # it loads weights, and encodes the prompt
    few, more = counted(_FEW), counted(_FEW + further_steps)
    return Step(*((a - b) / further_steps for a, b in zip(more, few, strict=True)))


def assert_a_step_never_waits(kiln, request, **options):
    step = one_step(kiln, request, **options)
    assert step.launches > 0
    assert (step.waits, step.pageable_copies) == (0, 0)
    return step


def stacks_of_plans(kiln):
    """The flags with which each loaded plan asks for its stack."""
    plans = (kiln.data / "scratch").rglob("*plan.so")
    headers = (subprocess.check_output(["readelf", "-lW", each], text=True) for each in plans)
    return {
        line.split()[-2] for each in headers for line in each.splitlines() if "GNU_STACK" in line
    }
