"""Input images as cameras, phones and editors save them."""

import io
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageFile

from tests.support.cases import request_for
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.zoo import mask, photo
from warmkiln import Client, InvalidArgumentError, ResourceExhaustedError
from warmkiln_service.config.settings import Settings
from warmkiln_service.rpc.requests.images import InputImage, open_image

SIZE = (64, 48)
PHOTO = photo(SIZE)


def saved(image, kind="png", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def sideways(image, kind):
    """A phone that is held upright saves it so."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(image.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=98)


def heic(image):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=95)
    return file.getvalue()


def draw(kiln, **options):
    return kiln.generate(**request_for("sd", **{"width": None, "height": None} | options))


def decoded(data, is_photo=True):
    opened = open_image("init_image", data, Settings(max_input_pixels=10**6))
    return opened.decoded(10**6).flattened("white", is_photo=is_photo)


@pytest.mark.parametrize("field", ["init_image", "mask_image"])
@pytest.mark.parametrize(
    ("mode", "kind"),
    [*((mode, "png") for mode in ("RGBA", "P", "L", "LA", "1")), ("RGB", "jpeg"), ("RGBA", "webp")],
)
def test_a_file_draws_as_the_same_picture_in_rgb(keeper, field, mode, kind):
    images = {"init_image": PHOTO, "mask_image": mask(SIZE)}
    data = saved(images[field].convert(mode), kind)
    plain = Image.open(io.BytesIO(data)).convert("RGB")
    ours, same, other = (
        draw(keeper, **images | {field: each}).images[0]
        for each in (data, plain, plain.rotate(180))
    )
    assert psnr(ours, other) < EQUAL_DB
    assert ours.tobytes() == same.tobytes()


FILES = {
    "sideways JPEG": lambda: sideways(PHOTO, "jpeg"),
    "sideways WebP": lambda: sideways(PHOTO, "webp"),
    "sideways PNG": lambda: sideways(PHOTO, "png"),
    "progressive JPEG": lambda: saved(PHOTO, "jpeg", progressive=True, quality=98),
    "CMYK JPEG": lambda: saved(PHOTO.convert("CMYK"), "jpeg", quality=98),
    "motion photo": lambda: saved(PHOTO, "jpeg", quality=98) + b"\0\0\0\x18ftypmp42" * 50,
    "JPEG with a depth map": lambda: saved(PHOTO, "mpo", save_all=True, append_images=[mask()]),
    "HEIC": lambda: heic(PHOTO),
    "AVIF": lambda: saved(PHOTO, "avif", quality=95),
    "animated GIF": lambda: saved(PHOTO, "gif", save_all=True, append_images=[mask(SIZE)]),
    "TIFF": lambda: saved(PHOTO, "tiff", compression="tiff_lzw"),
    "BMP": lambda: saved(PHOTO, "bmp"),
}


@pytest.mark.parametrize("name", FILES)
def test_it_is_read_as_a_viewer_shows_it(name):
    assert psnr(decoded(FILES[name]()), PHOTO) > 25


def test_sixteen_bits_are_scaled_and_transparency_is_over_white():
    grey = PHOTO.convert("L")
    deep = Image.fromarray(np.asarray(grey, np.uint16) * 257)
    assert decoded(saved(deep)).tobytes() == grey.convert("RGB").tobytes()
    assert decoded(saved(Image.new("RGBA", SIZE))).getpixel((0, 0)) == (255, 255, 255)


def test_a_colour_profile_applies_to_a_photo_and_not_to_a_mask():
    swapped = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for old, new in ((b"rXYZ", b"tXYZ"), (b"bXYZ", b"rXYZ"), (b"tXYZ", b"bXYZ")):
        swapped = swapped.replace(old, new)
    data = saved(Image.new("RGB", SIZE, "red"), icc_profile=swapped)
    assert decoded(data).getpixel((0, 0)) == (0, 0, 255)
    assert decoded(data, is_photo=False).getpixel((0, 0)) == (255, 0, 0)


def test_the_size_follows_the_upright_image_and_a_change_is_reported(keeper):
    upright = draw(keeper, init_image=sideways(PHOTO, "jpeg"))
    assert (upright.images[0].size, upright.warnings) == (SIZE, [])
    assert draw(keeper, init_image=PHOTO, width=128).images[0].size == (128, 96)
    odd = draw(keeper, init_image=photo((70, 50)))
    assert odd.images[0].size == SIZE
    assert "70x50, and was resized to 64x48" in odd.warnings[0]
    assert "stretched to 64x64" in draw(keeper, init_image=PHOTO, width=64, height=64).warnings[0]


def test_a_mask_of_another_size_is_resized_with_the_image(keeper):
    results = (draw(keeper, init_image=PHOTO, mask_image=mask(size)) for size in (SIZE, (256, 192)))
    assert psnr(*(each.images[0] for each in results)) > 99


def bomb(width, height):
    data = saved(PHOTO)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("field", ["init_image", "mask_image"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (bomb(9000, 9000), "over 64000000 pixels"),
        (bomb(2**30, 2**30), "over 64000000 pixels"),
        (saved(PHOTO)[:-40], "is damaged"),
        (saved(PHOTO)[:99] + b"\0\0" + saved(PHOTO)[101:], "is damaged"),
        (b"data:image/png;base64,iVBOR", "not a path or base64"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not a PNG"),
    ],
    ids=range(6),
)
def test_a_bad_one_is_refused_before_it_is_decoded(keeper, monkeypatch, field, data, message):
    sizes, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda i: sizes.append(i.size) or load(i))
    with pytest.raises(InvalidArgumentError, match=message) as caught:
        draw(keeper, **{"init_image": saved(photo((32, 32))), field: data})
    assert caught.value.field == field
    assert set(sizes) <= {(32, 32)}


@given(st.sampled_from(sorted(FILES)), st.floats(0, 1), st.binary(max_size=4), st.booleans())
@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_a_picture_or_names_the_field(name, place, noise, is_cut):
    data = FILES[name]()
    at = int(place * len(data))
    try:
        assert (
            decoded(data[:at] + noise + (b"" if is_cut else data[at + len(noise) :])).mode == "RGB"
        )
    except InvalidArgumentError as error:
        assert error.field == "init_image"


def test_a_cut_jpeg_is_not_filled_in_with_grey():
    with pytest.raises(InvalidArgumentError, match="is damaged"):
        decoded(saved(PHOTO, "jpeg")[:-200])


def test_one_side_has_a_limit_too(keeper):
    with pytest.raises(InvalidArgumentError, match="the max_input_side") as caught:
        draw(keeper, init_image=saved(Image.new("1", (64_000_000, 1))), width=64, height=64)
    assert caught.value.field == "init_image"


@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_a_large_one_is_reduced_as_it_is_decoded_and_draws_the_same(keeper, zoo, kind):
    large, exif = photo((1536, 2048)), Image.Exif()
    exif[0x0112] = 6
    data = saved(large.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=98)
    result = draw(keeper, init_image=data, width=48, height=64, strength=0.75)
    small = large.resize((48, 64), Image.Resampling.LANCZOS)
    opened = open_image("init_image", data, Settings())
    opened.reduce_to(192)
    reduced = opened.decoded(192)
    assert (reduced.size, reduced.pixels.size, result.warnings) == (large.size, (192, 256), [])
    assert psnr(reduced.pixels.resize(small.size, Image.Resampling.LANCZOS), small) >= EQUAL_DB


def test_decoding_waits_for_room_in_the_budget_or_is_refused(tmp_path, monkeypatch):
    at_once, most, decode = set(), [], InputImage.decoded

    def counted(image, side):
        at_once.add(id(image))
        time.sleep(0.1)  # room for the others to start, if they may
        most.append(len(at_once))
        at_once.remove(id(image))
        return decode(image, side)

    monkeypatch.setattr(InputImage, "decoded", counted)
    options = {"width": 64, "height": 64, "steps": 2}
    fits, too_large = (saved(Image.new("RGBA", (side, side))) for side in (2000, 3000))
    server = inference_server(tmp_path, backend="eager", memory_budget="100MB")
    with server as address, Client(address, retries=0) as kiln, ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda _: kiln.generate("a", init_image=fits, **options), range(4)))
        assert most == [1] * 4
        with pytest.raises(ResourceExhaustedError, match="the decoding of the images"):
            kiln.generate("a", init_image=too_large, **options)


def test_a_small_image_does_not_wait_for_a_large_one(tmp_path, monkeypatch):
    began, may_end, decode = threading.Event(), threading.Event(), InputImage.decoded

    def held(image, side):
        if image.size == (2000, 2000):
            began.set()
            may_end.wait()
        return decode(image, side)

    monkeypatch.setattr(InputImage, "decoded", held)
    large, small = (saved(Image.new("RGBA", (side, side))) for side in (2000, 64))
    server = inference_server(tmp_path, backend="eager")
    with server as address, Client(address) as kiln, ThreadPoolExecutor(1) as caller:
        first = caller.submit(kiln.generate, "a", init_image=large, width=64, height=64, steps=2)
        try:
            assert began.wait(60)
            assert kiln.generate("a", init_image=small, steps=2, timeout=60).images
        finally:
            may_end.set()
        assert first.result().images
