"""Any mixture of features on any family is drawn, or refused with its field."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cases import IMAGE, MASK, REFINER, control, lora, request_for
from tests.support.families import WRITERS
from tests.support.marks import slow_but
from warmkiln import FailedPreconditionError, InvalidArgumentError
from warmkiln_service.pipeline import schedulers

LORAS = {"sdxl": "xl-ink", "turbo": "xl-ink", "sd3": "sd3-ink", "flux": "flux-ink"}


def features(model):
    net = "xl-edges" if model in ("sdxl", "turbo", "refiner") else "edges"
    choices = [
        *(IMAGE, IMAGE | MASK, REFINER, control(net), lora(LORAS.get(model, "ink"))),
        *({"hires": 1.5}, {"vae": "sharp"}, {"clip_skip": 1}, {"deep_cache_interval": 2}),
        *({"batch_size": 2}, {"prompt": "red " * 80}, {"prompt": ""}, {"preview_every": 1}),
        *({"negative_prompt": "blue " * 80}, {"guidance_scale": 0}, {"guidance_scale": 3}),
    ]
    scheduler = st.sampled_from(schedulers.NAMES).map(lambda name: {"scheduler": name})
    return st.lists(st.one_of(*map(st.just, choices), scheduler), min_size=2, max_size=7)


@pytest.mark.parametrize("model", slow_but(WRITERS, "sd", "sdxl"))
def test_no_mixture_is_an_internal_error(keeper, model):
    @settings(max_examples=8)
    @given(features(model))
    def attempt(chosen):
        start = IMAGE | MASK if model == "inpainting" else IMAGE if model == "refiner" else {}
        request = request_for(model, **start) | {k: v for each in chosen for k, v in each.items()}
        try:
            assert len(keeper.generate(**request).images) == request.get("batch_size", 1)
        except (InvalidArgumentError, FailedPreconditionError) as error:
            assert error.field

    attempt()
