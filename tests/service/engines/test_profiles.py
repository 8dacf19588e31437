"""Which profile serves a request, and when an exact engine takes over. The compiler is a fake."""

import itertools
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.pictures import outcomes, states
from tests.support.servers import eventually, inference_server
from warmkiln import Client, EngineMissError, InvalidArgumentError
from warmkiln.cli import main
from warmkiln_service.pipeline.shape import Profile, Shape


def square(least, best, most, **more):
    sides = {"min": least, "opt": best, "max": most}
    profile = {name: {"width": side, "height": side} for name, side in sides.items()}
    profile["max"] |= more
    return profile


@pytest.fixture
def replica(compiler, tmp_path):
    @contextmanager
    def start(**settings):
        server = inference_server(tmp_path, components="denoiser", **settings)
        with server as address, Client(address) as client:
            yield client

    return start


@pytest.fixture
def kiln(replica):
    with replica() as client:
        yield client


def served_by(kiln, side, **options):
    options = {"steps": 2, "miss_policy": "fail", "width": side, "height": side} | options
    return [use.key_fields["width"] for use in kiln.generate("a red circle", **options).engines]


def test_the_nearest_profile_serves_whatever_order_they_were_built_in(replica):
    profiles = [square(32, 32, 96), square(32, 64, 96), square(56, 96, 96)]
    for order in list(itertools.permutations(profiles))[::2]:
        with replica() as kiln:
            kiln.compile(profiles=order)
            chosen = [served_by(kiln, side)[0] for side in (40, 48, 72, 88)]
        assert chosen == ["32:32:96", "32:64:96", "32:64:96", "56:96:96"]


def test_an_exact_engine_comes_first_and_a_response_says_which_ran(kiln):
    kiln.compile([(64, 64)], profiles=[square(32, 64, 96)])
    exact, ranged = (
        kiln.generate("a", steps=1, width=side, height=64).engines[0] for side in (64, 48)
    )
    assert not exact.HasField("profile")
    assert (ranged.profile.min.width, ranged.shape.width, ranged.profile.max.width) == (32, 64, 96)
    assert (outcomes([ranged]), list(ranged.mismatch)) == (["LOADED"], ["width"])


def test_hires_prefers_one_profile_for_both_passes(kiln):
    profiles = [square(32, 32, 48), square(56, 64, 64), square(24, 96, 96)]
    kiln.compile(profiles=profiles)
    assert served_by(kiln, 32) + served_by(kiln, 64) == ["32:32:48", "56:64:64"]
    assert served_by(kiln, 32, hires=2) == ["24:96:96"] * 2


@pytest.mark.parametrize(
    "beyond",
    [{"batch_size": 3}, {"guidance_scale": 1}, {"negative_prompt": "red " * 90}, {"height": 24}],
    ids=lambda options: next(iter(options)),
)
def test_a_profile_serves_nothing_that_it_does_not_cover(kiln, beyond):
    kiln.compile(profiles=[square(32, 48, 64, batch_size=2)])
    assert served_by(kiln, 32, batch_size=2)
    with pytest.raises(EngineMissError):
        served_by(kiln, 32, **beyond)


def test_a_shape_that_keeps_coming_gets_an_exact_engine_but_never_under_fail(kiln, compiler):
    kiln.compile(profiles=[square(32, 64, 96)])
    compiler.may_finish.clear()
    for _ in range(4):
        served_by(kiln, 40)
    for _ in range(2):
        served_by(kiln, 48, miss_policy="wait")
    assert states(kiln.list_engines()) == ["LOADED"]
    assert served_by(kiln, 48, miss_policy="wait") == ["32:64:96"]
    compiler.may_finish.set()
    eventually(lambda: served_by(kiln, 48) == ["48"])
    assert len(compiler.builds) == 2


def test_a_component_that_the_range_does_not_touch_gets_an_exact_engine(compiler, tmp_path):
    with inference_server(tmp_path) as address, Client(address) as kiln:
        uses = kiln.compile(profiles=[{"max": {"prompt_tokens": 231}}])
    assert [use.HasField("profile") for use in uses] == [True, False]
    assert uses[0].key_fields["prompt_tokens"] == "77:77:231"


@pytest.mark.parametrize(
    ("profile", "field"),
    [
        (square(96, 64, 32), "min.width"),
        (square(32, 104, 96), "opt.width"),
        (square(32, 64, 100), "max.width"),
        (square(32, 64, 96, batch_size=9), "max.batch_size"),
        (square(32, 64, 96, guided=False), "max.guided"),
        ({"min": {"batch_size": 2}}, "min.batch_size"),
    ],
)
def test_a_bad_profile_is_refused_by_its_field(eager, profile, field):
    with pytest.raises(InvalidArgumentError) as refusal:
        eager.compile(profiles=[profile])
    assert refusal.value.field == f"profiles[0].{field}"


def test_a_family_with_a_prior_has_no_profiles(keeper):
    with pytest.raises(InvalidArgumentError, match="compile exact shapes"):
        keeper.compile(model="kandinsky", profiles=[square(64, 64, 128)])


def test_the_command_compiles_a_profile(kiln, capsys):
    main(["compile", "--server", kiln.address, "--profile", "32x32:64x48:96x96", "--max-batch=2"])
    assert "32x32 to 96x96, batch 1 to 2" in capsys.readouterr().out
    assert served_by(kiln, 40, batch_size=2) == ["32:64:96"]


def rising(step):
    return st.lists(st.integers(1, 12).map(step.__mul__), min_size=3, max_size=3).map(sorted)


@given(rising(8), rising(8), rising(1))
def test_the_traced_shape_is_inside_the_profile_and_no_special_case(widths, heights, batches):
    profile = Profile(
        *(Shape(*each, True, 77) for each in zip(widths, heights, batches, strict=True))
    )
    traced = profile.general(8)
    assert profile.covers(traced)
    assert traced.batch_size > 1 or batches[2] == 1
    uneven = [side for side in range(widths[0], widths[2] + 1, 8) if side % 16 and side > 8]
    assert traced.width in uneven or not uneven
