"""What a family declares: its pipelines, its parts, and how a prompt reaches its denoiser."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, Protocol

from PIL.Image import Image
from torch import Tensor

from warmkiln_service.models.add_ons.lora.aliases import Aliases
from warmkiln_service.pipeline import schedulers
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.components.autoencoders import latent_channels
from warmkiln_service.pipeline.components.language_models import LANGUAGE_MODEL
from warmkiln_service.pipeline.controls.base import Steering
from warmkiln_service.pipeline.prompts.chat import ChatPrompt
from warmkiln_service.pipeline.prompts.reader import Encoded, PromptEncoder
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.videos.base import Filming, VideoTraits

VideoTask = Literal["video", "video_from_first", "video_from_last", "video_from_both"]
Task = Literal["text", "image", "inpaint", "edit", "upscale", VideoTask]
# By whether the first frame is given, and whether the last is.
VIDEO_TASKS: Mapping[tuple[bool, bool], Task] = MappingProxyType(
    {
        (False, False): "video",
        (True, False): "video_from_first",
        (False, True): "video_from_last",
        (True, True): "video_from_both",
    }
)
SECOND_EXPERT = "transformer_2"  # the part that denoises once the noise is low
PRIOR = "prior_"  # starts the name of each of a prior's parts
TRUE_CFG = "true_cfg_scale"  # some pipelines' name for guidance against a negative prompt
ReadReferences = Callable[[Any, Sequence[Image], Shape], Mapping[str, Any]]


@dataclass(frozen=True)
class Defaults:
    width: int
    height: int
    guidance_scale: float
    steps: int = 20
    scheduler: str = schedulers.DEFAULT
    negative_prompt: str = ""
    clip_skip: int = 0
    prior_steps: int = 0
    keep_unmasked: bool = True
    mask_blur: int = 0
    timestep_spacing: str = ""
    guidance_rescale: float = 0.0
    flow_shift: float | None = None
    frames: int = 0
    fps: float = 0.0
    guidance_scale_2: float | None = None


@dataclass(frozen=True)
class Traits:
    """What follows from one checkpoint's configs."""

    defaults: Defaults
    size_multiple: int
    tasks: tuple[Task, ...]
    # "negative": against a negative prompt. "distilled": so too, but it is trained to need none.
    guidance: Literal["negative", "distilled", "embedded", "unused"] = "negative"
    prompt_tokens: int = 0  # if the denoiser takes just one length
    longest_side: int = 0
    t5_tokens: int = 0
    guidance_argument: str = "guidance_scale"  # its pipeline's name for it
    guided_above: float = 1  # guidance is off at this scale and below
    cfg_offset: float = 0  # what other tools call the CFG scale is more than its guidance by this
    lightning: Mapping[str, Any] = field(default_factory=dict)  # defaults for a Lightning LoRA
    references: int = 0  # the most reference images
    enlarges_references: bool = True  # with no size given, a small one is edited at the usual area
    fixed_steps: bool = False  # its checkpoint lists the sigmas, unless a schedule is named
    is_flow_map: bool = False  # it is told where each step ends, so only Euler's steps suit it
    video: VideoTraits | None = None

    @property
    def runs_negative(self) -> bool:
        return self.guidance in ("negative", "distilled")

    def as_cfg_scale(self, guidance: float) -> float:
        if not self.cfg_offset:
            return guidance
        return guidance + self.cfg_offset if guidance > self.guided_above else 1


class PassContext(Protocol):
    """What a family may ask of a request."""

    def encoded(self, *, negative: bool = False) -> Encoded | None:
        """None for the negative prompt while guidance is off."""

    def texts(self) -> tuple[str, str | None]:
        """The prompt, and the negative one, which is None while guidance is off."""

    def encode_prompt(self, text: str) -> Any:
        """As the family's pipeline does."""

    def config(self, part: str) -> Any: ...

    def zeroes_the_negative(self) -> bool: ...

    def for_each_image(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]: ...

    def prior_arguments(self) -> dict[str, Any]:
        """The request, by the names that diffusers' priors use."""

    def run_prior(self, **arguments: Any) -> Any: ...


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    classes: tuple[str, ...]  # what a checkpoint's model_index.json may call it
    pipelines: Mapping[Task, Any]
    denoiser: Component
    decoder: Component
    traits: Callable[[Mapping[str, Any], Mapping[str, Any]], Traits]  # of its parts and options
    conditions: Callable[[PassContext], Mapping[str, Any]]  # the prompts, as its arguments
    other_parts: Mapping[str, Any] = field(
        default_factory=dict
    )  # the classes of those that never get engines
    indexed_parts: tuple[str, ...] = ()  # more of those, whose classes differ between versions
    readers: tuple[PromptEncoder, ...] = ()
    # In place of those, if its pipelines encode prompts. Its index then names the other parts.
    chat: ChatPrompt | None = None
    pass_arguments: Callable[[Task, Shape], Mapping[str, Any]] = lambda task, shape: {}
    read_references: ReadReferences = lambda pipeline, references, shape: {}  # see reference_sizes
    # Changes one request's own pipeline, before its call.
    adjust: Callable[[Any, Task], None] = lambda pipeline, task: None
    lora_names: Aliases = ()  # what its trainers call layers, where diffusers has other names
    more: tuple[Component, ...] = ()
    controlled: Mapping[Task, Any] = field(default_factory=dict)  # a UNet's, with ControlNets
    steering: Steering | None = None  # how a transformer's ControlNets are called
    # The config of its scheduler, for a checkpoint whose index names none.
    usual_scheduler: Mapping[str, Any] = field(default_factory=dict)
    prior: Any = None  # its pipeline
    optional: tuple[tuple[str, ...], ...] = ()  # a group is loaded if the index names its first
    schedulers: tuple[str, ...] = (schedulers.DEFAULT,)  # a flow model needs no list
    fixed_options: Mapping[str, bool] = field(default_factory=dict)  # of the pipeline
    checkpoint_options: tuple[str, ...] = ()  # those that model_index.json may set
    takes_loras: bool = True
    takes_image_prompts: bool = False
    rescales_guidance: bool = False
    signed_pipelines: tuple[Any, ...] = ()  # their tensors go from -1 to 1, and not from 0
    needs_range: bool = False  # it was trained in bf16, and may overflow fp16
    overflows_fp16: bool = False  # its denoiser is known to
    misfit: Callable[[Mapping[str, Any]], str] = lambda parts: ""  # why parts cannot work together
    is_generic: bool = False  # all that is known of it comes from diffusers' classes
    eager_reason: str = ""  # if it is set, the pipeline runs whole, with no proxy modules
    runtime: str = ""  # if it is set, the files are that runtime's graphs, and nothing is built
    filming: Filming | None = None  # if it makes videos

    @property
    def pipeline(self) -> Any:
        return next(iter(self.pipelines.values()))

    @property
    def is_opaque(self) -> bool:
        """Its pipeline calls its modules in its own way, and only its denoisers get engines."""
        return self.denoiser.is_opaque

    @property
    def denoisers(self) -> list[Component]:
        """Two, where an expert for high noise hands over to one for low."""
        usual = self.denoiser
        others = (e for e in self.components if e.name == usual.name and e.part != usual.part)
        return [usual, *others]

    @property
    def needs_free_sizes(self) -> bool:
        """A request's shape does not give the sizes of its tensors, so no whole graph serves it."""
        return not self.denoiser.is_plain or "edit" in self.pipelines

    @property
    def components(self) -> tuple[Component, ...]:
        texts = [LANGUAGE_MODEL] if self.chat else [reader.component for reader in self.readers]
        return tuple(dict.fromkeys([*texts, self.denoiser, *self.more, self.decoder]))

    @property
    def parts(self) -> dict[str, Any]:
        kinds = {c.part: c.kind for c in self.components if c.kind and not c.add_on}
        return {**self.other_parts, **kinds}

    def main_component(self, part: str) -> str:
        """The name of the one whose precision the part is placed at."""
        names = {"vae": "vae_decoder"} | {each.part: each.name for each in self.components}
        return names.get(part, part)

    @property
    def controlnets(self) -> list[Component]:
        return [each for each in self.more if each.add_on == "controlnet"]

    def controlnet_for(self, net: object) -> Component:
        return next(each for each in self.controlnets if isinstance(net, each.kind))

    def component(self, name: str, variant: str) -> Component:
        return next(
            each for each in self.components if (each.name, each.variant) == (name, variant)
        )


def given_frames(task: str) -> tuple[bool, bool]:
    """Whether a task has a video's first frame, and whether it has the last."""
    return next((given for given, each in VIDEO_TASKS.items() if each == task), (False, False))


def channels_misfit(latents_a_token: int) -> Callable[[Mapping[str, Any]], str]:
    def misfit(parts: Mapping[str, Any]) -> str:
        taken = parts["transformer"].config.in_channels
        latents = latent_channels(parts["vae"].config)
        if taken != latents_a_token * latents:
            return f"its transformer takes {taken} channels, and its VAE has {latents}"
        return ""

    return misfit


def shifts_by_size(scheduler: Any) -> bool:
    """As the base models do. One with a fixed shift may have been saved for a distilled model."""
    config = scheduler.config
    is_dynamic = config.get("use_dynamic_shifting") and schedulers.shift_setting(scheduler)
    return bool(is_dynamic and config.get("base_shift") != config.get("max_shift"))


def as_texts(context: PassContext, no_negative: str = "") -> dict[str, Any]:
    """The arguments of a pipeline that encodes prompts itself."""
    prompt, negative = context.texts()
    return {"prompt": prompt, "negative_prompt": no_negative if negative == "" else negative}


def with_negative(
    context: PassContext, embed: Callable[[Encoded], Mapping[str, Tensor]]
) -> dict[str, Any]:
    """A pipeline's arguments for both prompts."""
    tensors = dict(embed(context.encoded() or {}))
    if context.zeroes_the_negative():
        tensors |= {
            f"negative_{name}": each.new_zeros(each.shape) for name, each in tensors.items()
        }
    elif negative := context.encoded(negative=True):
        tensors |= {f"negative_{name}": each for name, each in embed(negative).items()}
    return context.for_each_image(tensors)
