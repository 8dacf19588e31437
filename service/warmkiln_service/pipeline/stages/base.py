"""What a stage is, and what one hands to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from warmkiln_service.pipeline.images.pictures import Picture, pictures_in
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.stages.hooks import Hooks


@dataclass(frozen=True)
class Batch:
    """A job's images, as far as they have come."""

    noise: Sequence[torch.Generator]  # one for each image
    start: Any = None  # what the next pass redraws: pictures, or another pass's latents
    conditions: Mapping[str, Any] = field(default_factory=dict)  # the prompts, as arguments
    pictures: Sequence[Picture] = ()


class Stage(Protocol):
    def run(self, job: Job, hooks: Hooks, batch: Batch) -> Batch:
        """On the request's thread. All work on the device goes through `hooks`."""


def seeded_noise(job: Job) -> list[torch.Generator]:
    return [torch.Generator("cpu").manual_seed(seed) for seed in job.seeds]


def pictures_of(output: Any, count: int, hooks: Hooks) -> list[Picture]:
    if hooks.is_dry:  # its tensors are empty
        return [Picture(np.zeros((1, 1, 3), np.uint8))] * count
    return pictures_in(output)
