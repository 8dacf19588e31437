"""Models by hub id, from a stand-in for the hub on loopback."""

import os
import shutil
import subprocess
import sys

import huggingface_hub.constants
import pytest
from safetensors.torch import save_file

from tests.support.checkpoints import WEIGHTS, load, write_fine_tune
from tests.support.hub import hub_server
from tests.support.servers import inference_server
from tests.support.single_files import configs_alone, original_checkpoint
from warmkiln import Client, WarmkilnError


@pytest.fixture(autouse=True)
def own_downloads(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def tuned(tmp_path):
    return write_fine_tune(tmp_path / "tuned", parts=["unet"])


def test_one_copy_of_the_weights_is_downloaded(demo_copy, tmp_path, monkeypatch):
    expected = load("demo", tmp_path / "other").hash
    for spare in ("unet/diffusion_pytorch_model.bin", "v1-5-pruned.ckpt", "unet/code.py"):
        (demo_copy / spare).write_text(f"{spare} is not wanted")
    with hub_server({"studio/shapes": demo_copy}, monkeypatch) as downloads:
        assert load("studio/shapes", tmp_path).hash == expected
        with pytest.raises(WarmkilnError, match="not a folder here, and the hub did not supply it"):
            load("studio/unknown", tmp_path)
    assert {name for name in downloads if not name.endswith(".json")} == {
        f"unet/{WEIGHTS}",
        f"vae/{WEIGHTS}",
        "text_encoder/model.safetensors",
    }
    assert not list((tmp_path / "weights/files").iterdir())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load("studio/shapes", tmp_path).hash == expected


def test_a_revision_and_a_variant_choose_the_weights(demo_copy, tuned, tmp_path, monkeypatch):
    usual, other = load(demo_copy, tmp_path).hash, load(tuned, tmp_path).hash
    shutil.copy(
        tuned / "unet" / WEIGHTS, demo_copy / "unet/diffusion_pytorch_model.ema.safetensors"
    )
    with hub_server({"studio/shapes": demo_copy, "studio/shapes@v2": tuned}, monkeypatch):
        assert load("studio/shapes", tmp_path, variant="ema").hash == other
        assert load("studio/shapes", tmp_path).hash == usual != other
        assert load("studio/shapes@v2", tmp_path).hash == other
        assert load("studio/shapes", tmp_path, revision="v2").hash == other
        with pytest.raises(WarmkilnError, match="Check the name, the revision"):
            load("studio/shapes@v3", tmp_path)


def test_a_variant_that_no_part_has_is_refused(demo_copy, tmp_path):
    with pytest.raises(WarmkilnError, match="no weights of the variant 'fp61'"):
        load(demo_copy, tmp_path, variant="fp61")


@pytest.mark.slow
def test_fetch_with_a_token_lets_a_server_start_offline(zoo, tuned, tmp_path, monkeypatch):
    files = configs_alone(zoo.home / "sd", tmp_path / "files")
    save_file(original_checkpoint(zoo.home / "sd", 1), files / "one.safetensors")
    (tmp_path / "token").write_text("hf_secret\n", "utf-8-sig", newline="\r\n")
    settings = {
        "models": {
            "shapes": "studio/shapes@v2",
            "one": {"source": "studio/files/one.safetensors", "config": "studio/files"},
        },
        "vaes": {"sharp": "studio/sharp"},
        "controlnets": {"edges": "studio/edges"},
    }
    flags = [
        *("--model=shapes=studio/shapes@v2", "--model=one=studio/files/one.safetensors"),
        *("--model-setting=one.config=studio/files", f"--data-dir={tmp_path}"),
        *("--vae=sharp=studio/sharp", "--controlnet=edges=studio/edges"),
        f"--hub-token-file={tmp_path / 'token'}",
    ]
    held = {f"studio/{name}": zoo.home / name for name in ("sharp", "edges")}
    held |= {"studio/shapes@v2": tuned, "studio/files": files}
    with hub_server(held, monkeypatch, token="hf_secret") as downloads:
        with pytest.raises(WarmkilnError, match="a private model needs"):
            load("studio/shapes@v2", tmp_path)
        with (
            pytest.raises(WarmkilnError, match="run `warmkiln fetch`"),
            inference_server(tmp_path, offline=True, hub_token="hf_secret", **settings),
        ):
            pass
        command = [sys.executable, "-m", "warmkiln", "fetch", *flags]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
        assert (done.returncode, done.stdout.count(" is ready")) == (0, 4), done.stderr
        assert "hf_secret" not in done.stdout + done.stderr
        downloads.clear()
        with inference_server(tmp_path, backend="eager", offline=True, **settings) as address:
            repository = Client(address).catalogue()
    assert (downloads, list(repository.failures)) == ([], [])
    assert repository.models[0].model_hash == load(tuned, tmp_path).hash
    assert (repository.models[1].vaes, repository.models[1].controlnets) == (["sharp"], ["edges"])
