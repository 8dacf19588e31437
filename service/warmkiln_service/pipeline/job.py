"""A request, checked and with every default filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from PIL import Image

from warmkiln_service.models.add_ons.lora.merging import Patch
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.controls.base import Control
from warmkiln_service.pipeline.families.base import Task
from warmkiln_service.pipeline.images.image_prompts import ImagePrompt, LoadedAdapter
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.prompts.pieces import Prompt
from warmkiln_service.pipeline.shape import Shape


@dataclass(frozen=True)
class RequestShape:
    """All that decides which engines a request needs."""

    model: Model
    shape: Shape
    task: Task = "text"
    controlnets: tuple[Part, ...] = ()
    vae: Part | None = None  # in place of the model's
    hires: tuple[int, int] | None = None  # the second pass's width and height
    refiner: Model | None = None
    ip_adapters: tuple[LoadedAdapter, ...] = ()
    references: int = 0  # how many reference images
    has_loras: bool = False  # said only of an example for Compile
    has_negative: bool = False  # said only where it changes which components run
    upscaler: Model | None = None  # for the task "upscale", it is the model too
    hires_upscaler: Model | None = None

    @staticmethod
    def usual(model: Model, shape: Shape) -> "RequestShape":
        """For the model's first task."""
        task = model.traits.tasks[0]
        return RequestShape(model, shape, task, references=int(task == "edit"))

    @staticmethod
    def of_upscaler(upscaler: Model) -> "RequestShape":
        return RequestShape(upscaler, Shape(0, 0, 1, None, 0), "upscale", upscaler=upscaler)

    @property
    def upscalers(self) -> list[Model]:
        return list(dict.fromkeys(filter(None, (self.hires_upscaler, self.upscaler))))

    @property
    def shapes(self) -> list[Shape]:
        """Of each pass."""
        larger = (
            [replace(self.shape, width=self.hires[0], height=self.hires[1])] if self.hires else []
        )
        return [self.shape, *larger]


@dataclass(frozen=True)
class Pass:
    """One run of the denoising loop. Its pictures have its size."""

    steps: int
    strength: float = 1.0
    image: Image.Image | None = None  # a second pass takes the first one's results
    mask: Image.Image | None = None
    controls: tuple[Image.Image, ...] = ()
    kept: Image.Image | None = None  # for the last pass: what is outside the mask stays as in this
    references: tuple[Image.Image, ...] = ()  # these may have other sizes
    last_image: Image.Image | None = None  # a video's last frame. `image` is its first.


@dataclass(frozen=True)
class Job:
    request_shape: RequestShape
    passes: tuple[Pass, ...]
    guidance_scale: float
    prompt: str = ""
    negative_prompt: str = ""
    seed: int = 0
    scheduler: str = schedulers.DEFAULT
    deep_cache_interval: int = 1
    clip_skip: int = 0
    prior_steps: int = 0
    controls: tuple[Control, ...] = ()  # one for each ControlNet
    upscaled_size: tuple[int, int] = 0, 0
    refiner_start: float = 0.0
    timestep_spacing: str = ""
    flow_shift: float | None = None
    guidance_rescale: float = 0.0
    mask_blur: int = 0
    step_cache_threshold: float = 0.0
    fps: float = 0.0
    guidance_scale_2: float | None = None  # of a second expert
    # The two prompts, if either has weights or embeddings. Otherwise they are read as they stand.
    parsed: tuple[Prompt, Prompt] | None = None
    image_prompts: tuple[ImagePrompt, ...] = ()
    preview_vae: Part | None = None
    patches: Mapping[Part, tuple[Patch, ...]] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return self.request_shape.model

    @property
    def sampling(self) -> schedulers.Sampling:
        return schedulers.Sampling(self.scheduler, self.timestep_spacing, self.flow_shift)

    @property
    def prompts(self) -> tuple[str | Prompt, str | Prompt]:
        return self.parsed or (self.prompt, self.negative_prompt)

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.request_shape.shape.batch_size)
