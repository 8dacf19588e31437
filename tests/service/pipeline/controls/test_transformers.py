"""The transformers' ControlNets against diffusers. end_to_end has the same on real engines."""

import pytest

from tests.support import controlnets
from tests.support.cases import HIRES, IMAGE, MASK
from tests.support.controlnets import NETS, control
from tests.support.marks import slow_but
from tests.support.pictures import EQUAL_DB, outcomes, psnr
from tests.support.servers import inference_server
from tests.support.transformer_zoo import CONTROL_CASES, request_for
from warmkiln import Client, FailedPreconditionError, InvalidArgumentError

SAME_DB = EQUAL_DB + 10
ONE_OF_EACH = "flux-edges", "qwen-union", "z-union-2.1"


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory):
    models = "flux", "qwen-image", "z-image", "z-image-turbo", "klein"
    settings = transformer_zoo.settings(*models, nets=NETS)
    server = inference_server(tmp_path_factory.mktemp("eager"), backend="eager", **settings)
    with server as address, Client(address) as client:
        assert not client.catalogue().failures
        yield client


def steered(name, turn=90, request=(), **options):
    usual = request_for(NETS[name][0], steps=4, **dict(request))
    return usual | {"controls": [control(name, turn, **options)]}


@pytest.mark.parametrize("name", CONTROL_CASES)
def test_it_equals_diffusers(kiln, transformer_zoo, name):
    assert not CONTROL_CASES[name].check(kiln, transformer_zoo).warnings


def test_each_is_listed_for_the_models_that_it_fits(kiln):
    listed = {each.name: each for each in kiln.list_models()}
    for model, start in {
        "flux": "flux",
        "qwen-image": "qwen",
        "z-image": "z",
        "klein": "-",
    }.items():
        assert list(listed[model].controlnets) == [n for n in NETS if n.startswith(start)]
    assert list(listed["flux"].control_modes) == ["flux-union"]
    assert "pose" in listed["flux"].control_modes["flux-union"].names


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_each_image_of_a_batch_is_that_of_its_seed(kiln, name):
    second = kiln.generate(**steered(name), batch_size=2).images[1]
    assert psnr(second, kiln.generate(**steered(name) | {"seed": 8}).images[0]) >= SAME_DB


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("task", [IMAGE, IMAGE | MASK, HIRES], ids=["image", "inpaint", "hires"])
def test_it_steers_the_tasks_that_diffusers_has_no_pipeline_for(kiln, name, task):
    one, other = (kiln.generate(**steered(name, turn, task)).images[0] for turn in (0, 90))
    assert psnr(one, other) < EQUAL_DB


def test_z_image_is_steered_only_between_start_and_end(kiln, transformer_zoo):
    """Its pipeline in diffusers has no such arguments, so there a hook takes the hints away."""
    request, calls = steered("z-union", start=0.25, end=0.75), []

    def in_the_middle(net, arguments, hints):
        calls.append(net)
        return hints if len(calls) in (2, 3) else {}

    with controlnets.net("z-union").register_forward_hook(in_the_middle):
        expected = transformer_zoo.draw(**steered("z-union"))
    assert psnr(expected, transformer_zoo.draw(**steered("z-union"))) < EQUAL_DB
    assert psnr(kiln.generate(**request).images[0], expected) >= SAME_DB


@pytest.mark.parametrize(
    ("name", "options", "field", "message"),
    [
        ("flux-union", {"mode": "posse"}, "mode", "has no mode 'posse'.*pose"),
        ("flux-union", {"mode": "segment"}, "mode", "has no mode 'segment'"),
        ("flux-union", {"mode": ""}, "mode", "set mode to one of canny, tile"),
        ("qwen-union", {"mode": "posse"}, "mode", "leave mode unset"),
        ("z-union", {"start": 0.6, "end": 0.4}, "start", "start is 0.6, and end is 0.4"),
        ("z-union", {"end": 0}, "start", "make start less than end"),
        ("z-union", {"end": 80}, "end", "from 0 to 1"),
        ("z-union", {"start": float("nan")}, "start", "from 0 to 1"),
    ],
)
def test_a_bad_control_is_refused_before_any_step(kiln, name, options, field, message):
    events = []
    with pytest.raises(InvalidArgumentError, match=message) as refusal:
        kiln.generate(**steered(name, **options), on_event=events.append)
    assert (refusal.value.field, events) == (f"controls[0].{field}", [])


@pytest.mark.parametrize(
    ("model", "message"),
    [("qwen-image", "flux-edges is a FluxControlNetModel, for another"), ("klein", "flux2-klein")],
)
def test_one_for_another_family_is_refused_by_name(kiln, model, message):
    with pytest.raises(FailedPreconditionError, match=message):
        kiln.generate(**steered("flux-edges") | {"model": model})


@pytest.mark.parametrize(
    ("options", "request_options", "warning"),
    [
        ({"mode": "OpenPose"}, {}, "controls[0].mode had no effect"),
        ({}, {"step_cache_threshold": 1}, "step_cache_threshold had no effect, because a Control"),
    ],
)
def test_what_has_no_effect_is_named(kiln, options, request_options, warning):
    result = kiln.generate(**steered("qwen-union", **options), **request_options)
    assert [each.startswith(warning) for each in result.warnings] == [True]
    assert result.files == kiln.generate(**steered("qwen-union")).files


def test_a_span_with_no_whole_step_is_named(kiln):
    result = kiln.generate(**steered("z-union", start=0.3, end=0.6))
    assert [each.startswith("controls[0] had no effect") for each in result.warnings] == [True]


@pytest.mark.parametrize("name", slow_but(NETS, "z-union-2.0"))
def test_it_runs_with_its_layers_offloaded(transformer_zoo, tmp_path, name):
    settings = transformer_zoo.settings(model := NETS[name][0], nets=[name])
    with inference_server(tmp_path, backend="eager", offload="sequential", **settings) as address:
        CONTROL_CASES[f"{model}:{name}"].check(Client(address), transformer_zoo)


@pytest.mark.slow
@pytest.mark.parametrize("name", NETS)
def test_half_precision_passes_its_check(block_replica, transformer_zoo, name):
    settings = transformer_zoo.settings(NETS[name][0], nets=[name])
    with block_replica(**settings, components=["denoiser", "controlnet"], precision="bf16") as kiln:
        eager, result = (kiln.generate(**steered(name), miss_policy=e) for e in ("eager", "wait"))
    assert (result.warnings, {use.precision for use in result.engines}) == ([], {"bf16"})
    assert psnr(result.images[0], eager.images[0]) >= 25


@pytest.mark.parametrize("name", slow_but(NETS, "z-union-2.1"))
def test_one_build_of_block_plans_serves_every_size(
    block_replica, graph_compiler, transformer_zoo, name
):
    model = NETS[name][0]
    settings = transformer_zoo.settings(model, nets=[name])
    with block_replica(**settings | {"components": ["denoiser", "controlnet"]}) as kiln:
        kiln.compile(requests=[steered(name)])
        result = CONTROL_CASES[f"{model}:{name}"].check(kiln, transformer_zoo, miss_policy="fail")
    assert sorted(graph_compiler.builds) == ["controlnet", "denoiser"]
    assert (outcomes(result.engines), result.warnings) == (["REBOUND"] * 2, [])
    assert all("blocks" in each.key_fields for each in result.engines)
