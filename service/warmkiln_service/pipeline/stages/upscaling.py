"""The stage that enlarges pictures with an upscaler. Each tile takes its own turn on the device."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.components.upscalers import UPSCALER
from warmkiln_service.pipeline.images.pictures import Picture, Pixels
from warmkiln_service.pipeline.images.tiles import TileSpan, spans
from warmkiln_service.pipeline.job import Job
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.stages.base import Batch
from warmkiln_service.pipeline.stages.hooks import Hooks, Progress

MARGIN = 16  # pixels around what is kept of a tile
_LANCZOS = Image.Resampling.LANCZOS


def tile_call(upscaler: Model) -> Call:
    part = upscaler.held[UPSCALER.part]
    config = part.value.config
    signature = {"pixels": (1, config.channels, config.tile, config.tile)}
    return Call(UPSCALER, part, Shape(0, 0, 1, None, 0), upscaler, signature)


@dataclass(frozen=True)
class TakeTheImage:
    """For a job that draws nothing."""

    def run(self, job: Job, hooks: Hooks, batch: Batch) -> Batch:
        return replace(batch, pictures=[Picture(np.asarray(each)) for each in batch.start])


@dataclass(frozen=True)
class Upscale:
    upscaler: Model
    size: tuple[int, int]

    def run(self, job: Job, hooks: Hooks, batch: Batch) -> Batch:
        call = tile_call(self.upscaler)
        config = call.part.value.config
        height, width, _ = batch.pictures[0].pixels.shape
        rows, columns = (_spans_of(side, config) for side in (height, width))
        total = len(rows) * len(columns) * sum(not each.caught for each in batch.pictures)
        numbers = itertools.count(1)

        def enlarge(tile: Pixels) -> Pixels:
            larger = _through(call, hooks, tile)
            hooks.on_step(Progress("upscale", next(numbers), total, call.shape, None))
            return larger

        def upscaled(picture: Picture) -> Picture:
            pixels = picture.pixels
            result = np.zeros((*self.size[::-1], pixels.shape[2]), np.uint8)
            if pixels.shape[2] == 4:
                alpha = Image.fromarray(pixels[..., 3]).resize(self.size, _LANCZOS)
                result[..., 3] = np.asarray(alpha)
            if not picture.caught:  # such a one stays black
                for row, column in itertools.product(rows, columns):
                    _fill(result, pixels, row, column, config.scale, enlarge)
            return replace(picture, pixels=result)

        return replace(batch, pictures=[upscaled(each) for each in batch.pictures])


def _spans_of(side: int, config: Any) -> list[TileSpan]:
    """They may reach past the picture, to a size that the upscaler takes."""
    multiple = config.size_multiple
    padded = max(side + -side % multiple, config.least_side)
    margin = MARGIN + -MARGIN % multiple
    return spans(padded, config.tile, margin, multiple, not config.takes_any_size)


def _fill(
    result: Pixels,
    pixels: Pixels,
    row: TileSpan,
    column: TileSpan,
    factor: int,
    enlarge: Callable[[Pixels], Pixels],
) -> None:
    """One tile's part. It is resized by itself, so the whole is never held at another size."""
    tile = pixels[row.start : row.end, column.start : column.end, :3]
    lacking = (row.end - row.start - len(tile), column.end - column.start - tile.shape[1], 0)
    larger = enlarge(np.pad(tile, [(0, each) for each in lacking], "reflect"))
    larger = larger[: len(tile) * factor, : tile.shape[1] * factor]
    top, bottom, box_top, box_bottom = _placed(row, len(pixels), len(result), factor)
    left, right, box_left, box_right = _placed(column, pixels.shape[1], result.shape[1], factor)
    if top == bottom or left == right:  # a hires pass may be far smaller than the first
        return
    box = box_left, box_top, min(box_right, larger.shape[1]), min(box_bottom, len(larger))
    kept = Image.fromarray(larger).resize((right - left, bottom - top), _LANCZOS, box)
    result[top:bottom, left:right, :3] = np.asarray(kept)


def _placed(span: TileSpan, side: int, new_side: int, factor: int) -> tuple[int, int, float, float]:
    """Where its kept part lies in the result, and where exactly that is in its enlarged tile."""
    first, last = (min(each, side) * new_side // side for each in (span.kept_start, span.kept_end))
    start, end = (
        (each * side - span.start * new_side) * factor / new_side for each in (first, last)
    )
    return first, last, max(0, start), end


def _through(call: Call, hooks: Hooks, tile: Pixels) -> Pixels:
    config = call.part.value.config
    if not config.takes_any_size:
        lacking = [(0, config.tile - side) for side in tile.shape[:2]]
        tile = np.pad(tile, [*lacking, (0, 0)], "reflect")
    pixels = torch.from_numpy(tile).permute(2, 0, 1).contiguous() / 255
    # One for grey pictures takes the colours in turn.
    pieces = (hooks.compute(call, {"pixels": each[None]}) for each in pixels.split(config.channels))
    larger = torch.cat([each["output"][0] for each in pieces])
    as_bytes: Pixels = (larger.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
    return as_bytes
