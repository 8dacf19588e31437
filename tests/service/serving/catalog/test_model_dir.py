"""A folder of checkpoints, each of which is read when it is first used."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.checkpoints import write_tiny_sd2
from tests.support.pictures import outcomes
from tests.support.servers import eventually, inference_server
from warmkiln import Client, FailedPreconditionError, NotFoundError, ResourceExhaustedError
from warmkiln_service.models.sources.source import DEMO_FOLDER
from warmkiln_service.serving.catalog.checkpoints import Checkpoints

SMALL = {"steps": 1, "width": 32, "height": 32, "seed": 1}
SHAPES, OTHER = "real/Shapes (v2) [fp16]", "z, other"


@pytest.fixture
def folder(tmp_path):
    inner = tmp_path / "models" / "checkpoints"
    shutil.copytree(DEMO_FOLDER, inner / SHAPES)
    write_tiny_sd2(inner / OTHER)
    (inner / "unfinished.safetensors").write_bytes(b"cut")
    return inner


@pytest.fixture
def serve(folder, tmp_path):
    @contextmanager
    def start(**settings):
        settings = {"model_dir": folder.parent, "backend": "eager"} | settings
        with inference_server(tmp_path / "data", **settings) as address, Client(address) as kiln:
            yield kiln

    return start


def opened(kiln):
    return {each.name for each in kiln.list_models()}


def test_only_checkpoints_are_listed_by_the_names_that_the_tools_show(tmp_path):
    inner = tmp_path / "Stable-diffusion"
    files = "a.safetensors", "a.ckpt", "a.vae.pt", "a.yaml", "a/model_index.json", "x/b c.CKPT"
    more = "d/model_index.json", "d/unet/w.safetensors", "Put checkpoints here.txt", "._a.ckpt"
    for each in (*files, *more, "../Lora/ink.safetensors", "../linked/e.gguf"):
        (inner / each).parent.mkdir(parents=True, exist_ok=True)
        (inner / each).touch()
    (inner / "link").symlink_to(tmp_path / "linked")
    (inner / "x/loop").symlink_to(inner)
    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.names() == ["a.ckpt", "a.safetensors", "d", "link/e", "x/b c"]
    name, entry = checkpoints.find("a.safetensors [6ce0161689]")
    assert (entry.source, entry.vae) == (f"{inner}/a.safetensors", f"{inner}/a.vae.pt")
    assert name == checkpoints.default() == "a.safetensors"
    assert {checkpoints.find(each)[0] for each in ("b c", "x\\b c.CKPT", "x/b c")} == {"x/b c"}
    with pytest.raises(NotFoundError):
        checkpoints.find("../Lora/ink")


def test_a_checkpoint_is_read_on_first_use_and_once(serve, eager, caplog):
    caplog.set_level("INFO")
    with serve() as kiln, ThreadPoolExecutor(3) as callers:
        assert (opened(kiln), kiln.catalogue().checkpoints) == (
            set(),
            [SHAPES, "unfinished", OTHER],
        )
        assert kiln.server_info().precision == "fp32"
        names = None, SHAPES, "Shapes (v2) [fp16]"
        results = callers.map(
            lambda n: kiln.generate("a", model=n, guidance_scale=3, **SMALL), names
        )
        assert {each.files[0] for each in results} == {eager.generate("a", **SMALL).files[0]}
        assert (opened(kiln), caplog.text.count(f"loaded the model {SHAPES}")) == ({SHAPES}, 1)
        with pytest.raises(NotFoundError, match=f"did you mean '{OTHER}'") as caught:
            kiln.generate("a", model="z other")
    assert caught.value.field == "model"


def test_one_that_fails_is_named_and_is_tried_again(serve, folder):
    with serve(models={"demo": "demo"}) as kiln:
        with pytest.raises(FailedPreconditionError, match="unfinished did not load") as caught:
            kiln.generate("a", model="unfinished")
        assert str(folder) not in str(caught.value)
        (folder / "unfinished.safetensors").unlink()
        shutil.copytree(DEMO_FOLDER, folder / "unfinished")
        assert kiln.generate("a", model="unfinished", **SMALL).images
        assert opened(kiln) == {"demo", "unfinished"}


def test_the_least_recently_used_is_closed_and_its_engines_are_fetched_again(serve, compiler):
    with serve(max_open_checkpoints=1, backend="auto", components="denoiser") as kiln:
        for name, outcome in ((SHAPES, "BUILT"), (OTHER, "BUILT"), (SHAPES, "FETCHED")):
            assert outcomes(kiln.compile([(32, 32)], model=name)) == [outcome]
            eventually(lambda name=name: [each.model for each in kiln.list_engines()] == [name])
            assert opened(kiln) == {name}
        with pytest.raises(ResourceExhaustedError, match="max_open_checkpoints"):
            kiln.compile(requests=[{"model": each} for each in (SHAPES, OTHER)])


def test_the_warm_up_list_opens_its_models_and_a_reload_follows_the_files(serve, folder):
    with serve(warmup=[{"model": OTHER, "sizes": "32x32"}]) as kiln:
        assert opened(kiln) == {OTHER}
        before = kiln.generate("a", model=SHAPES, **SMALL).model_hash
        shutil.rmtree(folder / SHAPES)
        shutil.copytree(folder / OTHER, folder / SHAPES)
        assert kiln.generate("a", model=SHAPES, **SMALL).model_hash == before
        assert [each.name for each in kiln.reload() if each.hash] == [SHAPES, OTHER]
        assert kiln.generate("a", model=SHAPES, **SMALL).model_hash != before


def test_an_empty_folder_stops_the_start(tmp_path):
    with (
        pytest.raises(NotFoundError, match="model_dir has no"),
        inference_server(tmp_path / "d", model_dir=tmp_path),
    ):
        pass
