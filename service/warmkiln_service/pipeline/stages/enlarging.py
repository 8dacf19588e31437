"""The stage between the passes of hires."""

from dataclasses import dataclass, replace

from PIL import Image

from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.stages.base import Batch, seeded_noise
from warmkiln_service.pipeline.stages.hooks import Hooks


@dataclass(frozen=True)
class Enlarge:
    """The next pass redraws the larger pictures, from the same seeds."""

    size: tuple[int, int]

    def run(self, job: Job, hooks: Hooks, batch: Batch) -> Batch:
        images = [Image.fromarray(each.pixels) for each in batch.pictures]
        larger = [each.resize(self.size, Image.Resampling.LANCZOS) for each in images]
        return replace(batch, noise=seeded_noise(job), start=larger, pictures=())
