"""What a pipeline draws, as bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

Pixels = NDArray[np.uint8]  # rows, columns, and red, green, blue and perhaps alpha


@dataclass(frozen=True)
class Picture:
    pixels: Pixels
    caught: bool | None = None  # the safety checker's verdict, if one ran


def as_signed_pixels(images: Sequence[Image.Image], device: torch.device) -> Tensor:
    """From -1 to 1, as a VAE takes them."""
    stacked = torch.from_numpy(np.stack([np.asarray(each) for each in images])).to(device)
    return stacked.permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def pictures_in(output: Mapping[str, Any]) -> list[Picture]:
    """Of a pipeline's output. A tensor's values go from 0 to 1."""
    images = output["images"]
    if isinstance(images, Tensor):
        # On the device, so that a quarter as much crosses to the host.
        as_bytes = (images * 255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
        arrays = list(as_bytes.cpu().numpy())
    else:
        arrays = [np.asarray(each.convert("RGB")) for each in images]
    verdicts = output.get("nsfw_content_detected") or output.get("nsfw_detected")
    return [
        Picture(each, bool(verdicts[at]) if verdicts else None) for at, each in enumerate(arrays)
    ]
