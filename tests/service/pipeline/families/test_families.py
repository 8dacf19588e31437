"""Every family and task in eager, against diffusers. end_to_end has the same on real engines."""

import pytest

from tests.support.cases import CASES, request_for
from tests.support.pictures import outcomes, psnr
from tests.support.servers import inference_server
from warmkiln import Client


@pytest.mark.parametrize("name", CASES)
def test_it_equals_diffusers(keeper, zoo, name):
    assert not CASES[name].check(keeper, zoo).warnings


def test_few_step_models_have_their_own_defaults(keeper):
    defaults = {m.name: (m.defaults.steps, m.defaults.guidance_scale) for m in keeper.list_models()}
    assert [defaults[name] for name in ("sd", "sdxl", "turbo", "lcm", "flux", "schnell")] == [
        *((20, 7.5), (20, 5), (4, 0), (4, 8.5), (28, 3.5), (4, 0))
    ]


@pytest.mark.parametrize(
    ("model", "options", "warning"),
    [
        ("turbo", {"guidance_scale": 5}, "distilled to run without guidance"),
        ("schnell", {"guidance_scale": 5}, "does not use guidance"),
        ("flux", {"negative_prompt": "blue"}, "negative_prompt had no effect"),
        ("lcm", {"negative_prompt": "blue"}, "negative_prompt had no effect"),
        ("sd", {"strength": 0.5}, "strength had no effect"),
    ],
)
def test_a_setting_that_a_model_does_not_want_gets_a_warning(keeper, model, options, warning):
    (given,) = keeper.generate(**request_for(model, **options)).warnings
    assert warning in given


@pytest.mark.parametrize("model", ["sd3", "flux", "kandinsky"])
@pytest.mark.parametrize("count", [75, 76, 151])
def test_a_family_with_a_hard_limit_warns_of_what_it_cuts(keeper, zoo, model, count):
    request = request_for(model, prompt="red " * count)
    result = keeper.generate(**request)
    assert all(f"only the first 75 of its {count} tokens" in each for each in result.warnings)
    assert bool(result.warnings) == (count > 75)
    assert psnr(result.images[0], zoo.draw(**request)) > 50


@pytest.mark.parametrize("model", ["sdxl", "cascade"])
@pytest.mark.parametrize(("count", "padded"), [(75, 77), (76, 154), (151, 231)])
def test_the_other_clip_families_cut_nothing(keeper, model, count, padded):
    result, other = (
        keeper.generate(**request_for(model, prompt="red " * (count - 1) + last))
        for last in ("circle", "square")
    )
    assert (result.engines[0].shape.prompt_tokens, result.warnings) == (padded, [])
    assert result.images[0].tobytes() != other.images[0].tobytes()


def test_any_other_pipeline_is_served_eager_with_a_warning(zoo, compiler, tmp_path):
    request = request_for("pixart")
    with inference_server(tmp_path, models={"pixart": str(zoo.home / "pixart")}) as address:
        result = Client(address).generate(**request, miss_policy="wait", batch_size=2)
    assert (outcomes(result.engines), compiler.builds) == (["EAGER"], [])
    assert "no engines for a PixArtSigmaPipeline" in result.warnings[0]
    assert psnr(*result.images) < 35
    assert psnr(result.images[1], zoo.draw(**request | {"seed": 8})) > 50
