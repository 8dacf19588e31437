"""The oracle, and measurements of pixels."""

import functools
import itertools
import math

import numpy as np
import torch
from diffusers import DiffusionPipeline
from torch.overrides import TorchFunctionMode

from warmkiln import EngineOutcome, EngineState
from warmkiln_service.models.sources.source import DEMO_FOLDER

EQUAL_DB = 40
COLOURS = {"red": (255, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 255), "yellow": (255, 220, 0)}
SHAPES = ("circle", "square", "triangle")


class NoiseInFp32(TorchFunctionMode):
    """Or else diffusers at half precision would draw another picture from the same seed."""

    def __torch_function__(self, function, types, given=(), keywords=None):
        if function is torch.randn and keywords and keywords.get("dtype"):
            return function(*given, **keywords | {"dtype": torch.float32}).to(keywords["dtype"])
        return function(*given, **keywords or {})


def diffusers_pipeline(folder=DEMO_FOLDER):
    pipeline = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


_demo_pipeline = functools.cache(diffusers_pipeline)


def oracle(prompt, seed, pipeline=None, steps=20, guidance_scale=3.0, **keywords):
    return (pipeline or _demo_pipeline())(
        prompt,
        num_inference_steps=steps,
        guidance_scale=guidance_scale,
        generator=torch.Generator("cpu").manual_seed(seed),
        **keywords,
    ).images[0]


def psnr(first, second):
    assert first.size == second.size
    error = np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def outcomes(uses):
    return [EngineOutcome.Name(use.outcome).removeprefix("ENGINE_OUTCOME_") for use in uses]


def states(engines):
    return [EngineState.Name(each.state).removeprefix("ENGINE_STATE_") for each in engines]


def share_drawn_right(kiln, **options):
    cases = list(enumerate(list(itertools.product(COLOURS, SHAPES)) * 2))
    results = (kiln.generate("a {} {}".format(*asked), seed=s, **options) for s, asked in cases)
    return np.mean([describe(r.images[0]) == c[1] for r, c in zip(results, cases, strict=True)])


def describe(image):
    """(colour, shape) of the one upright figure on a light background, or None."""
    pixels = np.asarray(image, float)
    figure = np.ptp(pixels, axis=2) > 70
    if not 0.03 < figure.mean() < 0.8 or np.median(pixels[~figure]) < 200:
        return None
    mean = pixels[figure].mean(axis=0)
    colour = min(COLOURS, key=lambda name: np.linalg.norm(mean - COLOURS[name]))
    rows, columns = np.nonzero(figure)
    box = figure[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in box.shape), indexing="ij")
    ideals = {
        "circle": x**2 + y**2 <= 1,
        "square": np.ones_like(box),
        "triangle": 2 * abs(x) <= y + 1,
    }
    overlaps = {name: (box & ideal).sum() / (box | ideal).sum() for name, ideal in ideals.items()}
    shape = max(overlaps, key=overlaps.get)
    is_regular = 0.8 < box.shape[0] / box.shape[1] < 1.25
    return (colour, shape) if overlaps[shape] > 0.85 and is_regular else None
