"""Every family and task against diffusers, with every component on the real compiler's engines."""

import pytest

from tests.support.cases import CASES
from tests.support.pictures import outcomes
from tests.support.servers import inference_server
from warmkiln import Client, EngineMissError
from warmkiln_service.pipeline.families import COMPONENT_NAMES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]


@pytest.fixture(scope="module")
def kiln(forked_builds, zoo, tmp_path_factory):
    limits = {"max_builds": 2, "max_compile_shapes": len(CASES), "max_pending_builds": 256}
    settings = {"backend": "inductor", "components": COMPONENT_NAMES, **limits, **zoo.settings()}
    server = inference_server(tmp_path_factory.mktemp("engines"), **settings)
    with server as address, Client(address) as client:
        for case in CASES.values():
            with pytest.raises(EngineMissError):
                client.generate(**case.request, miss_policy="fail")
        client.compile(requests=[case.request for case in CASES.values()])
        yield client


@pytest.mark.parametrize("name", CASES)
def test_after_compile_it_equals_diffusers_on_engines_alone(kiln, zoo, name):
    uses = CASES[name].check(kiln, zoo, miss_policy="fail").engines
    assert {"text_encoder", "text_encoder_2"} & {use.component for use in uses}
    assert {"denoiser", "vae_decoder"} <= {use.component for use in uses}
    assert {use.backend for use in uses} == {"inductor"}
    assert set(outcomes(uses)) <= ({"LOADED", "REBOUND"} if "lora" in name else {"LOADED"})
