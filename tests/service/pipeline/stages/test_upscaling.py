"""Upscalers through a real server, with spandrel on the whole picture as the oracle."""

import asyncio
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support import upscalers
from tests.support.cases import HIRES
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, outcomes, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import REFERENCE, request_for
from tests.support.upscalers import by_spandrel, textured
from tests.support.zoo import mask
from warmkiln import AsyncClient, Client, EngineMissError, InvalidArgumentError, NotFoundError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub
from warmkiln_service.pipeline.stages import upscaling

TILED_DB = 45
ESRGAN, SRVGG = "4x-UltraSharp", "realesr-general-x4v3"
LANCZOS = Image.Resampling.LANCZOS


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return upscalers.written(tmp_path_factory.mktemp("upscalers"))


@pytest.fixture(scope="module")
def kiln(transformer_zoo, files, tmp_path_factory):
    settings = transformer_zoo.settings("z-image-turbo") | {"upscalers": files}
    server = inference_server(tmp_path_factory.mktemp("eager"), backend="eager", **settings)
    with server as address, Client(address) as client:
        assert not client.catalogue().failures
        yield client


@pytest.mark.parametrize("name", slow_but(upscalers.NETS, *list(upscalers.NETS)[:-1]))
def test_each_file_gives_what_spandrel_does(kiln, files, name):
    picture = textured((256, 256) if name in upscalers.WHOLE_TILES else (61, 47))
    result = kiln.upscale(picture, name)
    expected = by_spandrel(files[name], picture)
    assert psnr(expected, picture.resize(expected.size, LANCZOS)) < 30
    assert psnr(result.images[0], expected) >= 60
    assert (result.warnings, result.timings.upscale_seconds > 0) == ([], True)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        (ESRGAN, (301, 270)),
        (SRVGG, (301, 270)),
        (SRVGG, (700, 41)),
        ("RealESRGAN_x2plus", (259, 301)),
    ],
)
def test_tiles_leave_no_seam(kiln, files, monkeypatch, name, size):
    picture, events = textured(size), []
    expected = by_spandrel(files[name], picture)
    tiled = kiln.upscale(picture, name, on_event=events.append).images[0]
    steps = [each.step for each in events if each.HasField("step")]
    assert [each.step for each in steps] == list(range(1, steps[0].total + 1))
    assert (len(steps) >= 3, psnr(tiled, expected) >= TILED_DB + 10) == (True, True)
    monkeypatch.setattr(upscaling, "MARGIN", 0)
    assert psnr(kiln.upscale(picture, name).images[0], expected) < TILED_DB


@pytest.mark.parametrize(("scale", "size"), [(1, (301, 50)), (1.5, (452, 75)), (6, (1806, 300))])
def test_another_scale_is_a_lanczos_resize_of_its_result(kiln, files, scale, size):
    picture = textured((301, 50))
    result = kiln.upscale(picture, SRVGG, scale=scale).images[0]
    assert psnr(result, by_spandrel(files[SRVGG], picture).resize(size, LANCZOS)) >= TILED_DB + 5


@pytest.mark.parametrize("size", [(1, 1), (3, 300)])
def test_a_picture_may_be_tiny(kiln, size):
    result = kiln.upscale(Image.new("RGB", size, "red"), "RealESRGAN_x2plus")
    assert result.images[0].size == (2 * size[0], 2 * size[1])


@pytest.mark.parametrize("image_format", ["png", "webp"])
def test_transparency_is_kept(kiln, files, image_format):
    opaque, alpha = textured((64, 64)), mask().convert("L")
    picture = Image.merge("RGBA", [*opaque.split(), alpha])
    result = kiln.upscale(picture, ESRGAN, image_format=image_format).images[0]
    assert result.getchannel("A").tobytes() == alpha.resize((256, 256), LANCZOS).tobytes()
    if image_format == "png":
        assert psnr(result.convert("RGB"), by_spandrel(files[ESRGAN], opaque)) >= 60


def test_a_phones_photo_comes_back_upright(kiln):
    upright, exif = textured((40, 24)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(file := io.BytesIO(), "png", exif=exif)
    assert kiln.upscale(file.getvalue(), SRVGG).files == kiln.upscale(upright, SRVGG).files


def test_the_unary_call_and_the_async_client_get_the_same(kiln):
    textured((24, 24)).save(file := io.BytesIO(), "png")

    async def through_asyncio():
        async with AsyncClient(kiln.address) as client:
            return await client.upscale(file.getvalue(), SRVGG, scale=2)

    with grpc.insecure_channel(kiln.address) as channel:
        request = pb.UpscaleRequest(name=SRVGG, image=file.getvalue(), scale=2)
        (image,) = InferenceServiceStub(channel).Upscale(request).images
    assert (image.width, [image.data]) == (48, asyncio.run(through_asyncio()).files)


def test_it_runs_after_a_request_on_each_image(kiln, files):
    request = request_for("z-image-turbo", batch_size=2, width=96)
    plain, larger = kiln.generate(**request), kiln.generate(**request, upscale=ESRGAN)
    assert (larger.seeds, larger.warnings) == (plain.seeds, [])
    for small, large in zip(plain.images, larger.images, strict=True):
        assert psnr(large, by_spandrel(files[ESRGAN], small)) >= 60


def test_it_runs_between_the_passes(kiln, files, transformer_zoo):
    request = request_for("z-image-turbo", steps=4)
    between = by_spandrel(files[ESRGAN], transformer_zoo.draw(**request)).resize((96, 96), LANCZOS)
    expected = transformer_zoo.draw(**request | HIRES["hires"], init_image=between)
    assert psnr(expected, transformer_zoo.draw(**request, **HIRES)) < EQUAL_DB
    result = kiln.generate(**request, hires=HIRES["hires"] | {"upscaler": ESRGAN})
    assert psnr(result.images[0], expected) >= EQUAL_DB + 10


def test_other_requests_get_their_turns_between_tiles(kiln):
    begun, tiles = threading.Event(), []

    def hear(event):
        if event.HasField("step"):
            tiles.append(event.step)
            begun.set()

    with ThreadPoolExecutor(1) as other:
        long = other.submit(kiln.upscale, textured((1200, 900)), SRVGG, scale=1, on_event=hear)
        assert begun.wait(60)
        kiln.generate(**request_for("z-image-turbo", steps=1))
        assert tiles[-1].step < tiles[-1].total
        long.result()


@pytest.mark.parametrize(
    ("size", "options", "field", "message"),
    [
        ((2049, 2048), {}, "scale", "8196x8192, over 67108864 pixels.*set scale to 3.99 or less"),
        ((4200, 8), {"image_format": "webp"}, "scale", "no side of a WebP can be over 16383"),
        ((8, 8), {"scale": 0}, "scale", "from 1 to 8"),
        ((8, 8), {"scale": float("nan")}, "scale", "from 1 to 8"),
    ],
)
def test_a_result_past_a_limit_is_refused_before_any_tile(kiln, size, options, field, message):
    events = []
    with pytest.raises(InvalidArgumentError, match=message) as refusal:
        kiln.upscale(Image.new("RGB", size), ESRGAN, **options, on_event=events.append)
    assert (refusal.value.field, events) == (field, [])


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"upscale": "4x-UltraSharb"}, "upscale.name"),
        ({"hires": {"upscaler": "4x-UltraSharb"}}, "hires.upscaler"),
        ({"upscale": {"name": ESRGAN, "scale": 8}, "hires": {"width": 2048}}, "upscale.scale"),
    ],
)
def test_a_request_is_refused_before_any_step(kiln, options, field):
    events = []
    with pytest.raises((NotFoundError, InvalidArgumentError), match=f"{ESRGAN}|max_up") as refusal:
        kiln.generate(**request_for("z-image-turbo"), **options, on_event=events.append)
    assert (refusal.value.field, events) == (field, [])


@pytest.mark.slow
def test_an_edit_with_a_lora_and_an_upscale_needs_one_compile(
    block_replica, graph_compiler, transformer_zoo, files
):
    edit = request_for("klein", **REFERENCE, loras=[{"name": "klein", "scale": 1.5}])
    request = edit | {"upscale": {"name": SRVGG}}
    components = ["denoiser", "upscaler"]
    with block_replica("klein", upscalers={SRVGG: files[SRVGG]}, components=components) as kiln:
        with pytest.raises(EngineMissError):
            kiln.generate(**request, miss_policy="fail")
        kiln.compile(requests=[request])
        builds = list(graph_compiler.builds)
        result = kiln.generate(**request, miss_policy="fail")
        alone = kiln.upscale(picture := textured((300, 70)), SRVGG, miss_policy="fail")
    assert {use.component for use in result.engines} == set(components)
    assert set(outcomes([*result.engines, *alone.engines])) <= {"LOADED", "REBOUND"}
    assert (graph_compiler.builds, builds.count("upscaler")) == (builds, 1)
    expected = by_spandrel(files[SRVGG], transformer_zoo.draw(**edit))
    assert psnr(result.images[0], expected) >= EQUAL_DB
    assert psnr(alone.images[0], by_spandrel(files[SRVGG], picture)) >= TILED_DB


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"offload": "sequential"}, {"precision": "bf16"}])
def test_each_runs_offloaded_and_in_half_precision(kiln, files, tmp_path, settings):
    picture = textured((40, 40))
    with inference_server(tmp_path, backend="eager", upscalers=files, **settings) as address:
        for name in files:
            ours, usual = (
                each.upscale(picture, name).images[0] for each in (Client(address), kiln)
            )
            assert psnr(ours, usual) >= (60 if "offload" in settings else 30), name


@pytest.mark.slow
def test_the_largest_result_reaches_a_client(kiln):
    noise = np.random.default_rng(0).integers(0, 256, (2048, 2048, 3), np.uint8)
    result = kiln.upscale(Image.fromarray(noise), SRVGG)
    result.images[0].load()
    assert (result.images[0].size, len(result.files[0]) > 128 << 20) == ((8192, 8192), True)
