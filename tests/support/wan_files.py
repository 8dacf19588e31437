"""Narrow Wan models, and their files with the names that its makers' code gives the tensors."""

import functools

import diffusers
import transformers

from tests.support import comfy_tree, video_models
from tests.support.families import alive
from tests.support.single_files import renamed
from tests.support.transformer_models import heedful
from tests.support.zoo import seeded
from warmkiln_service.pipeline.architectures.wan import SCALING_22

_MAKERS_NAMES = {
    r"^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "^proj_out": "head.head",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_out\.0\.": ".o.",
    r"\.to_([qkv])\.": r".\1.",
    r"\.add_([kv])_proj\.": r".\1_img.",
    "norm_added_k": "norm_k_img",
    r"^(blocks\.\d+)\.norm2": r"\1.norm3",
    r"^(blocks\.\d+\.ffn)\.net\.(\d)(\.proj)?": r"\1.\2",
    r"^condition_embedder\.": "",
    r"^(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^time_proj\.": "time_projection.1.",
    r"^image_embedder\.norm1": "img_emb.proj.0",
    r"^image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"^image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"^image_embedder\.norm2": "img_emb.proj.4",
    r"^image_embedder\.pos_embed": "img_emb.emb_pos",
}
_PUBLISHED = {"num_attention_heads": 1, "attention_head_dim": 128, "freq_dim": 256, "num_layers": 2}
_LEVELS = {"base_dim": 4, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
_CLIP_WIDTH = 32
_WITH_CLIP = {"in_channels": 36, "image_dim": _CLIP_WIDTH, "added_kv_proj_dim": 128}
# By file: its transformer's settings, its shift, and its pipeline's options.
MODELS = {
    "wan2.1_t2v_14B_fp16": ({}, 5, {}),
    "wan2.1_i2v_480p_14B_fp16": (_WITH_CLIP, 3, {}),
    "wan2.1_flf2v_720p_14B_fp16": (_WITH_CLIP | {"pos_embed_seq_len": 10}, 16, {}),
    "wan2.2_t2v_high_noise_14B_fp16": ({}, 12, {"boundary_ratio": 0.875}),
    "wan2.2_i2v_high_noise_14B_fp16": ({"in_channels": 36}, 5, {"boundary_ratio": 0.9}),
    "wan2.2_ti2v_5B_fp16": ({"in_channels": 48, "out_channels": 48}, 5, {"expand_timesteps": True}),
}


def with_makers_names(tensors):
    return renamed(tensors, _MAKERS_NAMES)


@functools.cache
def shared_parts():
    sizes = {"hidden_size": _CLIP_WIDTH, "intermediate_size": 32, "num_attention_heads": 16}
    clip = transformers.CLIPVisionConfig(
        num_hidden_layers=2, image_size=28, patch_size=14, hidden_act="gelu", **sizes
    )
    with seeded():
        return {
            "text": video_models.umt5(),
            "vae": video_models.wan_vae(**_LEVELS),
            "vae_22": video_models.wan_22_vae(**_LEVELS, z_dim=48, **SCALING_22),
            "clip": alive(transformers.CLIPVisionModel, clip),
        }


def pipeline(name):
    settings, shift, options = MODELS[name]
    shared = shared_parts()
    experts = ("transformer", "transformer_2")[: 1 + ("boundary_ratio" in options)]
    with seeded():
        parts = {n: heedful(video_models.wan_transformer(**_PUBLISHED | settings)) for n in experts}
    parts |= shared["text"] | {"scheduler": video_models.unipc(shift), **options}
    parts["vae"] = shared["vae_22" if "5B" in name else "vae"]
    if "image_dim" in settings:
        size = {"height": 28, "width": 28}
        parts["image_encoder"] = shared["clip"]
        parts["image_processor"] = transformers.CLIPImageProcessorPil(
            size=size, do_center_crop=False
        )
    is_from_a_frame = settings.get("in_channels") == 36
    return (diffusers.WanImageToVideoPipeline if is_from_a_frame else diffusers.WanPipeline)(
        **parts
    )


def write_tree(root, *names):
    """Gives the settings of a server for it."""
    shared = shared_parts()
    encoder = shared["text"]["text_encoder"].state_dict()
    del encoder["encoder.embed_tokens.weight"]
    clip = {f"vision_model.{n}": each for n, each in shared["clip"].state_dict().items()}
    files = {
        "text_encoders/umt5_xxl_fp16": encoder
        | {"spiece_model": encoder["shared.weight"][0].byte()},
        "clip_vision/clip_vision_h": clip | {"visual_projection.weight": encoder["shared.weight"]},
        "vae/wan_2.1_vae": comfy_tree.as_downloaded("qwen-vae", shared["vae"].state_dict()),
        "vae/wan2.2_vae": comfy_tree.as_downloaded("qwen-2.1-vae", shared["vae_22"].state_dict()),
    }
    for name in names:
        made = pipeline(name)
        files[f"diffusion_models/{name}"] = with_makers_names(made.transformer.state_dict())
        if made.transformer_2:
            low = with_makers_names(made.transformer_2.state_dict())
            files[f"diffusion_models/{name.replace('high', 'low')}"] = low
    for path, tensors in files.items():
        comfy_tree.save(tensors, root / "models" / path)
    shared["text"]["tokenizer"].save_pretrained(root / "tokenizers/umt5")
    return {"model_dir": root / "models", "tokenizer_dir": root / "tokenizers", "offline": True}
