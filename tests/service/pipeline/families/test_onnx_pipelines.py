"""Pipelines that are ONNX already, against the diffusers models that they were exported from."""

import shutil

import pytest

from tests.support.cases import CASES, lora, request_for
from tests.support.checkpoints import add_safety_checker
from tests.support.exports import export_pipeline
from tests.support.pictures import outcomes
from tests.support.servers import inference_server
from warmkiln import Client, FailedPreconditionError, WarmkilnError
from warmkiln_service.models.sources.source import DEMO_FOLDER

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kiln(zoo, tmp_path_factory):
    home = tmp_path_factory.mktemp("onnx")
    for name in ("sd", "sdxl"):
        export_pipeline(zoo.home / name, home / name)
    add_safety_checker(checked := shutil.copytree(DEMO_FOLDER, home / "torch"), -2.0)
    export_pipeline(checked, home / "checked", fixed=True)
    (shutil.copytree(home / "sd", home / "cut") / "unet/model.onnx").write_bytes(b"version https")
    models = {name: str(home / name) for name in ("sd", "sdxl", "checked", "cut")}
    server = inference_server(home / "data", **zoo.settings() | {"models": models})
    with server as address, Client(address) as client:
        (home / "sd/unet/model.onnx").write_bytes(b"")  # which must not matter any more
        yield client


@pytest.mark.parametrize(
    "name", ["sd-text", "sd-inpaint", "sd-hires", "sdxl-negative", "sdxl-image", "sdxl-clip-skip"]
)
def test_it_equals_diffusers_and_says_what_ran(kiln, zoo, name):
    uses = CASES[name].check(kiln, zoo, miss_policy="fail").engines
    assert {use.backend for use in uses} == {"onnxruntime"}
    assert set(outcomes(uses)) == {"LOADED"}


def test_compile_has_nothing_to_build(kiln):
    assert outcomes(kiln.compile(model="sd")) == ["LOADED", "LOADED"]
    assert kiln.list_engines() == []


def test_its_safety_checker_runs(kiln):
    result = kiln.generate("a red circle", model="checked", steps=1, preview_every=1)
    assert result.images[0].getbbox() is None
    assert any("no previews" in each for each in result.warnings)


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("sd", lora("ink"), "LoRA"),
        ("sd", {"vae": "sharp"}, "cannot be replaced"),
        ("sd", {"deep_cache_interval": 2}, "DeepCache"),
        ("checked", {}, "that it was exported for"),
    ],
)
def test_what_a_graph_cannot_do_is_refused(kiln, model, options, words):
    with pytest.raises(WarmkilnError, match=words):
        kiln.generate(**request_for(model, **options))


def test_a_damaged_graph_is_named(kiln):
    with pytest.raises(FailedPreconditionError, match=r"model\.onnx did not load"):
        kiln.generate(**request_for("cut"))
