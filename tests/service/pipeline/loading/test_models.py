import functools
import json
import os
import re
import shutil

import psutil
import pytest
import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import load_file

from tests.support.checkpoints import (
    WEIGHTS,
    add_safety_checker,
    edit_json,
    edit_weights,
    fine_tune,
    load,
    write_tiny_sd2,
)
from tests.support.modules import whole
from warmkiln import WarmkilnError
from warmkiln_service.models.sources.weight_store import WeightStore
from warmkiln_service.pipeline.proxies.modules import proxy_module


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return load("demo", tmp_path_factory.mktemp("data"))


def module_of(model, part):
    return whole(model.held[part].weights)


def same_weights(first, second):
    ours, theirs = (module_of(model, "unet").state_dict() for model in (first, second))
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_the_demo_is_under_8_mb(demo_copy):
    assert sum(file.stat().st_size for file in demo_copy.rglob("*")) < 8_000_000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_saved_elsewhere_has_the_same_hash(demo, demo_copy, tmp_path, encoding):
    edit_json(demo_copy / "unet/config.json", _name_or_path="C:\\m", _diffusers_version="0.30.0")
    for file in demo_copy.rglob("*.json"):
        file.write_text(
            json.dumps(json.loads(file.read_text()), indent=4), encoding, newline="\r\n"
        )
    (demo_copy / "unet/.DS_Store").write_bytes(b"\0")
    assert load(demo_copy.rename(tmp_path / "my model é"), tmp_path).hash == demo.hash


def test_an_overwritten_checkpoint_is_a_new_model_and_leaves_the_loaded_one_alone(tmp_path):
    folder = write_tiny_sd2(tmp_path / "model")  # fp32, so its weights stay mapped
    file = folder / "unet" / WEIGHTS
    before, dates = load(folder, tmp_path), file.stat()
    bias = module_of(before, "unet").conv_in.bias.clone()
    fine_tune(folder, parts=["unet"])
    os.utime(file, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    after = load(folder, tmp_path)
    assert after.hash != before.hash
    assert not same_weights(before, after)
    assert after.part_hashes["vae"] == before.part_hashes["vae"]
    file.write_bytes(b"")
    assert torch.equal(module_of(before, "unet").conv_in.bias, bias)
    assert len(list((tmp_path / "weights/files").iterdir())) == 3


def test_a_restart_does_not_read_the_weights_again(tmp_path, monkeypatch):
    first = load("demo", tmp_path)
    monkeypatch.delattr(WeightStore, "_read")
    assert load("demo", tmp_path).hash == first.hash


@pytest.mark.parametrize("form", ["fp16 variant", "pickle", "shards"])
def test_other_forms_of_weights_load_the_same(demo, demo_copy, tmp_path, form):
    file = demo_copy / "unet" / WEIGHTS
    if form == "pickle":
        torch.save(load_file(file), file.with_suffix(".bin"))
    elif form == "shards":
        unet = UNet2DConditionModel.from_pretrained(file.parent)
        unet.save_pretrained(file.parent, max_shard_size="2MB")
    else:
        shutil.copy(file, file.with_suffix(".fp16.safetensors"))
    file.unlink(missing_ok=True)
    assert same_weights(load(demo_copy, tmp_path), demo)


def test_a_pickle_runs_no_code(demo_copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = demo_copy / "unet" / WEIGHTS
    torch.save({"weight": Payload()}, file.with_suffix(".bin"))
    file.unlink()
    with pytest.raises(WarmkilnError, match="unet did not load"):
        load(demo_copy, tmp_path)
    assert not (tmp_path / "ran").exists()


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


DAMAGE = {
    "does not exist": shutil.rmtree,
    "has no model_index.json": lambda f: (f / "model_index.json").unlink(),
    "model_index.json is not valid JSON": lambda f: truncate(f / "model_index.json"),
    "config.json is not a JSON object": lambda f: (f / "vae/config.json").write_text("[]"),
    "vae/config.json is missing": lambda f: shutil.rmtree(f / "vae"),
    "scheduler is missing": lambda f: shutil.rmtree(f / "scheduler"),
    "unet has no .safetensors": lambda f: (f / "unet" / WEIGHTS).unlink(),
    "unet/diffusion_pytorch_model.safetensors is truncated": lambda f: truncate(
        f / "unet" / WEIGHTS
    ),
    "text_encoder/model.safetensors is truncated": lambda f: truncate(
        f / "text_encoder/model.safetensors"
    ),
    "vae did not load": lambda f: edit_json(f / "vae/config.json", latent_channels=8),
    "such as conv_in.bias": lambda f: edit_weights(
        f / "unet" / WEIGHTS, lambda tensors: tensors.pop("conv_in.bias")
    ),
    "git lfs pull": lambda f: (f / "unet" / WEIGHTS).write_text("version https://git-lfs.git"),
    "tokenizer has no vocabulary": lambda f: (f / "tokenizer/tokenizer.json").unlink(),
    "code is never run": lambda f: edit_json(f / "model_index.json", _class_name="MyPipeline"),
    "scheduler 'system'": lambda f: edit_json(f / "model_index.json", scheduler=["os", "system"]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_gets_one_line_that_names_it(demo_copy, tmp_path, message):
    DAMAGE[message](demo_copy)
    with pytest.raises(WarmkilnError, match=message) as caught:
        load(demo_copy, tmp_path)
    assert "\n" not in str(caught.value)


def test_models_that_could_never_draw_are_refused_at_load(demo_copy, tmp_path):
    with pytest.raises(WarmkilnError, match="takes 8 channels"):
        load(write_tiny_sd2(tmp_path / "inpainting", in_channels=8), tmp_path)
    shutil.copytree(
        tmp_path / "inpainting/text_encoder", demo_copy / "text_encoder", dirs_exist_ok=True
    )
    with pytest.raises(WarmkilnError, match="text_encoder is not 64 wide"):
        load(demo_copy, tmp_path)


def test_the_hash_that_callers_pin_and_caches_hold_never_changes(demo):
    assert demo.hash == "db02d29558abc3e1b5ba447e7225632436ebb9ca08874ec6c44a12b4e8abe56a"


def test_a_proxy_module_looks_like_its_module_and_cannot_recast_it(demo):
    vae = module_of(demo, "vae")
    double = proxy_module(vae, vae.device, decode=lambda latents: "intercepted")
    assert isinstance(double, type(vae))
    assert double.config is vae.config
    assert double.to(torch.float16).decode(None) == "intercepted"
    assert double.dtype == next(vae.parameters()).dtype == torch.float32


def test_a_checkpoint_laid_out_as_in_2022_loads_whole(tmp_path):
    """Most published SD 1.x and 2.x folders have these older names and files."""
    folder = write_tiny_sd2(tmp_path / "model")
    add_safety_checker(folder, 2.0)
    modern = load(folder, tmp_path)

    def rename(part, file, *changes):
        def apply(tensors):
            for name in list(tensors):
                old = functools.reduce(lambda text, change: re.sub(*change, text), changes, name)
                tensors[old] = tensors.pop(name)

        edit_weights(folder / part / file, apply)

    attention = {"to_q": "query", "to_k": "key", "to_v": "value", r"to_out\.0": "proj_attn"}
    rename("vae", WEIGHTS, *attention.items())
    rename("text_encoder", "model.safetensors", (r"^(text_model\.)?", "text_model."))
    rename("safety_checker", "model.safetensors", (r"^(vision_model\.)+", "vision_model." * 2))
    edit_weights(
        folder / "text_encoder/model.safetensors",
        lambda tensors: tensors.update(
            {"text_model.embeddings.position_ids": torch.arange(77)[None]}
        ),
    )
    pieces = json.loads((folder / "tokenizer/tokenizer.json").read_text())["model"]
    (folder / "tokenizer/tokenizer.json").unlink()
    (folder / "tokenizer/vocab.json").write_text(json.dumps(pieces["vocab"]))
    merges = ["#version: 0.2", *map(" ".join, pieces["merges"]), ""]
    (folder / "tokenizer/merges.txt").write_text("\n".join(merges), newline="\r\n")
    (folder / "scheduler/scheduler_config.json").write_text(
        '{"_class_name": "PNDMScheduler", "beta_schedule": "scaled_linear", "skip_prk_steps": true}'
    )
    edit_json(folder / "model_index.json", scheduler=["diffusers", "PNDMScheduler"])
    with pytest.warns(FutureWarning, match="steps_offset"):
        old = load(folder, tmp_path)
    for part in ("vae", "text_encoder", "safety_checker"):
        torch.testing.assert_close(
            module_of(old, part).state_dict(), module_of(modern, part).state_dict()
        )
    assert old.prompts.tokenize("A red circle.") == modern.prompts.tokenize("A red circle.")
    assert old.parts["scheduler"].config.steps_offset == 1


def test_weights_that_are_let_go_leave_memory_and_come_back_the_same(tmp_path):
    model = load("demo", tmp_path)  # it is stored at fp16, so no file holds its fp32 tensors
    weights = model.held["unet"].weights

    def total(module):
        return sum(each.double().sum().item() for each in module.parameters())

    def resident():
        maps = psutil.Process().memory_maps()
        return sum(each.rss for each in maps if str(tmp_path) in each.path)

    before = total(whole(weights))
    weights.widen_on_disk(tmp_path)
    unet = whole(weights)
    assert total(unet) == before
    held = resident()
    weights.let_go()
    assert held - resident() > sum(each.nbytes for each in unet.parameters()) / 2
    assert total(unet) == before
