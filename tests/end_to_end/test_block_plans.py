"""Each transformer family against diffusers on real block plans, with one build of each part."""

import itertools

import pytest

from tests.support.controlnets import NETS
from tests.support.pictures import EQUAL_DB, outcomes, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import CASES, CONTROL_CASES, LONG_PROMPT, MODELS, request_for
from warmkiln import Client

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("forked_builds")]
GENERIC = "chroma", "ernie"


@pytest.mark.parametrize("model", MODELS)
def test_one_build_serves_every_size_batch_prompt_and_task(transformer_zoo, tmp_path, model):
    settings = transformer_zoo.settings(model) | {"backend": "inductor"}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        components = list(kiln.list_models()[0].components)
        assert model in GENERIC or "vae_decoder" in components
        built = kiln.compile([(128, 128)], components=components)
        assert outcomes(built) == ["BUILT"] * len(components)

        def check(result):
            assert not result.warnings
            assert {use.backend for use in result.engines} == {"inductor"}
            assert set(outcomes(result.engines)) <= {"LOADED", "REBOUND"}
            assert (
                "blocks" in next(u for u in result.engines if u.component == "denoiser").key_fields
            )

        shapes = itertools.product([(64, 64), (96, 128)], [1, 2], ["a red circle", LONG_PROMPT])
        for (width, height), batch_size, prompt in shapes:
            request = request_for(model, width=width, height=height, prompt=prompt)
            pictures = request.keys() & {"init_image", "mask_image"}
            request |= {name: request[name].resize((width, height)) for name in pictures}
            check(result := kiln.generate(**request, batch_size=batch_size, miss_policy="fail"))
            expected = transformer_zoo.draw(**request | {"seed": request["seed"] + batch_size - 1})
            assert psnr(result.images[-1], expected) >= EQUAL_DB + 10
        for name, case in CASES.items():
            if name.startswith(f"{model}:"):
                check(case.check(kiln, transformer_zoo, miss_policy="fail"))


@pytest.mark.parametrize("name", NETS)
def test_a_controlnet_has_block_plans_too(transformer_zoo, tmp_path, name):
    model = NETS[name][0]
    cases = [c for c in CONTROL_CASES.values() if c.request["controls"][0]["name"] == name]
    settings = transformer_zoo.settings(model, nets=[name]) | {"backend": "inductor"}
    settings["components"] = ["denoiser", "controlnet"]
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        assert outcomes(kiln.compile(requests=[cases[0].request])) == ["BUILT"] * 2
        for case in cases:
            result = case.check(kiln, transformer_zoo, miss_policy="fail")
            assert (result.warnings, {use.backend for use in result.engines}) == ([], {"inductor"})
            assert all("blocks" in use.key_fields for use in result.engines)
