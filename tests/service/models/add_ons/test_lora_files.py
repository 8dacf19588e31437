"""What LoRA files from the wild hold, against each trainer's own formula."""

import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.support import loras
from tests.support.cases import request_for
from tests.support.pictures import EQUAL_DB, diffusers_pipeline, oracle, psnr
from tests.support.zoo import seeded
from warmkiln import FailedPreconditionError

RANK = 4


def drawn_by(pipeline):
    return oracle("a red circle", 7, pipeline, steps=4, guidance_scale=4, width=64, height=64)


def pair(key, outputs, inputs, ends=("lora_down.weight", "lora_up.weight")):
    """Its tensors, and their product."""
    down, up = torch.randn(RANK, inputs) / inputs**0.5, torch.randn(outputs, RANK)
    return {f"{key}.{ends[0]}": down, f"{key}.{ends[1]}": up}, up @ down


@pytest.fixture
def check(keeper, zoo, offer):
    """`train` changes diffusers' own pipeline, and gives the file that should do the same."""

    def run(model, train, **metadata):
        pipeline = diffusers_pipeline(zoo.home / model)
        plain = drawn_by(pipeline)
        with seeded(), torch.no_grad():
            name = offer(train(pipeline), **metadata)
        expected = drawn_by(pipeline)
        assert psnr(plain, expected) < EQUAL_DB
        result = keeper.generate(**request_for(model, loras=[name]))
        assert psnr(result.images[0], expected) > 55
        assert result.warnings == []

    return run


@pytest.mark.parametrize("axis", [0, 1])
def test_a_doras_lengths_are_along_the_axis_that_their_shape_says(check, axis):
    def train(pipeline):
        weight, key = (
            pipeline.unet.up_blocks[1].resnets[1].conv2.weight,
            "lora_unet_up_blocks_1_resnets_1_conv2",
        )
        assert weight.shape[0] == weight.shape[1]
        tensors, change = pair(key, len(weight), weight[0].numel())
        tensors[f"{key}.lora_down.weight"] = tensors[f"{key}.lora_down.weight"].view(
            RANK, *weight.shape[1:]
        )
        turned = weight + change.view_as(weight)
        norms = torch.linalg.vector_norm(turned, dim=[1 - axis, 2, 3], keepdim=True)
        lengths = norms * 2 * torch.rand_like(norms)
        weight.copy_(turned * lengths / norms)
        return tensors | {f"{key}.dora_scale": lengths}

    check("sd", train)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_untrained_dora_changes_nothing(keeper, zoo, offer, axis):
    weight = diffusers_pipeline(zoo.home / "sd").unet.up_blocks[1].resnets[1].conv2.weight.data
    pieces = {
        "lora_down.weight": torch.ones(RANK, *weight.shape[1:]),
        "lora_up.weight": torch.zeros(len(weight), RANK, 1, 1),
        "dora_scale": torch.linalg.vector_norm(weight, dim=[1 - axis, 2, 3], keepdim=True),
    }
    name = offer({f"lora_unet_up_blocks_1_resnets_1_conv2.{k}": v for k, v in pieces.items()})
    images = (keeper.generate(**request_for("sd", loras=each)).images[0] for each in ([name], []))
    assert psnr(*images) > 75


def on_t5(start):
    def train(pipeline):
        layer = pipeline.text_encoder_2.encoder.block[0].layer[1].DenseReluDense.wo
        tensors, change = pair(
            f"{start}encoder.block.0.layer.1.DenseReluDense.wo", *layer.weight.shape
        )
        layer.weight += change
        return tensors | joined("lora_unet_double_blocks_0_img_attn_qkv")(pipeline)

    return train


def joined(key, ends=("lora_down.weight", "lora_up.weight"), stream="to_{}"):
    def train(pipeline):
        attention = pipeline.transformer.transformer_blocks[0].attn
        tensors, change = pair(key, 96, 32, ends)
        for letter, rows in zip("qkv", change.chunk(3), strict=True):
            getattr(attention, stream.format(letter)).weight += rows
        return {name.replace("@.", ""): each for name, each in tensors.items()}

    return train


def on_the_final_layer(pipeline):
    flux, start = pipeline.transformer, "lora_unet_final_layer_"
    last, change = pair(f"{start}linear", *flux.proj_out.weight.shape)
    flux.proj_out.weight += change / RANK
    modulation, change = pair(f"{start}adaLN_modulation_1", *flux.norm_out.linear.weight.shape)
    flux.norm_out.linear.weight += torch.cat(change.chunk(2)[::-1]) * 2 / RANK  # shift, then scale
    alphas = {"linear": 1.0, "adaLN_modulation_1": 2.0}
    return last | modulation | {f"{start}{k}.alpha": torch.tensor(v) for k, v in alphas.items()}


def with_biases_and_norms(pipeline):
    block, start = (
        pipeline.transformer.single_transformer_blocks[0],
        "diffusion_model.single_blocks.0",
    )
    layers = block.attn.to_q, block.attn.to_k, block.attn.to_v, block.proj_mlp
    sizes = [len(each.weight) for each in layers]
    (tensors, change), bias = pair(f"{start}.linear1", sum(sizes), 32), torch.randn(sum(sizes))
    for layer, rows, added in zip(layers, change.split(sizes), bias.split(sizes), strict=True):
        layer.weight += rows
        layer.bias += added
    block.attn.norm_q.weight += (gains := torch.randn(16))
    return tensors | {f"{start}.linear1.diff_b": bias, f"{start}.norm.query_norm.diff": gains}


FLUX_FILES = {
    "kohya's T5": on_t5("lora_te3_"),
    "ComfyUI's T5": on_t5("text_encoders.t5xxl.transformer."),
    "an alpha on the final layer": on_the_final_layer,
    "diff and diff_b": with_biases_and_norms,
    "ai-toolkit": joined(
        "diffusion_model.double_blocks.0.img_attn.qkv", ("lora_A.weight", "lora_B.weight")
    ),
    "XLabs": joined(
        "double_blocks.0.processor.qkv_lora2", ("down.weight", "up.weight"), "add_{}_proj"
    ),
}


@pytest.mark.parametrize("name", FLUX_FILES)
def test_all_of_a_flux_lora_is_applied(check, name):
    check("flux", FLUX_FILES[name])


def test_lycoris_norms_and_whole_differences_are_applied(check):
    def train(pipeline):
        unet, tensors = pipeline.unet, {}
        for key, tensor in {
            "lora_unet_out_0.w_norm": unet.conv_norm_out.weight,
            "lora_unet_out_0.b_norm": unet.conv_norm_out.bias,
            "lycoris_conv_in.diff": unet.conv_in.weight,
        }.items():
            tensors[key] = 0.3 * torch.randn_like(tensor)
            tensor += tensors[key]
        return tensors

    check("sd", train)


@pytest.mark.parametrize(
    "config",
    [
        {"lora_alpha": 1, "alpha_pattern": {"attn2.to_[kv]": 8, "to_v": 2}},
        {"rank_pattern": {"^up_blocks.*to_v": 2}, "use_rslora": True, "lora_alpha": 2},
        {"lora_bias": True, "lora_alpha": 2, "target_modules": ["to_out.0"]},
    ],
    ids=str,
)
def test_pefts_config_means_what_peft_says(check, config):
    import peft

    whole = peft.LoraConfig(**{"r": RANK, "target_modules": loras.ATTENTION} | config).to_dict()
    text = json.dumps({f"unet.{key}": each for key, each in whole.items()}, default=list)

    def train(pipeline):
        own = {key: whole[key] for key in ("lora_alpha", *config) if key != "target_modules"}
        return loras.in_peft_style(
            {"unet": loras.trained(pipeline.unet, list(whole["target_modules"]), **own)}
        )

    check("sd", train, lora_adapter_metadata=text)


@pytest.mark.parametrize(
    "config",
    [
        {"init_lora_weights": "pissa"},
        {"bias": "all"},
        {"modules_to_save": ["conv_out"]},
        {"peft_type": "ADALORA"},
        {"a_new_option": 3},
    ],
    ids=str,
)
def test_a_setting_that_is_not_followed_is_named(keeper, zoo, offer, config):
    tensors = load_file(zoo.home / "loras/ink.safetensors")
    name = offer(tensors, lora_adapter_metadata=json.dumps(config))
    with pytest.raises(FailedPreconditionError, match=f"a setting .*{next(iter(config))}"):
        keeper.generate(**request_for("sd", loras=[name]))


@pytest.mark.parametrize("layers", [["in"], ["in", "out"]], ids=["alone", "beside a whole one"])
def test_a_layer_that_mixes_two_kinds_is_refused_by_its_keys(keeper, offer, layers):
    names = [f"lora_unet_down_blocks_0_attentions_0_proj_{end}" for end in layers]
    tensors = {key: each for name in names for key, each in pair(name, 32, 32)[0].items()}
    name = offer(tensors | {f"{names[0]}.lokr_w1": torch.ones(2)})
    with pytest.raises(FailedPreconditionError, match=f"{names[0]}.lokr_w1"):
        keeper.generate(**request_for("sd", loras=[name]))


@pytest.mark.parametrize("style", ["peft", "kohya", "flux"])
@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(
    ending=st.one_of(
        st.from_regex(r"x[a-z_]{2,8}", fullmatch=True),
        st.sampled_from(["oft_blocks", "a1.weight", "lokr_w1", "on_input", "lora_embedding_A"]),
        st.sampled_from(["set_weight", "reshape_weight", "base_layer.bias", "weight", "scale"]),
    ),
    where=st.randoms(use_true_random=False),
)
def test_none_with_an_unknown_tensor_is_applied(keeper, zoo, offer, style, ending, where):
    model, tensors = "sd", load_file(zoo.home / "loras/ink.safetensors")
    if style == "flux":
        model, tensors = "flux", pair("lora_unet_double_blocks_0_img_attn_qkv", 96, 32)[0]
    elif style == "kohya":
        tensors = pair("lora_unet_down_blocks_0_attentions_0_proj_in", 32, 32)[0]
    layer = where.choice(["", *(key.partition(".lora_")[0] + "." for key in sorted(tensors))])
    file = f"{len(list(offer.folder.iterdir()))}"
    offer(tensors | {layer + ending: torch.ones(2)}, f"{file}.safetensors")
    with pytest.raises(FailedPreconditionError) as caught:
        keeper.generate(**request_for(model, loras=[f"{offer.folder.name}/{file}"]))
    assert layer + ending in str(caught.value)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda key, each: {key: each * torch.nan}, "has NaN"),
        (lambda key, each: {key.replace(".weight", ".second.weight"): each}, "twice"),
    ],
)
def test_a_file_that_cannot_be_right_is_named(keeper, zoo, offer, spoil, message):
    tensors = load_file(zoo.home / "loras/ink.safetensors")
    name = offer(tensors | spoil(*next(iter(tensors.items()))))
    with pytest.raises(FailedPreconditionError, match=f"the LoRA '{name}' .*{message}"):
        keeper.generate(**request_for("sd", loras=[name]))


def test_layers_for_an_encoder_that_is_not_loaded_only_warn(keeper, zoo, offer):
    tensors = load_file(zoo.home / "loras/ink.safetensors")
    name = offer(tensors | pair("lora_te3_encoder_block_0_layer_0_SelfAttention_q", 8, 8)[0])
    result, plain = (keeper.generate(**request_for("sd", loras=[each])) for each in (name, "ink"))
    assert result.files == plain.files
    assert ["was loaded without" in each for each in result.warnings] == [True]


def test_a_pickles_alpha_may_be_a_plain_number(keeper, offer):
    key = "lora_unet_up_blocks_1_attentions_1_proj_out"
    tensors = pair(key, 32, 32)[0]
    name = offer(tensors | {f"{key}.alpha": torch.tensor(1.0)})
    torch.save(tensors | {f"{key}.alpha": 1.0}, offer.folder / "pickled.pt")
    names = name, f"{offer.folder.name}/pickled"
    first, second = (keeper.generate(**request_for("sd", loras=[each])) for each in names)
    assert first.files == second.files
