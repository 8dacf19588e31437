"""Which stages a job has."""

from dataclasses import replace

import pytest

from tests.support.checkpoints import load
from warmkiln_service.pipeline.job import Job, Pass, RequestShape
from warmkiln_service.pipeline.shape import Shape
from warmkiln_service.pipeline.stages.generic import Draw
from warmkiln_service.pipeline.stages.sequence import stages_of


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return load("demo", tmp_path_factory.mktemp("data"))


def stages(model, **changes):
    asked = RequestShape(model, Shape(32, 32, 2, True, 77, deep_cache=True), **changes)
    return stages_of(Job(asked, (Pass(2),) * len(asked.shapes), 3, refiner_start=0.8))


def names(listed):
    return [getattr(each, "name", type(each).__name__) for each in listed]


def test_hires_and_a_refiner_each_add_their_own(demo):
    assert names(stages(demo)) == ["EncodePrompts", "base"]
    listed = stages(demo, hires=(64, 48), refiner=demo)
    assert names(listed) == [
        "EncodePrompts",
        "base",
        "Enlarge",
        "hires",
        "EncodePrompts",
        "refiner",
    ]
    _, base, _, hires, _, refiner = listed
    assert (base.is_last, hires.end, refiner.start, refiner.end) == (False, 0.8, 0.8, None)
    assert refiner.shape == Shape(64, 48, 2, True, 77, deep_cache=False)


def test_a_generic_pipeline_has_one_for_each_image(demo, monkeypatch):
    opaque = replace(demo.family.denoiser, is_opaque=True)
    monkeypatch.setattr(demo, "family", replace(demo.family, denoiser=opaque))
    assert stages(demo) == [Draw(0), Draw(1)]
