"""What a mask means, and what stays as it was. test_families.py compares with diffusers."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageChops

from tests.support.cases import IMAGE, MASK, request_for
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.zoo import mask, photo
from warmkiln import InvalidArgumentError

STROKES = mask().convert("L")
HOLED_PHOTO = Image.merge("RGBA", [*photo().split(), ImageChops.invert(STROKES)])


def strokes_in(colour):
    return Image.merge("RGBA", [*Image.new("RGB", STROKES.size, colour).split(), STROKES])


def draw(kiln, **options):
    return kiln.generate(**request_for("sd", **IMAGE | MASK | options))


def changed(image):
    return (np.asarray(image) != np.asarray(photo())).any(axis=2)


def test_only_what_is_masked_changes_unless_the_raw_result_is_asked_for(keeper, zoo):
    inside = np.asarray(STROKES) > 0
    kept, raw = draw(keeper).images[0], draw(keeper, keep_unmasked=False).images[0]
    assert np.array_equal(changed(kept), inside)
    assert changed(raw)[~inside].mean() > 0.9
    assert psnr(raw, zoo.draw(**request_for("sd", **IMAGE, **MASK), keep_unmasked=False)) > 55


def test_a_blurred_seam_is_stored_with_the_request(keeper):
    soft = draw(keeper, mask_blur=2, png_text=True).images[0]
    assert 0 < changed(soft)[np.asarray(STROKES) == 0].mean() < 0.5
    stored = json.loads(soft.text["warmkiln"])["request"]
    assert (stored["keep_unmasked"], stored["mask_blur"]) == (True, 2)
    again = keeper.generate(**stored, init_image=photo(), **MASK).images[0]
    assert again.tobytes() == soft.tobytes()


@given(
    st.integers(1, 12), st.tuples(*[st.integers(0, 40)] * 2), st.tuples(*[st.integers(1, 50)] * 2)
)
def test_a_blur_reaches_no_further_than_three_times_its_size(blur, corner, sides):
    from warmkiln_service.pipeline.images.unmasked import repainted_share

    sharp = Image.new("L", (128, 128))
    sharp.paste(255, (*corner, corner[0] + sides[0], corner[1] + sides[1]))
    rows, columns = np.nonzero(np.asarray(repainted_share(sharp, blur)))
    gaps = (
        np.maximum(0, np.maximum(start - at, at - (start + side - 1)))
        for at, start, side in zip((columns, rows), corner, sides, strict=True)
    )
    assert np.hypot(*gaps).max(initial=0) <= 3 * blur


@pytest.mark.parametrize("ambiguous", [HOLED_PHOTO, strokes_in("black")], ids=["hole", "black"])
def test_a_mask_with_two_readings_is_refused(keeper, ambiguous):
    with pytest.raises(InvalidArgumentError, match=r"transparent part or .* white part") as caught:
        draw(keeper, mask_image=ambiguous)
    assert caught.value.field == "mask_image"


def test_either_reading_can_be_named_and_white_strokes_need_none(keeper):
    expected = draw(keeper)
    assert draw(keeper, mask_image=strokes_in("white")).files == expected.files
    assert draw(keeper, mask_image=HOLED_PHOTO, mask_reading="transparent").files == expected.files
    light = draw(keeper, mask_image=HOLED_PHOTO, mask_reading="white")
    assert psnr(light.images[0], expected.images[0]) < EQUAL_DB


def test_a_control_of_black_lines_on_a_clear_ground_is_refused(keeper):
    with pytest.raises(InvalidArgumentError, match="black on a transparent ground") as caught:
        draw(keeper, controls=[{"name": "edges", "image": strokes_in("black")}])
    assert caught.value.field == "controls[0].image"
