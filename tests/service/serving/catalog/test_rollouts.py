"""Reloads: names switch at once, a failure keeps the old version, and old versions go."""

import gc
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
from safetensors.torch import load_file

from tests.support import checkpoints, loras
from tests.support.cases import control, request_for
from tests.support.pictures import EQUAL_DB, diffusers_pipeline, oracle, outcomes, psnr
from tests.support.servers import eventually, inference_server
from warmkiln import Client, FailedPreconditionError, NotFoundError
from warmkiln.v1.inference_pb2 import ChangeOutcome
from warmkiln_service.models.sources.source import DEMO_FOLDER
from warmkiln_service.pipeline.model import Model

PROMPT, STEPS = "a red circle", 3
UNET = f"unet/{checkpoints.WEIGHTS}"


@pytest.fixture
def replica(compiler, demo_copy, tmp_path):
    @contextmanager
    def start(**settings):
        edits, settings = {}, {"models": {"rolled": str(demo_copy)}} | settings
        server = inference_server(tmp_path / "data", edits=edits, **settings)
        with server as address, Client(address) as kiln:
            kiln.edits = edits
            kiln.draw = partial(kiln.generate, PROMPT, steps=STEPS, seed=1, guidance_scale=3)
            yield kiln

    return start


def said(changes):
    return {c.name: ChangeOutcome.Name(c.outcome).removeprefix("CHANGE_OUTCOME_") for c in changes}


def failed_reload(kiln, message):
    events = []
    with pytest.raises(FailedPreconditionError, match=message):
        kiln.reload(on_event=events.append)
    return [each.change for each in events if each.HasField("change")]


@pytest.mark.slow
def test_a_model_rolls_forward_and_back_under_load(replica, compiler, demo_copy, tmp_path):
    versions = DEMO_FOLDER, checkpoints.write_fine_tune(tmp_path / "tuned")
    expected = {
        checkpoints.load(each, tmp_path / "oracle").hash: [
            oracle(PROMPT, seed, diffusers_pipeline(each), STEPS) for seed in range(2)
        ]
        for each in versions
    }
    old, new = expected
    assert psnr(expected[old][0], expected[new][0]) < EQUAL_DB
    stop, served = threading.Event(), []

    def call(seed):
        while not stop.is_set():
            served.append((seed, kiln.draw(seed=seed, miss_policy="fail")))

    with replica() as kiln, ThreadPoolExecutor(3) as callers:
        kiln.compile(batch_sizes=[1, 2])
        builds, calls = len(compiler.builds), [callers.submit(call, n % 2) for n in range(3)]
        try:
            for folder, digest in [(versions[1], new), (versions[0], old)] * 2:
                count = len(served)
                eventually(lambda count=count: len(served) > count + 3)
                shutil.copytree(folder, demo_copy, dirs_exist_ok=True)  # in place, as `cp` does
                (change,) = kiln.reload()
                assert (said([change]), change.hash) == ({"rolled": "UPDATED"}, digest)
                after = kiln.draw(batch_size=2, miss_policy="fail")
                assert (after.model_hash, outcomes(after.engines)) == (digest, ["LOADED"] * 2)
        finally:
            stop.set()
        assert [each.exception() for each in calls] == [None] * 3
    assert len(compiler.builds) == builds
    assert {result.model_hash for _, result in served} == {old, new}
    for seed, result in served:
        assert psnr(result.images[0], expected[result.model_hash][seed]) >= EQUAL_DB + 10


def test_a_running_request_ends_on_the_old_weights_and_then_they_go(replica, compiler, demo_copy):
    def alive():
        gc.collect()
        return {m.hash for m in gc.get_objects() if type(m) is Model and m.name == "leaving"}

    with replica(models={"leaving": str(demo_copy)}) as kiln, ThreadPoolExecutor(1) as caller:
        before = kiln.draw(width=64, miss_policy="wait")
        compiler.may_finish.clear()
        waiting = caller.submit(kiln.draw, miss_policy="wait")
        eventually(lambda: len(kiln.list_engines()) == 4)
        checkpoints.fine_tune(demo_copy, ["unet"])
        (change,) = kiln.reload()
        assert alive() == {before.model_hash, change.hash}
        compiler.may_finish.set()
        assert waiting.result().model_hash == before.model_hash
        assert psnr(waiting.result().images[0], oracle(PROMPT, 1, steps=STEPS)) >= EQUAL_DB
        eventually(lambda: alive() == {change.hash}, 30)
        components = sorted(each.component for each in kiln.list_engines())
        assert components == ["denoiser", "vae_decoder", "vae_decoder"]  # the VAE is the same
        assert outcomes(kiln.draw(width=64, miss_policy="fail").engines) == ["LOADED"] * 2


def with_nan(path):
    checkpoints.edit_weights(path, lambda tensors: tensors["conv_out.bias"].fill_(float("nan")))


@pytest.mark.parametrize(
    ("spoil", "backend", "message"),
    [
        (lambda path: os.truncate(path, 100_000), "auto", "truncated"),
        (lambda path: shutil.rmtree(path.parents[1]), "eager", "does not exist"),
        (with_nan, "auto", "NaN"),
        (with_nan, "eager", "NaN"),
    ],
)
def test_a_spoilt_file_changes_nothing_before_or_after_a_reload(
    replica, demo_copy, tmp_path, spoil, backend, message
):
    with replica(backend=backend) as kiln:
        before = kiln.draw(miss_policy="wait")
        spoil(demo_copy / UNET)
        assert kiln.draw().files == before.files
        (change,) = failed_reload(kiln, f"old version is still served.*{message}")
        assert (said([change]), change.hash) == ({"rolled": "FAILED"}, before.model_hash)
        assert str(tmp_path) not in change.error
        assert (kiln.draw().files, kiln.catalogue().failures) == (before.files, [])
        assert kiln.draw(width=64).model_hash == before.model_hash
        shutil.copytree(DEMO_FOLDER, demo_copy, dirs_exist_ok=True)
        assert said(kiln.reload()) == {"rolled": "UNCHANGED"}


@pytest.mark.slow
def test_names_and_their_settings_follow_the_config(replica, demo_copy):
    with replica(models={"a": "demo", "b": "demo", "c": "demo"}) as kiln:
        changed = {"source": "demo", "defaults": {"width": 64}}
        kiln.edits["models"] = {"new": str(demo_copy / "none"), "a": "demo", "b": changed}
        kiln.edits["models"]["d"] = str(checkpoints.fine_tune(demo_copy))
        kiln.edits["warmup"] = "d:96x96"
        assert said(failed_reload(kiln, "model 'new' failed: .*does not exist")) == {
            "new": "FAILED",
            "a": "UNCHANGED",
            "b": "UPDATED",
            "c": "REMOVED",
            "d": "ADDED",
        }
        assert kiln.draw().engines[0].model == "a", "the default stays while the new one fails"
        assert kiln.draw(model="b").images[0].size == (64, 128)
        warmed = kiln.draw(model="d", width=96, height=96, miss_policy="fail")
        assert outcomes(warmed.engines) == ["LOADED"] * 2
        with pytest.raises(NotFoundError):
            kiln.draw(model="c")

        kiln.edits["models"] = {"typo": "no such folder"}
        failed_reload(kiln, "changed nothing: no model would be left")
        assert [each.name for each in kiln.list_models()] == ["a", "b", "d"]
        kiln.edits.clear()
        kiln.edits["max_steps"], events = 2, []
        kiln.reload(on_event=events.append)
        assert events[0].warning == "max_steps has changed, and takes effect at the next start"
        assert kiln.draw(model="c").images


def test_reloads_at_once_all_end_with_the_newest_files(replica, demo_copy):
    with replica(backend="eager") as kiln, ThreadPoolExecutor(6) as callers:
        checkpoints.fine_tune(demo_copy)
        changes = list(itertools.chain(*callers.map(lambda _: kiln.reload(), range(6))))
        assert {each.hash for each in changes} == {kiln.draw().model_hash}


def test_a_lora_keeps_its_version_until_a_reload_proves_the_next(replica, zoo, tmp_path):
    ink, oil, foreign = (zoo.home / f"loras/{n}.safetensors" for n in ("ink", "oil", "xl-ink"))
    (folder := tmp_path / "loras").mkdir()
    file = shutil.copy(ink, folder / "style.safetensors")
    with replica(
        models={"sd": str(zoo.home / "sd")}, lora_dir=folder, loras={"oil": str(oil)}
    ) as kiln:
        draw = partial(kiln.generate, **request_for("sd", loras=["style"], miss_policy="wait"))
        first, second = draw(), draw(loras=["oil"])
        with file.open("r+b") as writing:  # half of one and half of the other is a valid file
            writing.write(oil.read_bytes()[: oil.stat().st_size // 2])
        assert (during := draw()).files == first.files
        assert "a reload picks the change up" in during.warnings[0]

        nan = {n: t * float("nan") for n, t in load_file(ink).items()}
        for spoil, message in (
            (lambda: os.truncate(file, 2000), "truncated"),
            (lambda: shutil.copy(foreign, file), "another architecture"),
            (lambda: loras.save(nan, file), "NaN"),
        ):
            spoil()
            assert said(failed_reload(kiln, message))["style"] == "FAILED"
            assert (draw().files, draw().lora_hashes) == (first.files, first.lora_hashes)

        shutil.copy(oil, file)
        assert said(kiln.reload()) == {"sd": "UNCHANGED", "oil": "UNCHANGED", "style": "UPDATED"}
        after = draw()
        assert (after.lora_hashes, after.warnings) == ({"style": second.lora_hashes["oil"]}, [])
        assert psnr(after.images[0], second.images[0]) > 99 > psnr(after.images[0], first.images[0])
        file.unlink()
        assert draw().files == after.files
        assert said(kiln.reload())["style"] == "REMOVED"
        with pytest.raises(NotFoundError):
            draw()


def test_a_vae_and_a_controlnet_roll_with_their_engines(replica, zoo, tmp_path):
    for name in ("sharp", "edges"):
        shutil.copytree(zoo.home / name, tmp_path / name)
    named = {"vaes": {"v": str(tmp_path / "sharp")}, "controlnets": {"c": str(tmp_path / "edges")}}
    request = request_for("sd", vae="v", **control("c"))
    with replica(models={"sd": str(zoo.home / "sd")}, **named) as kiln:
        before = kiln.generate(**request, miss_policy="wait")
        checkpoints.fine_tune(tmp_path, ["sharp", "edges"])
        assert said(kiln.reload()) == {"v": "UPDATED", "c": "UPDATED", "sd": "UNCHANGED"}
        after = kiln.generate(**request, miss_policy="fail")
        assert outcomes(after.engines) == ["LOADED"] * 3
        assert psnr(before.images[0], after.images[0]) < EQUAL_DB
        replaced = {use.key for use in before.engines} - {use.key for use in after.engines}
        assert len(replaced) == 2
        eventually(lambda: replaced.isdisjoint(each.key for each in kiln.list_engines()), 30)


@pytest.mark.slow
def test_every_family_passes_its_trial(replica, zoo):
    with replica(backend="eager") as kiln:
        kiln.edits |= zoo.settings()
        changes = said(kiln.reload())
    assert changes.pop("rolled") == "REMOVED"
    assert set(changes.values()) == {"ADDED"}
    assert changes.keys() > zoo.settings()["models"].keys()
