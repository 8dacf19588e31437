"""Our PNG writer beside Pillow at its fastest level, on the image files that are named."""

import argparse
import io
import timeit

import numpy as np
from PIL import Image

from warmkiln_service.serving.output.png import write_png


def compare(image: Image.Image) -> str:
    pixels = np.asarray(image)

    def by_pillow() -> bytes:
        image.save(file := io.BytesIO(), "png", compress_level=1)
        return file.getvalue()

    writers = by_pillow, lambda: write_png(pixels)
    theirs, ours = (min(timeit.repeat(each, number=1, repeat=5)) for each in writers)
    size = len(write_png(pixels)) / len(by_pillow())
    return f"{ours * 1000:.1f} ms, {ours / theirs:.2f} of Pillow's time, {size:.2f} of its size"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    for name in parser.parse_args().files:
        print(f"{name}: {compare(Image.open(name).convert('RGB'))}")
