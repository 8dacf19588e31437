"""How alike two pictures are, and how fast the machine is."""

import io
import math
import time

import numpy as np
from PIL import Image

IDENTICAL_DB = 100.0  # JSON has no infinity
_SIDE, _PRODUCTS = 2048, 5


def psnr(first: bytes, second: bytes) -> float:
    a, b = (np.asarray(Image.open(io.BytesIO(file)), np.float64) for file in (first, second))
    error = float(np.mean((a - b) ** 2))
    return min(IDENTICAL_DB, 10 * math.log10(255**2 / error)) if error else IDENTICAL_DB


def matmul_gflops() -> float:
    """The best of a few fp32 products. NumPy's library, unlike torch's, favours no CPU's maker."""
    matrix = np.ones((_SIDE, _SIDE), np.float32)
    other, product, seconds = matrix.copy(), matrix.copy(), []
    for _ in range(_PRODUCTS):
        started = time.perf_counter()
        np.matmul(matrix, other, out=product)
        seconds.append(time.perf_counter() - started)
    return 2 * _SIDE**3 / min(seconds) / 1e9
