"""A finished video."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from warmkiln.errors import InvalidArgumentError, quoted
from warmkiln.v1 import inference_pb2


@dataclass(frozen=True)
class Video:
    data: bytes = field(repr=False)  # the file as the server encoded it
    mime_type: str
    width: int
    height: int
    frames: int
    fps: float
    seed: int
    has_sound: bool

    @classmethod
    def of(cls, sent: inference_pb2.Video, data: bytes) -> Self:
        sizes = sent.width, sent.height, sent.frames
        return cls(data, sent.mime_type, *sizes, sent.fps, sent.seed, sent.has_sound)

    @property
    def ending(self) -> str:
        """Of its file's name: mp4 or mkv."""
        return "mkv" if self.mime_type == "video/x-matroska" else "mp4"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Nothing is converted, so the path must have the video's own ending."""
        if (file := Path(path)).suffix.lower() != f".{self.ending}":
            raise InvalidArgumentError(
                f"the video is {self.mime_type}: end {quoted(str(file), 300)} in .{self.ending}, "
                "or ask for another video_format",
                field="path",
            )
        file.write_bytes(self.data)
