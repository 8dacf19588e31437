"""Packed weights, fp8 and LoRAs' factors on the real compiler."""

import copy

import pytest

from tests.support import fp8_twin
from tests.support.cases import lora
from tests.support.cases import request_for as sdxl_request
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.quantised_files import ALL_FORMATS, write_denoiser
from tests.support.servers import cache_server, inference_server
from tests.support.transformer_zoo import LONG_PROMPT, request_for
from warmkiln import Client

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("forked_builds")]
MODEL = "klein-wide"
ON_PLANS = {"backend": "inductor", "components": ["denoiser"]}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Formats that are held in the same way share their plans, as they would in a fleet."""
    with cache_server(tmp_path_factory.mktemp("cache")) as address:
        yield address


@pytest.mark.parametrize("form", ALL_FORMATS)
def test_a_file_equals_its_dequantised_weights(transformer_zoo, cache, tmp_path, form):
    chosen, meant = write_denoiser(transformer_zoo, MODEL, form, tmp_path / "model.bin")
    settings = transformer_zoo.settings() | chosen | ON_PLANS | {"disable_rewrites": ["int8"]}
    settings |= {"cache": cache}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        kiln.compile([(128, 128)])
        for request in (request_for(MODEL), request_for(MODEL, **lora(MODEL, 0.5))):
            result = kiln.generate(**request, miss_policy="fail")
            assert (result.engines[0].backend, result.warnings) == ("inductor", [])
            expected = transformer_zoo.draw_with(meant, **request)
            assert psnr(result.images[0], expected) >= EQUAL_DB + 10
        assert result.engines[0].lora_method == "factors"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_int8_plans_serve_any_size_and_a_lora(transformer_zoo, tmp_path, precision):
    model, names = "z-image-turbo", ["denoiser", "text_encoder"]
    settings = transformer_zoo.settings(model) | ON_PLANS | {"components": names}
    settings |= {"quantize": dict.fromkeys(names, "int8_dynamic"), "quantize_layers": "all"}
    plain, tuned = request_for(model), request_for(model, **lora(model, 1.5))
    larger = request_for(model, width=96, height=128, batch_size=2, prompt=LONG_PROMPT)
    unchanged = psnr(transformer_zoo.draw(**plain), transformer_zoo.draw(**tuned))
    with inference_server(tmp_path, **settings, precision=precision) as address:
        kiln = Client(address)
        kiln.compile(requests=[tuned if precision == "fp32" else plain])
        for request in (plain, larger, tuned):
            result = kiln.generate(**request, miss_policy="fail")
            assert ["int8" in use.rewrites for use in result.engines] == [True, True]
            expected = transformer_zoo.draw(
                **{n: v for n, v in request.items() if n != "batch_size"}
            )
            assert (psnr(result.images[0], expected) > unchanged + 6, result.warnings) == (True, [])


def test_fp8_block_plans_equal_their_twin(transformer_zoo, tmp_path, monkeypatch):
    request, pipeline = request_for(MODEL, steps=1), transformer_zoo.pipeline(MODEL)
    settings = transformer_zoo.settings(MODEL) | ON_PLANS | {"quantize": "denoiser=fp8"}
    exact = transformer_zoo.draw(**request)
    twin = fp8_twin.rounded(copy.deepcopy(pipeline.transformer), "transformer_blocks")
    monkeypatch.setitem(vars(pipeline), "transformer", twin)
    expected = transformer_zoo.draw(**request)
    with inference_server(tmp_path, **settings) as address:
        result = Client(address).generate(**request, miss_policy="wait")
    assert result.engines[0].rewrites["fp8"] == 14
    assert psnr(result.images[0], expected) > max(EQUAL_DB, psnr(exact, expected) + 3)


@pytest.mark.parametrize("setting", ["quantize", "storage"])
def test_sdxl_in_fp8_is_one_graph(zoo, tmp_path, setting):
    settings = zoo.settings() | ON_PLANS | {setting: "denoiser=fp8"}
    settings["models"] = {"sdxl": settings["models"]["sdxl"]}
    plain, tuned = sdxl_request("sdxl"), sdxl_request("sdxl", **lora("xl-ink"))
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        results = [kiln.generate(**each, miss_policy="wait") for each in (plain, tuned)]
    backends = [each.engines[0].backend for each in results]
    assert backends == ["inductor", "inductor" if setting == "quantize" else "eager"]
    assert ("fp8" in results[0].engines[0].rewrites) == (setting == "quantize")
    expected = [zoo.draw(**each) for each in (plain, tuned)]
    for result, image in zip(results, expected, strict=True):
        assert psnr(*expected) + 3 < psnr(result.images[0], image) < 70


def test_t5_in_fp8_gets_an_engine(transformer_zoo, tmp_path):
    settings = transformer_zoo.settings("flux") | {"storage": "text_encoder_2=fp8"}
    settings |= ON_PLANS | {"components": ["text_encoder_2"]}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        eager, result = (
            kiln.generate(**request_for("flux"), miss_policy=p) for p in ("eager", "wait")
        )
    assert [each.engines[0].backend for each in (eager, result)] == ["eager", "inductor"]
    assert psnr(eager.images[0], result.images[0]) >= EQUAL_DB + 10
