"""Upscalers on real engines."""

import pytest

from tests.support import upscalers
from tests.support.pictures import EQUAL_DB, outcomes, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import REFERENCE, request_for
from tests.support.upscalers import by_spandrel, textured
from warmkiln import Client

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("forked_builds")]
ESRGAN, SRVGG = "RealESRGAN_x4plus", "realesr-general-x4v3"


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "inductor") for name in upscalers.NETS if name != "4x-UltraSharp"),
        (ESRGAN, "onnxruntime"),
        (ESRGAN, "openvino"),
    ],
)
def test_one_build_serves_every_size(tmp_path, name, backend):
    files = upscalers.written(tmp_path / "files", name)
    sizes = [(256, 256)] if name in upscalers.WHOLE_TILES else [(301, 270), (9, 53), (700, 41)]
    settings = {"upscalers": files, "backend": backend, "precision": "fp32"}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        assert outcomes(kiln.compile(kinds=[{"task": "upscale", "upscaler": name}])) == ["BUILT"]
        for picture in map(textured, sizes):
            result = kiln.upscale(picture, name, miss_policy="fail")
            (use,) = result.engines
            assert (use.backend, outcomes([use]), result.warnings) == (backend, ["LOADED"], [])
            assert psnr(result.images[0], by_spandrel(files[name], picture)) >= 45


def test_an_edit_with_a_lora_and_an_upscale_needs_one_compile(transformer_zoo, tmp_path):
    files = upscalers.written(tmp_path / "files", SRVGG)
    edit = request_for("klein", **REFERENCE, loras=[{"name": "klein", "scale": 1.5}])
    settings = transformer_zoo.settings("klein") | {"upscalers": files, "backend": "inductor"}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        kiln.compile(requests=[edit | {"upscale": SRVGG}])
        result = kiln.generate(**edit, upscale=SRVGG, miss_policy="fail")
    assert ({use.backend for use in result.engines}, result.warnings) == ({"inductor"}, [])
    assert {"denoiser", "vae_encoder", "upscaler"} <= {use.component for use in result.engines}
    expected = by_spandrel(files[SRVGG], transformer_zoo.draw(**edit))
    assert psnr(result.images[0], expected) >= EQUAL_DB
