"""Sizes from headers, blocks of real modules, and `warmkiln plan`."""

import json
import shutil

import pytest
import torch
from diffusers import TorchAoConfig, UNet2DConditionModel
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import WEIGHTS, edit_json, load, write_tiny_sd2
from tests.support.modules import whole
from tests.support.pictures import EQUAL_DB, diffusers_pipeline, oracle, psnr
from tests.support.servers import inference_server
from warmkiln import Client
from warmkiln.cli import main
from warmkiln_service.config.settings import Settings
from warmkiln_service.memory.blocks import Cuts, blocks_of
from warmkiln_service.models.sources.source import DEMO_FOLDER
from warmkiln_service.models.sources.weight_store import WeightStore


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    def run(*flags):
        usual = "--device=cpu", "--precision=fp32"
        with monkeypatch.context() as patch:
            patch.delattr(WeightStore, "pin")  # it must not read any weights
            assert main(["plan", f"--data-dir={tmp_path}", "--json", *usual, *flags]) == 0
        return {each["part"]: each for each in json.loads(capsys.readouterr().out)["parts"]}

    return run


def resave(folder, change):
    file = folder / "unet" / WEIGHTS
    tensors = change({name: each.clone() for name, each in load_file(file).items()})
    save_file(tensors, file)
    return sum(each.nbytes for each in tensors.values())


def in_fp8(tensors):
    return {n: t.to(torch.float8_e4m3fn if t.ndim > 1 else torch.half) for n, t in tensors.items()}


def test_the_plan_is_what_a_server_then_holds(plan, tmp_path):
    settings = {"offload": "balanced", "high_watermark": "5MB", "low_watermark": "5MB"}
    parts = plan(
        "--model=demo",
        *(f"--{k.replace('_', '-')}={v}" for k, v in settings.items()),
    )
    unet = parts["unet"]
    assert sum(unet["places"].values()) == unet["memory_bytes"] == 2 * unet["file_bytes"]
    assert unet["places"].keys() == {"cpu", "disk"}
    assert "high watermark" in unet["eager_reason"]
    with inference_server(tmp_path, backend="eager", **settings) as address:
        Client(address).generate("a red circle", steps=1)
        held = {each.part: each.size_bytes for each in Client(address).server_info().residents}
    assert held == {name: each["places"]["cpu"] for name, each in parts.items()}


def test_a_gpu_can_be_planned_for_without_one(plan):
    flags = "--device=cuda", "--max-memory=0=4MB,1=1MB,cpu=1MB", "--device-map=sequential"
    assert plan(*flags)["unet"]["places"].keys() == {"cuda:0", "cuda:1", "ram", "disk"}


def test_the_json_of_a_plan_keeps_its_keys(plan):
    sizes = {"file_bytes", "memory_bytes", "places"}
    assert plan()["unet"].keys() == {"model", "part", "precision", "stays", "eager_reason", *sizes}


def test_flux_at_bf16_takes_what_its_files_do(plan, zoo, tmp_path):
    """FLUX.1-dev's sizes, from its configs alone."""
    folder = shutil.copytree(zoo.home / "flux", tmp_path / "flux", ignore=only_weights)
    blocks = {"num_layers": 19, "num_single_layers": 38, "axes_dims_rope": (16, 56, 56)}
    heads = {"attention_head_dim": 128, "num_attention_heads": 24}
    prompts = {"joint_attention_dim": 4096, "pooled_projection_dim": 768}
    edit_json(folder / "transformer/config.json", **blocks, **heads, **prompts)
    t5 = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    edit_json(folder / "text_encoder_2/config.json", vocab_size=32128, **t5)
    clip = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
    edit_json(folder / "text_encoder/config.json", vocab_size=49408, **clip)
    vae = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
    edit_json(folder / "vae/config.json", **vae)
    for flags in (
        ["--precision=bf16"],
        ["--precision=auto", "--device=cuda", "--memory-budget=70GB"],
    ):
        parts = plan(f"--model={folder}", *flags).values()
        assert {each["precision"] for each in parts} == {"bf16"}
        assert 33e9 < sum(each["memory_bytes"] for each in parts) < 34e9


def only_weights(folder, names):
    return [name for name in names if name.endswith(".safetensors")]


def test_an_fp8_file_has_its_true_size_and_loads(plan, tmp_path):
    folder = write_tiny_sd2(tmp_path / "sd2")
    wide, size = plan(f"--model={folder}")["unet"], resave(folder, in_fp8)
    widened = plan(f"--model={folder}")["unet"]
    kept = plan(f"--model={folder}", "--storage=unet=fp8")["unet"]
    assert (widened["file_bytes"], widened["memory_bytes"]) == (size, wide["file_bytes"])
    assert size < kept["memory_bytes"] < 1.1 * size
    loaded = whole(load(folder, tmp_path).held["unet"].weights).state_dict()
    assert all(loaded[n].equal(t.float()) for n, t in load_file(folder / "unet" / WEIGHTS).items())


def test_packed_weights_count_by_their_bytes_with_their_scales(plan, demo_copy):
    def packed(tensors):
        nibbles = {n: torch.zeros(t.numel() // 2, 1, dtype=torch.uint8) for n, t in tensors.items()}
        return nibbles | {
            f"{n}.absmax": torch.ones(t.numel() // 64 + 1) for n, t in tensors.items()
        }

    size = resave(demo_copy, packed)
    edit_json(demo_copy / "unet/config.json", quantization_config={"load_in_4bit": True})
    unet = plan(f"--model={demo_copy}")["unet"]
    assert (unet["file_bytes"], unet["memory_bytes"], unet["places"]) == (size, size, {"cpu": size})


@pytest.mark.parametrize("model", ["sdxl", "sd3", "flux"])
def test_every_tensor_is_in_one_block_however_it_is_cut(zoo, tmp_path, model):
    for part in load(zoo.home / model, tmp_path).held.values():
        for most in (0, 50_000, 1 << 30) if part.weights else ():
            blocks = blocks_of(part.weights, "fp16", Cuts(most, buffers_move=most == 0))
            names = [name for each in blocks for name in (*each.staying, *each.movable)]
            assert sorted(names) == sorted(part.weights.sources)
            assert sum(b.size for b in blocks) == sum(
                part.weights.size_of(n, "fp16") for n in names
            )


def test_tied_weights_and_unsplit_classes_stay_together(zoo, tmp_path):
    weights = load(zoo.home / "flux", tmp_path).held["text_encoder_2"].weights
    paths = [each.paths for each in blocks_of(weights, "fp32", Cuts(0, unsplit=["T5Block"]))]
    assert {("shared", "encoder.embed_tokens"), ("encoder.block.0",)} <= set(paths)
    module = whole(weights)
    assert module.shared.weight is module.encoder.embed_tokens.weight


def test_a_model_has_the_servers_placing_unless_it_has_its_own(tmp_path):
    own = {"mapped": {"device_map": "auto"}, "grouped": {"offload": "group"}, "plain": {}}
    models = {name: {"source": "demo", **table} for name, table in own.items()}
    settings = Settings(models=models, offload="model", non_blocking=True)
    found = [settings.of_model(name) for name in models]
    assert [(each.offload, each.device_map, each.non_blocking) for each in found] == [
        *(("none", "auto", True), ("group", None, True), ("model", None, True))
    ]


def test_a_checkpoint_that_torchao_quantised_is_served_whole(plan, demo_copy, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    config = TorchAoConfig(Int8WeightOnlyConfig(version=2))
    unet = UNet2DConditionModel.from_pretrained(DEMO_FOLDER / "unet", quantization_config=config)
    unet.save_pretrained(demo_copy / "unet")
    expected = oracle("a red circle", 1, diffusers_pipeline(demo_copy), steps=2)
    with inference_server(tmp_path, models={"int8": str(demo_copy)}, build="never") as address:
        result = Client(address).generate("a red circle", seed=1, steps=2, guidance_scale=3)
        held = {each.part: each.size_bytes for each in Client(address).server_info().residents}
    assert psnr(result.images[0], expected) >= EQUAL_DB
    assert "quantised" in result.engines[0].reason
    assert held["unet"] == plan(f"--model={demo_copy}")["unet"]["memory_bytes"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backend=inducter"], "did you mean 'inductor'"),
        (["--backend=inducter", "--device=cuda", "--memory-budget=8GB"], "did you mean 'inductor'"),
        (["--backend=onnxruntime", "--precision=bf16"], "which onnxruntime lacks"),
    ],
)
def test_a_plan_refuses_the_backend_that_a_server_would(tmp_path, capsys, flags, message):
    assert main(["plan", f"--data-dir={tmp_path}", "--device=cpu", *flags]) != 0
    assert message in capsys.readouterr().err
