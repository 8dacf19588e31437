"""The service's errors and warnings, in the names and counts of the caller's own request."""

import re
from dataclasses import dataclass

from warmkiln.errors import InvalidArgumentError, WarmkilnError
from warmkiln.v1.inference_pb2 import GenerateRequest
from warmkiln_service.gateway.requests import ImageRequest
from warmkiln_service.gateway.video_requests import VideoRequest

REFERENCES = "reference_images"
KEY_HEADER = "Idempotency-Key"
_RENAMED = {
    "idempotency_key": KEY_HEADER,
    "batch_size": "n",
    "mask_image": "mask",
    "image_format": "output_format",
    "preview_every": "partial_images",
    "width and height": "size",
    "width x height": "size",
}
# What is in quotes is the caller's own text.
_FIELD = re.compile(
    rf"""(?<!\w)(?:'[^']*'|"[^"]*"|init_image|{REFERENCES}(?:\[([0-9]+)\])?|{"|".join(_RENAMED)})"""
)
_SIDES = "width", "height"


@dataclass(frozen=True)
class Wording:
    asked: ImageRequest | VideoRequest
    sent: GenerateRequest

    def text(self, said: str) -> str:
        said = _FIELD.sub(self._parameter, said)
        # These are plain words too, so they are names only where a message begins.
        subject, space, rest = said.partition(" ")
        if subject in _SIDES:
            return f"size's {said}"
        return self.asked.steps_name + space + rest if subject == "steps" else said

    def error(self, error: WarmkilnError) -> WarmkilnError:
        asked, said = self.asked, str(error)
        is_of_a_mask = error.field == "mask_image" and REFERENCES in said
        if isinstance(asked, ImageRequest) and (error.field == REFERENCES or is_of_a_mask):
            return self._about_the_pictures(asked, said)
        field, said = "size" if error.field in _SIDES else self.text(error.field), self.text(said)
        if isinstance(asked, VideoRequest) and asked.seconds and field == "frames":
            cause = f"seconds is {asked.seconds:g}, which takes {self.sent.frames} frames"
            field, said = "seconds", f"{cause}: {said}"
        reworded = type(error)(said, field=field, retry_after=error.retry_after)
        reworded.code = error.code
        return reworded

    def _parameter(self, field: re.Match[str]) -> str:
        if field[0] == "init_image":
            return self._picture(0)
        if field[1]:
            return self._picture(int(field[1]) + bool(self.sent.init_image))
        return (
            self.asked.pictures_name if field[0] == REFERENCES else _RENAMED.get(field[0], field[0])
        )

    def _picture(self, index: int) -> str:
        name = self.asked.pictures_name
        return f"{name}[{index}]" if self.asked.pictures[1:] or name == "images" else name

    def _about_the_pictures(self, asked: ImageRequest, said: str) -> InvalidArgumentError:
        """The caller has one list. The service counts the picture to redraw apart from it."""
        name = asked.pictures_name
        if not asked.pictures:
            return InvalidArgumentError(
                "this model only edits: send it a picture with POST /v1/images/edits", field="model"
            )
        if f"edits from {REFERENCES}" in said:
            cause = asked.redrawing_name
            return InvalidArgumentError(
                f"this model edits as the prompt says, and takes no {cause}: leave out {cause}",
                field=cause,
            )
        limit = re.search(r"at most ([0-9]+)$", said)
        most = int(limit[1]) + bool(self.sent.init_image) if limit else 1
        takes_more_without = self.sent.init_image and f"takes no {REFERENCES}" not in said
        condition = f" with a {asked.redrawing_name}" if takes_more_without else ""
        return InvalidArgumentError(
            f"{name} has {len(asked.pictures)} pictures, and this model takes at most "
            f"{most}{condition}: send fewer",
            field=name,
        )
