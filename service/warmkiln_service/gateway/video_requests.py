"""OpenAI's request for a video, and what it means to the service."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln.messages import message
from warmkiln.v1.inference_pb2 import GenerateRequest, Model
from warmkiln_service.config.models import MAX_FPS, MIN_FPS
from warmkiln_service.gateway.pictures import Picture
from warmkiln_service.gateway.requests import IGNORED, LITELLMS_OWN, MediaRequest

_MAX_SECONDS = 3600
_OPENAIS_SIZES = (720, 1280), (1280, 720), (1024, 1792), (1792, 1024)
_TASKS = {
    (False, False): "video",
    (True, False): "video_from_first",
    (False, True): "video_from_last",
    (True, True): "video_from_both",
}
_OTHER_NAMES = {
    **dict.fromkeys(("image", "images", "init_image"), "input_reference"),
    "output_format": "video_format",
    "num_frames": "frames",
}


class VideoRequest(MediaRequest):
    seconds: float | None = Field(default=None, gt=0, le=_MAX_SECONDS)
    input_reference: Picture | None = None
    frames: int | None = Field(default=None, ge=1, lt=2**31)
    fps: float | None = Field(default=None, ge=MIN_FPS, le=MAX_FPS)
    last_image: Picture | None = None
    video_format: Literal["mp4", "lossless"] | None = None
    guidance_scale_2: float | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        known = [*cls.model_fields, *IGNORED, *LITELLMS_OWN]
        for name in given:
            if name in _OTHER_NAMES:
                raise InvalidArgumentError(
                    f"a video takes no {name}: send it as {_OTHER_NAMES[name]}", field=name
                )
            if name not in known:
                hint = suggestion(name, known)
                raise InvalidArgumentError(f"unknown parameter {quoted(name)} of a video; {hint}")
        request = cls._validated(given)
        if request.seconds and request.frames:
            raise InvalidArgumentError(
                "seconds and frames both give the length: send one", field="seconds"
            )
        return request

    @property
    def pictures(self) -> list[bytes]:
        return [self.input_reference] if self.input_reference else []

    @property
    def pictures_name(self) -> str:
        return "input_reference"

    @property
    def task(self) -> str:
        return _TASKS[bool(self.input_reference), bool(self.last_image)]

    def job_request(self, model: Model) -> tuple[GenerateRequest, list[str]]:
        """With the warnings."""
        options = self._shared_options() | self.model_dump(include=set(VIDEO_PARAMETERS))
        del options["seconds"]
        options["init_image"] = options.pop("input_reference")
        options |= {"prompt": self.prompt, "model": model.name, "frames": self._frames(model)}
        warnings = self.warnings()
        # A tool that offers only OpenAI's sizes could not follow the advice of a refusal.
        if (size := (options["width"], options["height"])) in _OPENAIS_SIZES:
            width, height = fitted = tuple(side - side % model.size_multiple for side in size)
            options |= {"width": width, "height": height}
            if fitted != size:
                warnings.append(
                    f"size was rounded down to {width}x{height}: this model's sides are "
                    f"multiples of {model.size_multiple}"
                )
        return message(GenerateRequest, options), warnings

    def _frames(self, model: Model) -> int | None:
        """The nearest length. The service refuses one that is over its own limits."""
        if not self.seconds:
            return self.frames
        fps = self.fps or model.defaults.fps
        steps = (self.seconds * fps - model.min_frames) / model.frame_step
        frames = model.min_frames + int((steps + 0.5) // 1) * model.frame_step
        if frames < model.min_frames:
            limit = f"at least {seconds_text(model.min_frames, fps)}"
        elif frames > (model.max_frames or frames):
            limit = f"at most {seconds_text(model.max_frames, fps)}"
        else:
            return frames
        raise InvalidArgumentError(
            f"seconds is {self.seconds:g}, and {quoted(model.name)} makes {limit} at {fps:g} fps: "
            "ask for that",
            field="seconds",
        )


VIDEO_PARAMETERS = frozenset(VideoRequest.model_fields) - frozenset(MediaRequest.model_fields)


def seconds_text(frames: int, fps: float) -> str:
    return f"{round(frames / fps, 2):g}"
