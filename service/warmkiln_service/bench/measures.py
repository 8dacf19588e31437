"""How alike two pictures are."""

import io
import math

import numpy as np
from PIL import Image

IDENTICAL_DB = 100.0  # JSON has no infinity


def psnr(first: bytes, second: bytes) -> float:
    a, b = (np.asarray(Image.open(io.BytesIO(file)), np.float64) for file in (first, second))
    error = float(np.mean((a - b) ** 2))
    return min(IDENTICAL_DB, 10 * math.log10(255**2 / error)) if error else IDENTICAL_DB
