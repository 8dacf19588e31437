"""The formats of results, and the endings of their files."""

from pathlib import Path
from typing import Literal

from warmkiln.calls import GenerateOptions, Generation
from warmkiln.errors import InvalidArgumentError, quoted
from warmkiln.v1 import inference_pb2 as pb

_OF_IMAGES, _OF_VIDEOS = ".png, .jpg or .webp", ".mp4, or in .mkv for lossless frames"
_IMAGES: dict[str, Literal["png", "jpeg", "webp"]] = {
    ".png": "png",
    ".jpg": "jpeg",
    ".jpeg": "jpeg",
    ".webp": "webp",
}
_VIDEOS: dict[str, Literal["mp4", "lossless"]] = {".mp4": "mp4", ".mkv": "lossless"}


def image_format_of(out: Path) -> Literal["png", "jpeg", "webp"]:
    if out.suffix.lower() not in _IMAGES:
        raise InvalidArgumentError(f"--out {quoted(str(out))} must end in {_OF_IMAGES}")
    return _IMAGES[out.suffix.lower()]


def asked_by(out: Path) -> GenerateOptions:
    """The one field that its ending sets."""
    if (suffix := out.suffix.lower()) in _VIDEOS:
        return GenerateOptions(video_format=_VIDEOS[suffix])
    if suffix in _IMAGES:
        return GenerateOptions(image_format=_IMAGES[suffix])
    raise InvalidArgumentError(
        f"--out {quoted(str(out))} must end in {_OF_IMAGES}, or for a video in {_OF_VIDEOS}"
    )


def check_medium(out: Path, model: pb.Model | None) -> None:
    if model and bool(model.min_frames) != (out.suffix.lower() in _VIDEOS):
        medium, endings = ("videos", _OF_VIDEOS) if model.min_frames else ("images", _OF_IMAGES)
        raise InvalidArgumentError(f"{quoted(model.name)} makes {medium}: end --out in {endings}")


def possible_endings(request: pb.GenerateRequest) -> tuple[str, str]:
    """That of its images, and that of its videos. Its model decides which it gets."""
    images = {pb.IMAGE_FORMAT_JPEG: "jpg", pb.IMAGE_FORMAT_WEBP: "webp"}
    is_lossless = request.video_format == pb.VIDEO_FORMAT_LOSSLESS
    return images.get(request.image_format, "png"), "mkv" if is_lossless else "mp4"


def ending_of(result: Generation) -> str:
    if result.videos:
        return result.videos[0].ending
    return str(result.images[0].format).lower().replace("jpeg", "jpg")
