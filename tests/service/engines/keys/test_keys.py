from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import edit_json, fine_tune, load
from tests.support.servers import cache_server
from warmkiln import CacheClient
from warmkiln.cache_client import Hit, Miss
from warmkiln.manifests import check_key, nearest_mismatch
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.engines.keys.code_digests import PlanCode
from warmkiln_service.engines.keys.keyed import environment_fields
from warmkiln_service.engines.keys.spec import at_any_size, spec_for
from warmkiln_service.pipeline.job import RequestShape
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.tracing.shape_trace import trace_shapes
from warmkiln_service.rewrites import EXACT

ENVIRONMENT, CODE = environment_fields("inductor", {}), PlanCode()
FIELDS = {
    "width": "width",
    "height": "height",
    "batch_size": "batch",
    "guided": "variant",
    "prompt_tokens": "prompt_tokens",
}
sides = st.integers(1, 3).map(lambda count: 56 * count)
shapes = st.builds(
    Shape, sides, sides, st.integers(1, 2), st.booleans(), st.sampled_from([77, 154])
)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return load("demo", tmp_path_factory.mktemp("data"))


def specs(model, shape=None, recipe=None):
    _, *calls = trace_shapes(RequestShape(model, shape or Shape(128, 128, 1, True, 77)))
    return [spec_for(call, recipe or Recipe(), ENVIRONMENT, CODE) for call in calls]


@settings(max_examples=40)
@given(shapes, shapes)
def test_keys_differ_in_exactly_the_fields_that_the_shapes_do(demo, first, second):
    changed = {field for name, field in FIELDS.items() if vars(first)[name] != vars(second)[name]}
    for ours, theirs in zip(specs(demo, first), specs(demo, second), strict=True):
        check_key(ours.key)
        ignored = {"variant", "prompt_tokens"} if ours.key["component"] == "vae_decoder" else set()
        assert set(nearest_mismatch(ours.key, [theirs.key])) == changed - ignored
        assert ours.digest != theirs.digest or ours.call.signature == theirs.call.signature


@pytest.fixture(scope="module")
def crowded_cache(demo, tmp_path_factory):
    """A real cache that holds real keys, many of them one or two fields apart."""
    variety = [Shape(w, h, b, True, 77) for w in (56, 112) for h in (56, 112) for b in (1, 2)]
    keys = [dict(spec.key) for shape in variety for spec in specs(demo, shape)]
    with cache_server(tmp_path_factory.mktemp("cache")) as address, CacheClient(address) as cache:
        for key in keys:
            cache.publish(key, [])
        yield cache, keys


@settings(max_examples=30)
@given(st.data(), st.text(max_size=8))
def test_changing_any_one_field_is_a_miss_that_names_it(crowded_cache, data, text):
    cache, keys = crowded_cache
    key = data.draw(st.sampled_from(keys))
    assert isinstance(cache.lookup(key), Hit)
    assert cache.lookup(key | {"added": text}) == Miss(("added",))
    for name, value in key.items():
        assert cache.lookup(key | {name: f"{value}~{text}"}) == Miss((name,))
        assert cache.lookup({n: v for n, v in key.items() if n != name}) == Miss((name,))


@pytest.mark.parametrize(
    ("recipe", "fields"),
    [
        *(
            (Recipe(disabled_rewrites=(name,)), ["rewrites"])
            for name in EXACT
            if name not in ("few_pixels", "rotary", "widening")
        ),
        (Recipe(target="other"), ["rewrites"]),
        (Recipe("bf16"), ["precision"]),
        (Recipe("fp16"), ["precision", "rewrites"]),
        (Recipe(quantization="int8_weights"), ["quantization", "rewrites"]),
    ],
)
def test_each_choice_of_the_operators_is_in_the_key(demo, recipe, fields):
    found = nearest_mismatch(specs(demo, recipe=recipe)[0].key, [specs(demo)[0].key])
    assert [name for name in found if name != "rewrite_code"] == fields


@pytest.mark.parametrize("name", ["rotary", "widening"])
def test_so_are_the_rewrites_that_only_a_gpu_has(demo, name):
    usual, without = (Recipe(target="gpu", disabled_rewrites=each) for each in ((), (name,)))
    keys = (specs(demo, recipe=each)[0].key["rewrites"].split(",") for each in (usual, without))
    assert [name in each for each in keys] == [True, False]


def test_deep_cache_adds_one_engine_and_every_shape_shares_the_text_encoders(demo):
    full, shallow, decoder = specs(demo, Shape(128, 128, 1, True, 77, deep_cache=True))
    assert [full.key, decoder.key] == [spec.key for spec in specs(demo)]
    assert nearest_mismatch(shallow.key, [full.key]) == ["inputs", "variant"]
    others = Shape(64, 64, 1, True, 77), Shape(96, 8, 2, False, 154)
    assert (
        trace_shapes(RequestShape(demo, others[0]))[0]
        == trace_shapes(RequestShape(demo, others[1]))[0]
    )


def test_frames_are_in_a_videos_key_and_not_in_a_plan_for_any_size(demo):
    picture = specs(demo)[0]
    call = replace(picture.call, shape=replace(picture.call.shape, frames=17))
    video = spec_for(call, Recipe(), ENVIRONMENT, CODE)
    assert nearest_mismatch(video.key, [picture.key]) == ["frames"]
    free = [at_any_size(each, "rows,tokens", {}) for each in (picture, video)]
    assert free[0].digest == free[1].digest
    assert nearest_mismatch(free[1].sized_key, [free[0].sized_key]) == ["frames"]


def test_a_shape_trace_finds_the_real_tensor_shapes(demo):
    denoiser, decoder = (spec.call.signature for spec in specs(demo, Shape(104, 136, 3, True, 154)))
    assert denoiser == {
        "sample": (6, 4, 17, 13),
        "timestep": (6,),
        "encoder_hidden_states": (6, 154, 64),
    }
    assert decoder == {"sample": (3, 4, 17, 13)}


def test_a_fine_tune_shares_plans_but_another_architecture_does_not(demo, demo_copy, tmp_path):
    fine_tune(demo_copy)
    edit_json(demo_copy / "vae/config.json", scaling_factor=0.5, sample_size=256, extra="note")
    edit_json(demo_copy / "unet/config.json", sample_size=24, _diffusers_version="0.20.0")
    for ours, theirs in zip(specs(demo), specs(load(demo_copy, tmp_path)), strict=True):
        assert nearest_mismatch(ours.key, [theirs.key]) == ["model_hash"]
    edit_json(demo_copy / "unet/config.json", norm_eps=1e-3)
    other = specs(load(demo_copy, tmp_path))[0]
    assert nearest_mismatch(specs(demo)[0].plan_key, [other.plan_key]) == ["architecture"]
