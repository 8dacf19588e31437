"""Times a contender's whole images, in the same way for each."""

import itertools
import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec

import torch

from warmkiln_service.bench.memory import watch
from warmkiln_service.bench.trial import Drawn, Trial

# The driver's share is over its last sampling period, which can be a second.
_WARM_SECONDS, _TIMED_SECONDS = 1.5, 3.0


def time_images(draw: Callable[[str], Drawn], trial: Trial) -> tuple[bytes, dict[str, float]]:
    """The picture of the trial's prompt, and the figures. `draw` is given a prompt.

    A CPU draws one image. A GPU draws for some seconds, each time from another prompt.
    """
    prompts = (f"{trial.prompt} {number}" for number in itertools.count())

    def one(prompt: str) -> tuple[float, Drawn]:
        started = time.perf_counter()
        drawn = draw(prompt)
        return time.perf_counter() - started - drawn.loading_seconds, drawn

    def for_seconds(seconds: float) -> list[tuple[float, Drawn]]:
        end = time.perf_counter() + seconds * trial.on_gpu
        done = []
        while time.perf_counter() < end:
            done.append(one(next(prompts)))
        return done

    for_seconds(_WARM_SECONDS)
    with (
        watch(lambda: used_device_bytes(trial)) as used,
        watch(lambda: _busy_percent(trial)) as busy,
    ):
        images = [one(trial.prompt), *for_seconds(_TIMED_SECONDS)]
    figures = {
        "seconds": statistics.median(seconds for seconds, _ in images),
        "unencoded_seconds": statistics.median(s - each.encoding_seconds for s, each in images),
    }
    if _has_meter(trial):
        figures |= {"peak_device_bytes": max(used), "busy_share": statistics.mean(busy) / 100}
    return images[0][1].png, figures


def used_device_bytes(trial: Trial) -> int:
    """By all processes, as the driver counts it."""
    return int(torch.cuda.device_memory_used(trial.device)) if _has_meter(trial) else 0


def _busy_percent(trial: Trial) -> int:
    return int(torch.cuda.utilization(trial.device)) if _has_meter(trial) else 0


def _has_meter(trial: Trial) -> bool:
    return trial.device.startswith("cuda") and find_spec("pynvml") is not None
