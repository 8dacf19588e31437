"""Our PNG writer, read back by Pillow."""

import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, PngImagePlugin

from tests.support.pictures import oracle
from warmkiln_service.serving.output.png import write_png

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40), st.just(3))


@given(arrays(np.uint8, SIZES), st.text(st.characters(codec="utf-8")), st.booleans())
def test_pixels_and_text_come_back(pixels, words, is_turned):
    pixels, text = pixels.swapaxes(0, 1) if is_turned else pixels, PngImagePlugin.PngInfo()
    text.add_text("parameters", words)
    data = write_png(pixels, text)
    Image.open(io.BytesIO(data)).verify()  # the checksums
    image = Image.open(io.BytesIO(data))
    assert image.info["parameters"] == words
    assert np.array_equal(np.asarray(image), pixels)


def test_a_picture_is_at_most_a_tenth_larger_than_pillows():
    image = oracle("a red circle", 1, steps=4)
    image.save(file := io.BytesIO(), "png", compress_level=1)
    assert len(write_png(np.asarray(image))) <= 1.1 * file.tell()
