"""Transformers' tensors as their makers name them."""

import re
from collections import defaultdict

import torch

# From diffusers' names to the makers'. Layers that end with one name are joined.
MAKERS = {
    "klein": {
        r"^transformer_blocks": "double_blocks",
        r"^single_transformer_blocks": "single_blocks",
        r"attn\.to_qkv_mlp_proj": "linear1",
        r"attn\.to_out\.weight": "linear2.weight",
        r"attn\.to_[qkv]\.": "img_attn.qkv.",
        r"attn\.add_[qkv]_proj": "txt_attn.qkv",
        r"attn\.to_out\.0": "img_attn.proj",
        r"attn\.to_add_out": "txt_attn.proj",
        r"attn\.norm_added_(.)\.weight": r"txt_attn.norm.\1_norm.scale",
        r"(double.*)attn\.norm_(.)\.weight": r"\1img_attn.norm.\2_norm.scale",
        r"attn\.norm_(.)\.weight": r"norm.\1_norm.scale",
        r"\.q_norm": ".query_norm",
        r"\.k_norm": ".key_norm",
        r"\.ff\.": ".img_mlp.",
        r"\.ff_context\.": ".txt_mlp.",
        "linear_in": "0",
        "linear_out": "2",
        "x_embedder": "img_in",
        "context_embedder": "txt_in",
        r"time_guidance_embed\.timestep_embedder\.linear_1": "time_in.in_layer",
        r"time_guidance_embed\.timestep_embedder\.linear_2": "time_in.out_layer",
        r"time_guidance_embed\.guidance_embedder\.linear_1": "guidance_in.in_layer",
        r"time_guidance_embed\.guidance_embedder\.linear_2": "guidance_in.out_layer",
        r"(modulation\w*)\.linear": r"\1.lin",
        "proj_out": "final_layer.linear",
        r"norm_out\.linear": "final_layer.adaLN_modulation.1",
    },
    "flux3": {
        r"^mode_blocks": "content_mode_blocks",
        r"^single_transformer_blocks": "single_blocks",
        r"attn\.to_([qkv])\.": r"\1_proj.",
        r"attn\.to_out\.0": "attn_out",
        r"attn\.norm_q\.weight": "norm.query_norm.scale",
        r"attn\.norm_k\.weight": "norm.key_norm.scale",
        r"ff\.linear_": "mlp_",
        r"^x_embedders": "emb_in",
        r"^context_embedder": "txt_in",
        r"^target_timestep_embedder": "ref_time_in",
        r"^timestep_embedder": "time_in",
        "linear_1": "in_layer",
        "linear_2": "out_layer",
        r"(modulations\.\w+)\.linear": r"\1.lin",
        "proj_out": "final_layer.image.linear",
        r"norm_out\.linear": "final_layer.image.adaLN_modulation.1",
    },
    "z-image-turbo": {
        r"all_(\w+)\.2-1": r"\1",
        r"to_[qkv]\.": "qkv.",
        r"to_out\.0": "out",
        r"norm_([qk])": r"\1_norm",
    },
    "krea2-turbo": {
        r"^transformer_blocks": "blocks",
        r"^text_fusion": "txtfusion",
        r"^img_in": "first",
        r"time_embed\.linear_1": "tmlp.0",
        r"time_embed\.linear_2": "tmlp.2",
        "time_mod_proj": "tproj.1",
        r"txt_in\.linear_1": "txtmlp.1",
        r"txt_in\.linear_2": "txtmlp.3",
        r"txt_in\.norm\.weight": "txtmlp.0.scale",
        r"final_layer\.linear": "last.linear",
        r"final_layer\.norm\.weight": "last.norm.scale",
        r"to_([qkv])\.": r"w\1.",
        r"to_out\.0": "wo",
        "to_gate": "gate",
        r"\.ff\.": ".mlp.",
        r"norm_([qk])\.weight": r"qknorm.\1norm.scale",
        r"norm1\.weight": "prenorm.scale",
        r"norm2\.weight": "postnorm.scale",
        r"final_layer\.scale_shift_table": "last.modulation.lin",
        "scale_shift_table": "mod.lin",
    },
    "qwen-image": {},
    "qwen-2.1": {r"img_mlp\.(gate_layer|proj)": "img_mlp.gate_up"},
}
_BOTH = {
    r"time_text_embed\.": "",
    r"^proj_out": "final_layer.linear",
    r"norm_out\.linear": "final_layer.adaLN_modulation.1",
}
# Their whole checkpoints have text encoders and a VAE too.
EARLIER = {
    "sd3": _BOTH
    | {
        r"^transformer_blocks": "joint_blocks",
        r"pos_embed\.pos_embed": "pos_embed",
        r"pos_embed\.proj": "x_embedder.proj",
        "^text_embedder": "y_embedder",
        "timestep_embedder": "t_embedder",
        "linear_1": "mlp.0",
        "linear_2": "mlp.2",
        r"(attn2?)\.to_[qkv]\.": r"x_block.\1.qkv.",
        r"(attn2?)\.norm_([qk])": r"x_block.\1.ln_\2",
        r"attn\.norm_added_([qk])": r"context_block.attn.ln_\1",
        r"attn\.add_[qkv]_proj": "context_block.attn.qkv",
        r"(attn2?)\.to_out\.0": r"x_block.\1.proj",
        r"attn\.to_add_out": "context_block.attn.proj",
        r"norm1\.linear": "x_block.adaLN_modulation.1",
        r"norm1_context\.linear": "context_block.adaLN_modulation.1",
        r"\.ff\.": ".x_block.mlp.",
        r"\.ff_context\.": ".context_block.mlp.",
        r"net\.0\.proj": "fc1",
        r"net\.2": "fc2",
    },
    "flux": _BOTH
    | {
        r"^transformer_blocks": "double_blocks",
        r"^single_transformer_blocks": "single_blocks",
        r"(single.*)(attn\.to_[qkv]|proj_mlp)": r"\1linear1",
        r"\.proj_out": ".linear2",
        r"\.norm\.linear": ".modulation.lin",
        r"norm1\.linear": "img_mod.lin",
        r"norm1_context\.linear": "txt_mod.lin",
        r"net\.(.)(\.proj)?": r"\1",
        r"timestep_embedder": "time_in",
        r"^text_embedder": "vector_in",
        r"^guidance_embedder": "guidance_in",
        "linear_1": "in_layer",
        "linear_2": "out_layer",
    }
    | MAKERS["klein"],
}


def _place_in_a_joined_layer(name):
    found = re.search(r"\.(?:to|add)_([qkv])[._]|\.proj_(m)lp", name)
    return "qkvm".index(found[1] or found[2]) if found else 0


def as_its_makers_save_it(model, tensors):
    joined = defaultdict(list)
    for name in sorted(tensors, key=_place_in_a_joined_layer):
        theirs = name
        for pattern, replacement in (MAKERS | EARLIER)[model].items():
            theirs = re.sub(pattern, replacement, theirs)
        joined[theirs].append(tensors[name])
    for name, (first, *_) in joined.items():
        if model in ("klein", "flux3", *EARLIER) and _only_shifts_and_scales(name, joined):
            joined[name] = first.chunk(2)[::-1]  # they have the shift first
        if name.endswith(".mod.lin"):
            joined[name] = [first.flatten()]
    if model == "qwen-2.1":  # the gate comes first
        joined |= {n: each[::-1] for n, each in joined.items() if "gate_up" in n}
    return {name: torch.cat(each) for name, each in joined.items()}


def _only_shifts_and_scales(name, names):
    """The final layer does, and SD3's last block for the prompt, which has no MLP."""
    block, is_modulation, _ = name.partition(".adaLN_modulation.1.")
    return bool(is_modulation) and f"{block}.mlp.fc1.weight" not in names
