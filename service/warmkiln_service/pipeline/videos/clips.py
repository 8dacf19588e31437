"""A video on its way to an encoder."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmkiln.errors import FailedPreconditionError

Frames = NDArray[np.uint8]  # frames, rows, columns, and red, green and blue
_MOST_CHANNELS = 2


@dataclass(frozen=True)
class Sound:
    samples: NDArray[np.float32]  # a row for each channel, from -1 to 1
    rate: int

    @staticmethod
    def of(waves: Any, rate: int) -> "Sound":
        """`waves` are a pipeline's, for one video."""
        given = torch.as_tensor(waves[0] if isinstance(waves, list) else waves).cpu()
        scaled = given.float() if given.is_floating_point() else given / 32768
        rows = torch.atleast_2d(scaled.squeeze())
        rows = rows.T if len(rows) > _MOST_CHANNELS else rows
        _check_finite(rows, "sound")
        return Sound(rows.clamp(-1, 1).contiguous().numpy(), rate)


@dataclass(frozen=True)
class Clip:
    chunks: Iterable[Frames]  # each is decoded only when it is asked for
    fps: float
    seed: int
    sound: Sound | None = None
    caught: bool | None = None  # the safety checker's verdict, if one runs


def from_signed(decoded: Tensor) -> Frames:
    """Of what a VAE gives for one video, which goes from -1 to 1."""
    return _as_bytes(decoded[0].permute(1, 2, 3, 0).float() * 0.5 + 0.5)


def one_by_one(frames: Iterable[Any]) -> Iterator[Frames]:
    """Of a pipeline's finished video: pictures, or arrays that go from 0 to 1."""
    for each in frames:
        frame = each if isinstance(each, Tensor) else torch.from_numpy(np.array(each))
        frame = frame if frame.shape[-1] == 3 else frame.permute(1, 2, 0)
        yield _as_bytes(frame[None] if frame.is_floating_point() else frame[None] / 255)


def _as_bytes(frames: Tensor) -> Frames:
    _check_finite(frames, "frames")
    # On the device, so that a quarter as much crosses to the host.
    return (frames.clamp(0, 1) * 255).round().to(torch.uint8).contiguous().cpu().numpy()


def _check_finite(values: Tensor, subject: str) -> None:
    if not values.isfinite().all():
        raise FailedPreconditionError(
            f"the video has NaN or infinity in its {subject}: try another scheduler or "
            "guidance_scale, a wider precision, or check the weights"
        )
