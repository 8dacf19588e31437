"""Trainers' ways to name and join a transformer's layers, against their formulas in diffusers."""

import re

import pytest
import torch

from tests.support import quantised_files
from tests.support.loras import RANK
from tests.support.makers_names import EARLIER
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.servers import inference_server
from tests.support.trainer import Trainer
from warmkiln import Client, FailedPreconditionError

LANGUAGE_MODELS = {
    # The trainer's start of a key, and the module's own.
    "qwen-image": ("lora_te_model_language_model_layers_0_", "model.language_model.layers.0."),
    "z-image-turbo": ("text_encoders.qwen3_4b.transformer.model.layers.0.", "layers.0."),
    "klein": ("lora_te_layers_0_", "model.layers.0."),
    "krea2-turbo": ("base_model.model.text_encoder.model.layers.0.", "language_model.layers.0."),
    "flux2": ("text_encoder.language_model.model.layers.0.", "model.language_model.layers.0."),
    "ernie": ("text_encoders.transformer.model.layers.0.", "language_model.layers.0."),
}
DOUBLE, SINGLE = "transformer_blocks.0", "single_transformer_blocks.0"
QKV = [f"{DOUBLE}.attn.to_{each}" for each in "qkv"]
ALL_FOUR = f"{SINGLE}.attn.to_qkv_mlp_proj"
Q, K, V, MLP = slice(0, 32), slice(32, 64), slice(64, 96), slice(96, None)


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory):
    settings = transformer_zoo.settings("sd3", "flux", *LANGUAGE_MODELS) | {"backend": "eager"}
    server = inference_server(tmp_path_factory.mktemp("spellings"), **settings)
    with server as address, Client(address) as client:
        yield client


@pytest.fixture
def trainer(transformer_zoo):
    return lambda model, part="transformer": Trainer(transformer_zoo, model, part)


def test_kohyas_names_for_every_layer_of_sd35(kiln, trainer):
    lora, joined = trainer("sd3"), {}
    layers = (n for n, each in lora.weights.items() if each.ndim > 1 and n.endswith(".weight"))
    for name in layers:
        theirs = name.replace("attn2.to_out.0", "x_block.attn2.proj")
        theirs = re.sub(r"attn2\.to_[qkv]\.", "x_block.attn2.qkv.", theirs)
        for pattern, other in EARLIER["sd3"].items():
            theirs = re.sub(pattern, other, theirs)
        key = "lora_unet_" + theirs.removesuffix(".weight").replace(".", "_")
        joined.setdefault(key, []).append(name.removesuffix(".weight"))
    for key, paths in joined.items():
        paths = sorted(paths, key=lambda each: "qkv".find(each.removesuffix("_proj")[-1]))
        lora.pair(key, *paths, size=0.25)
    # Both of these have the shift before the scale.
    for each in ("final_layer", "joint_blocks_1_context_block"):
        key = f"lora_unet_{each}_adaLN_modulation_1.lora_up.weight"
        lora.tensors[key] = torch.cat(lora.tensors[key].chunk(2)[::-1])
    lora.check(kiln)


def test_ai_toolkits_dora(kiln, trainer):
    lora, key = trainer("klein"), "diffusion_model.double_blocks.0.img_attn.qkv"
    lora.pair(key, *QKV, ends=("lora_A", "lora_B"))
    lora.tensors[f"{key}.magnitude"] = torch.cat([lora.lengthen(each) for each in QKV])
    lora.check(kiln)


def along_its_inputs(lora):
    """OneTrainer's DoRA on a fused layer."""
    lora.pair(key := "lora_unet_double_blocks_0_img_attn_qkv", *QKV)
    weights, lengths = [lora.weights[f"{each}.weight"] for each in QKV], lora.random(1, 32).abs()
    gains = 3 * lengths / torch.cat(weights).norm(dim=0)
    for each in weights:
        each *= gains
    lora.tensors[f"{key}.dora_scale"] = 3 * lengths
    return lora


def test_a_dora_whose_columns_run_through_three_layers(kiln, trainer):
    along_its_inputs(trainer("klein")).check(kiln, scale=0.8)


def test_ai_toolkits_locon_has_a_trained_scalar_and_may_have_a_bias(kiln, trainer):
    lora, key = trainer("flux"), "lora_transformer_transformer_blocks_0_attn_to_v"
    lora.pair(key, QKV[2])
    lora.tensors[f"{key}.lora_up.weight"] *= -4
    lora.weights[f"{QKV[2]}.bias"] += 1
    lora.tensors[f"{key}.lora_up.bias"] = torch.full([32], -4.0)
    lora.tensors[f"{key}.scalar"] = torch.tensor(-0.25)
    lora.check(kiln)


def test_an_alpha_with_no_use_may_be_infinite(kiln, trainer):
    lora, key = trainer("klein"), "diffusion_model.double_blocks.0.img_attn.qkv"
    first, second, alpha = lora.random(4, 4), lora.random(24, 8) / 8, torch.tensor(9999999999)
    lora.add(torch.kron(first, second), *QKV)
    lora.add(whole := lora.random(32, 32) / 8, other := f"{DOUBLE}.attn.to_out.0")
    lora.tensors |= {f"{key}.lokr_w1": first, f"{key}.lokr_w2": second, f"{other}.diff": whole}
    lora.tensors |= {f"{each}.alpha": alpha.half() for each in (key, other)}
    lora.check(kiln)
    lora.pair(QKV[0].replace("0", "1"), QKV[0])
    lora.tensors[f"{QKV[0].replace('0', '1')}.alpha"] = alpha.half()
    with pytest.raises(FailedPreconditionError, match=r"no usable rank or alpha .*blocks\.1"):
        lora.generate(kiln)


ADDED = [f"{DOUBLE}.attn.add_{each}_proj" for each in "qkv"]
IN_SINGLE = [f"{SINGLE}.attn.to_{each}" for each in "qkv"]
SPELLINGS = {
    "diffusers' fused": (
        "qwen-image",
        {f"transformer.{DOUBLE}.attn.to_qkv": QKV, f"{DOUBLE}.attn.to_added_qkv": ADDED},
    ),
    "numbered": (
        "flux",
        {
            "transformer.double_blocks.0.img_attn.qkv.2": QKV[2:],
            "transformer.single_blocks.0.linear1.3": [f"{SINGLE}.proj_mlp"],
            "diffusion_model.single_blocks.0.linear1_qkv": IN_SINGLE,
            "transformer.img_in.proj": ["x_embedder"],
        },
    ),
    "prefixes": (
        "z-image-turbo",
        {
            "lora_unet__layers_0_attention_to_v": ["layers.0.attention.to_v"],
            "base_model.model.transformer.layers.1.attention.to_v": ["layers.1.attention.to_v"],
            "transformer.diffusion_model.layers.1.feed_forward.w2": ["layers.1.feed_forward.w2"],
        },
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(kiln, trainer, name):
    model, keys = SPELLINGS[name]
    lora = trainer(model)
    for key, paths in keys.items():
        lora.pair(key, *paths)
    lora.check(kiln)


def test_differences_of_krea_2s_norms(kiln, trainer):
    lora = trainer("krea2-turbo")
    for key, path in {
        "blocks.0.attn.qknorm.qnorm.scale": f"{DOUBLE}.attn.norm_q",
        "blocks.0.prenorm.scale": f"{DOUBLE}.norm1",
        "blocks.0.postnorm": f"{DOUBLE}.norm2",
        "txtmlp.0.scale": "txt_in.norm",
        "last.norm.scale": "final_layer.norm",
    }.items():
        lora.add(change := lora.random(len(lora.weights[f"{path}.weight"])), path)
        lora.tensors[f"diffusion_model.{key}.diff"] = change
    lora.check(kiln)


def test_split_keys_for_a_fused_layer(kiln, trainer):
    """It leaves k alone, and has ranks and alphas of several sizes."""
    lora = trainer("klein")
    lora.pair(f"{SINGLE}.attn.to_q", ALL_FOUR, rows=Q, rank=2)
    lora.pair(f"{SINGLE}.attn.to_v", ALL_FOUR, rows=V, alpha=1)
    lora.pair(f"{SINGLE}.proj_mlp", ALL_FOUR, rows=MLP)
    lora.pair(f"{SINGLE}.proj_out", f"{SINGLE}.attn.to_out")
    lora.pair("single_blocks.1.linear1_qkv", ALL_FOUR.replace("0", "1"), rows=slice(96))
    lora.tensors[f"{SINGLE}.attn.to_v.magnitude"] = lora.lengthen(ALL_FOUR, V)
    lora.check(kiln)


def test_a_layer_in_two_spellings_is_changed_once(kiln, trainer):
    lora, start = trainer("z-image-turbo"), "lora_unet_layers_0_attention_"
    lora.pair(f"{start}qkv", *(f"layers.0.attention.to_{each}" for each in "qkv"))
    lora.pair(f"{start}out", "layers.0.attention.to_out.0")
    lora.repeat(f"{start}out", f"{start}to_out_0")
    for name, rows in {"to_q": Q, "to_k": K, "to_v": V}.items():
        lora.repeat(f"{start}qkv", start + name, slice(rows.start * 3 // 2, rows.stop * 3 // 2))
    lora.check(kiln)


@pytest.mark.parametrize(
    ("fused", "paths", "split"),
    [
        ("double_blocks.0.img_attn.qkv", QKV, QKV[2]),
        (ALL_FOUR, [ALL_FOUR], f"{SINGLE}.attn.to_v"),
    ],
)
def test_where_two_spellings_differ_the_split_one_runs_with_a_warning(
    kiln, trainer, fused, paths, split
):
    lora = trainer("klein")
    lora.pair(fused, *paths)
    lora.repeat(fused, split, V)
    lora.tensors[f"{fused}.lora_up.weight"][V] *= -1
    (warning,) = lora.check(kiln, warns=True).warnings
    assert f"the fused or renamed ones were left out ('{fused}')" in warning


@pytest.mark.parametrize(
    ("key", "pieces"),
    [
        (f"{SINGLE}.attn.to_q", {"lora_up.weight": (64, RANK)}),
        (f"{SINGLE}.attn.to_qkv", {"lora_up.weight": (128, RANK)}),
        (f"{DOUBLE}.attn.to_qkv", {"lora_up.weight": (64, RANK)}),
        (f"{DOUBLE}.attn.to_qkv", {"lora_up.weight": (96, RANK), "dora_scale": (1, 31)}),
    ],
)
def test_joined_rows_of_another_size_are_refused(kiln, trainer, key, pieces):
    lora, sizes = trainer("klein"), pieces | {"lora_down.weight": (RANK, 32)}
    lora.tensors |= {f"{key}.{piece}": torch.ones(size) for piece, size in sizes.items()}
    with pytest.raises(FailedPreconditionError, match="has another size"):
        lora.generate(kiln)


def on_its_language_model(lora, model):
    theirs, ours = LANGUAGE_MODELS[model]
    for layer in ("self_attn.v_proj", "mlp.down_proj"):
        lora.pair(theirs + layer, ours + layer)
    return lora


@pytest.mark.parametrize("model", LANGUAGE_MODELS)
def test_a_language_model_takes_its_layers(kiln, trainer, model):
    lora = on_its_language_model(trainer(model, "text_encoder"), model)
    before = kiln.generate(**lora.plain_request)  # so that the prompt's embeddings are remembered
    lora.check(kiln)
    assert kiln.generate(**lora.plain_request).files == before.files


def test_a_language_models_scale_and_dora(kiln, trainer):
    lora, (theirs, ours) = trainer("klein", "text_encoder"), LANGUAGE_MODELS["klein"]
    on_its_language_model(lora, "klein")
    lengths = lora.lengthen(f"{ours}mlp.down_proj")
    lora.tensors[f"{theirs}mlp.down_proj.dora_scale"] = lengths[:, None]
    whole = lora.check(kiln)
    assert psnr(lora.check(kiln, scale=0.3).images[0], whole.images[0]) < EQUAL_DB


def test_a_quantised_language_model_takes_them_with_no_copy(transformer_zoo, trainer, tmp_path):
    lora, file = trainer("z-image-turbo", "text_encoder"), tmp_path / "encoder.safetensors"
    lora.start_from(quantised_files.write(lora.weights, "scaled", file))
    on_its_language_model(lora, "z-image-turbo")
    settings = transformer_zoo.settings(lora.model) | {"backend": "eager"}
    source = settings["models"][lora.model]
    settings["models"] = {lora.model: {"source": source, "text_encoder": str(file)}}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        lora.check(kiln)
        assert {each.kind for each in kiln.server_info().residents if each.loras} == {"factors"}
        theirs, ours = LANGUAGE_MODELS[lora.model]
        lora.tensors[f"{theirs}mlp.down_proj.magnitude"] = lora.lengthen(f"{ours}mlp.down_proj")
        lora.check(kiln)


def test_a_quantised_denoiser_takes_a_dora_through_three_layers(transformer_zoo, trainer, tmp_path):
    lora, file = trainer("klein"), tmp_path / "model.safetensors"
    chosen, meant = quantised_files.write_denoiser(transformer_zoo, "klein", "scaled", file)
    lora.start_from(meant)
    settings = transformer_zoo.settings() | chosen | {"backend": "eager"}
    with inference_server(tmp_path, **settings) as address, Client(address) as kiln:
        along_its_inputs(lora).check(kiln)


def test_what_a_language_model_was_loaded_without_only_warns(kiln, trainer):
    lora = on_its_language_model(trainer("z-image-turbo", "text_encoder"), "z-image-turbo")
    own = LANGUAGE_MODELS["z-image-turbo"][0] + "mlp.down_proj"
    for layer in ("model_layers_39_mlp_down_proj", "model_visual_blocks_0_attn_qkv", "lm_head"):
        lora.repeat(own, f"lora_te_{layer}")
    (warning,) = lora.check(kiln, warns=True).warnings
    assert warning.startswith("2 layers of the LoRA")
    lora.repeat(own, "lora_te_model_layers_0_mlp_sideways_proj")
    with pytest.raises(FailedPreconditionError, match=r"match nothing .*sideways"):
        lora.generate(kiln)


def test_the_open_model_initiatives_name_for_t5(kiln, trainer):
    lora, path = trainer("flux", "text_encoder_2"), "encoder.block.0.layer.1.DenseReluDense.wo"
    lora.pair(f"t5.{path}", path)
    lora.check(kiln)
