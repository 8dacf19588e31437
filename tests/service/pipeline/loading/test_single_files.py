"""Checkpoints as one file, against diffusers' pipeline for the folder that each was made from."""

import os

import pytest
import torch
from safetensors.torch import save_file

from tests.support.cases import request_for
from tests.support.checkpoints import edit_json, load
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.single_files import configs_alone, original_checkpoint, original_vae
from warmkiln import Client, FailedPreconditionError, WarmkilnError
from warmkiln_service.models.formats import conversion


def draw(home, model, **settings):
    with inference_server(home, backend="eager", models={model: settings}) as address:
        return Client(address).generate(**request_for(model)).images[0]


@pytest.fixture
def file(zoo, tmp_path):
    """With its configs in a folder beside it."""
    configs_alone(zoo.home / "sd", tmp_path / "My Model é")
    save_file(original_checkpoint(zoo.home / "sd", 1), path := tmp_path / "My Model é.safetensors")
    return path


@pytest.mark.parametrize(("model", "version"), [("sd", 1), ("sd", 2), ("sdxl", "xl")])
def test_each_layout_equals_diffusers(zoo, tmp_path, model, version):
    save_file(original_checkpoint(zoo.home / model, version), path := tmp_path / "m.safetensors")
    configs = configs_alone(zoo.home / model, tmp_path / "configs")
    image = draw(tmp_path, model, source=str(path), config=str(configs))
    assert psnr(image, zoo.draw(**request_for(model))) > 55


@pytest.mark.parametrize("told_by", ["a tensor", "metadata", "yaml", "the operator", "nothing"])
def test_v_prediction_is_found_where_people_put_it(zoo, file, tmp_path, told_by):
    edit_json(file.with_suffix("") / "scheduler/scheduler_config.json", prediction_type="epsilon")
    mark = {"v_pred": torch.zeros(0)} if told_by == "a tensor" else {}
    metadata = {"modelspec.prediction_type": "v"} if told_by == "metadata" else None
    save_file(original_checkpoint(zoo.home / "sd", 2) | mark, file, metadata)
    if told_by == "yaml":
        text = 'model:\n  params:\n    parameterization: "v"  # 768\n'
        file.with_suffix(".yaml").write_text(text, "utf-8-sig", newline="\r\n")
    settings = {"prediction_type": "v_prediction"} if told_by == "the operator" else {}
    likeness = psnr(
        draw(tmp_path, "sd", source=str(file), **settings), zoo.draw(**request_for("sd"))
    )
    assert likeness < EQUAL_DB if told_by == "nothing" else likeness > 55


def test_a_ckpt_is_the_same_model_and_runs_no_code(zoo, file, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    held = {"state_dict": original_checkpoint(zoo.home / "sd", 1), "global_step": 7}
    torch.save(held, ckpt := file.with_suffix(".ckpt"))
    assert load(ckpt, tmp_path).hash == load(file, tmp_path).hash
    torch.save(held | {"callbacks": Payload()}, ckpt)
    with pytest.raises(WarmkilnError, match="could run code"):
        load(ckpt, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_it_is_converted_once_and_again_when_overwritten(zoo, file, tmp_path, monkeypatch):
    before = draw(tmp_path, "sd", source=str(file))
    with monkeypatch.context() as patch:
        patch.delattr(conversion, "write_shards")
        assert draw(tmp_path, "sd", source=str(file)) == before
    tuned = {name: 1.1 * each for name, each in original_checkpoint(zoo.home / "sd", 1).items()}
    save_file(tuned, file)
    assert psnr(draw(tmp_path, "sd", source=str(file)), before) < EQUAL_DB
    assert len(list((tmp_path / "weights/converted").iterdir())) == 1


def test_a_vae_in_one_file_can_be_a_models_own(zoo, tmp_path):
    configs_alone(zoo.home / "sharp", tmp_path / "sharp")
    vae = {name: each.contiguous() for name, each in original_vae(zoo.home / "sharp").items()}
    save_file(vae, path := tmp_path / "sharp.safetensors")
    image = draw(tmp_path, "sd", source=str(zoo.home / "sd"), vae=str(path))
    assert psnr(image, zoo.draw(**request_for("sd", vae="sharp"))) > 55


def test_each_bad_model_says_what_it_is_and_the_others_are_served(zoo, file, tmp_path):
    whole, lora = file.read_bytes(), (zoo.home / "loras/ink.safetensors").read_bytes()
    torch.save(original_checkpoint(zoo.home / "sd", 1), ckpt := tmp_path / "whole.ckpt")
    bad = {
        "cut.safetensors": (whole[:-1000], "is truncated"),
        "cut.ckpt": (ckpt.read_bytes()[:-1000], "is truncated"),
        "pointer.safetensors": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        "style.safetensors": (lora, "is a LoRA, not a model"),
        "page.safetensors": (b"\n<!DOCTYPE html>", "is a web page"),
        "alone.safetensors": (whole, "set the model's `flavor`"),
    }
    for name, (data, _) in bad.items():
        (tmp_path / name).write_bytes(data)
    models = {name: str(tmp_path / name) for name in bad} | {"sd": str(file)}
    models["mixed"] = {"source": str(file), "config": str(zoo.home / "sdxl")}
    messages = {name: message for name, (_, message) in bad.items()} | {"mixed": "does not hold"}
    with inference_server(tmp_path, backend="eager", offline=True, models=models) as address:
        kiln = Client(address)
        assert {failure.name for failure in kiln.catalogue().failures} == messages.keys()
        for name, message in messages.items():
            with pytest.raises(FailedPreconditionError, match=message) as caught:
                kiln.generate("a", model=name)
            assert str(tmp_path) not in str(caught.value)
        assert (
            psnr(kiln.generate(**request_for("sd")).images[0], zoo.draw(**request_for("sd"))) > 55
        )
