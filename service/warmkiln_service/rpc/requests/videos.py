"""What a request for a video may ask: its task, its frames, its rate, and the memory for them."""

from dataclasses import replace

from warmkiln.errors import InvalidArgumentError, ResourceExhaustedError
from warmkiln.sizes import size_text
from warmkiln.v1 import inference_pb2 as pb
from warmkiln_service.config.models import MAX_FPS, MAX_GUIDANCE_SCALE, MIN_FPS
from warmkiln_service.config.settings import Settings
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.families.base import VIDEO_TASKS, Task, given_frames
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.working_memory import video_step_bytes, video_vae_bytes
from warmkiln_service.rpc.requests.checks import check_range

_GIVEN_FRAMES = "init_image", "last_image"
_ONLY_FOR_IMAGES = "mask_image", "reference_images", "hires", "refiner", "upscale", "vae"
_ONLY_FOR_VIDEOS = "frames", "fps", "last_image"


def refuse_for_the_other_medium(request: pb.GenerateRequest, model: Model) -> None:
    medium, fields = (
        ("videos", _ONLY_FOR_IMAGES) if model.traits.video else ("images", _ONLY_FOR_VIDEOS)
    )
    for field, _ in request.ListFields():
        if field.name in fields:
            raise _other_medium(model, medium, field.name)


def read_task(request: pb.GenerateRequest, model: Model) -> Task:
    given = bool(request.init_image), bool(request.last_image)
    if (task := VIDEO_TASKS[given]) in model.traits.tasks:
        return task
    needs = (given_frames(each) for each in model.traits.tasks)
    nearest = min(needs, key=lambda each: (each[0] != given[0]) + (each[1] != given[1]))
    at = 0 if nearest[0] != given[0] else 1
    field = _GIVEN_FRAMES[at]
    end = ("first", "last")[at]
    if given[at]:
        fix = f"takes no {end} frame: leave {field} unset"
    else:
        fix = f"needs the video's {end} frame: send {field}"
    raise InvalidArgumentError(f"{model.name} {fix}", field=field)


def read_frames(model: Model, given: int, shape: Shape, limits: Settings) -> int:
    """`shape` has all but the frames. It gives 0 for a model that makes images."""
    if not (video := model.traits.video):
        if given:
            raise _other_medium(model, "images", "frames")
        return 0
    lengths = video.lengths
    frames = given or lengths.nearest(model.defaults.frames, limits.max_frames)
    if frames > limits.max_frames and lengths.least > limits.max_frames:
        raise InvalidArgumentError(
            f"{model.name} makes at least {lengths.least} frames, and this server's max_frames is "
            f"{limits.max_frames}: raise that",
            field="frames",
        )
    if frames != (nearest := lengths.nearest(frames, limits.max_frames)):
        raise InvalidArgumentError(
            f"frames is {frames}, and {model.name} makes from {lengths.least} to "
            f"{lengths.longest(limits.max_frames)} in steps of {lengths.step}; "
            f"the nearest is {nearest}",
            field="frames",
        )
    most = limits.max_video_pixels // (shape.width * shape.height * shape.batch_size)
    if frames > most:
        fitting = lengths.longest(most) if most >= lengths.least else 0
        raise InvalidArgumentError(
            f"width x height x frames x batch_size is {shape.width}x{shape.height}x{frames}x"
            f"{shape.batch_size}, over the limit of {limits.max_video_pixels} pixels, the "
            f"max_video_pixels: {_smaller(fitting)}",
            field="frames" if fitting else "width",
        )
    return frames


def check_memory(model: Model, shape: Shape) -> None:
    """Or else a VAE that has no room would be found only after minutes of steps."""
    if not (video := model.traits.video):
        return
    budget = model.placed_modules.own[model.held["vae"]].budget
    if (needed := _least_bytes(model, shape)) <= budget:
        return
    shorter = range(shape.frames, video.lengths.least - 1, -video.lengths.step)
    fits = (n for n in shorter if _least_bytes(model, replace(shape, frames=n)) <= budget)
    fitting = next(fits, 0)
    raise ResourceExhaustedError(
        f"{shape.frames} frames at {shape.width}x{shape.height} take {size_text(needed)} even with "
        f"the weights offloaded, and the memory budget is {size_text(budget)}: "
        f"{_smaller(fitting)}, or raise the server's memory_budget",
        field="frames" if fitting else "width",
    )


def check_room_for_last_frame(request: pb.GenerateRequest, shape: Shape) -> None:
    if request.last_image and shape.frames == 1:
        raise InvalidArgumentError(
            "frames is 1, which leaves no room for last_image: ask for more", field="frames"
        )


def read_fps(request: pb.GenerateRequest, model: Model) -> float:
    if not (video := model.traits.video):
        return 0
    usual = model.defaults.fps
    check_range("fps", fps := request.fps or usual, MIN_FPS, MAX_FPS)
    if video.has_fixed_fps and fps != usual:
        raise InvalidArgumentError(
            f"fps is {fps:g}, and {model.name} makes its sound for {usual:g}: leave it unset",
            field="fps",
        )
    return fps


def read_second_guidance(request: pb.GenerateRequest, model: Model) -> float | None:
    """None where it is the same as the first."""
    if request.HasField("guidance_scale_2"):
        scale = request.guidance_scale_2
        check_range("guidance_scale_2", scale, -MAX_GUIDANCE_SCALE, MAX_GUIDANCE_SCALE)
        return scale if model.family.denoisers[1:] else None
    return None if request.HasField("guidance_scale") else model.defaults.guidance_scale_2


def _least_bytes(model: Model, shape: Shape) -> int:
    denoiser, vae = (
        model.placed_modules.own[model.held[part]] for part in (model.family.denoiser.part, "vae")
    )
    step = video_step_bytes(model, shape, DTYPES[denoiser.precision].itemsize)
    return max(
        working + each.least.window + each.least.footprint[each.least.device] + each.widening
        for each, working in ((denoiser, step), (vae, video_vae_bytes(model, shape)))
    )


def _smaller(frames: int) -> str:
    size = "a smaller width and height"
    return f"ask for at most {frames} frames, or for {size}" if frames else f"ask for {size}"


def _other_medium(model: Model, medium: str, field: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{model.name} makes {medium}, and takes no {field}: leave it unset", field=field
    )
