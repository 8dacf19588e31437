"""LoRAs that PEFT makes, saved as trainers save them."""

import peft
import torch
from safetensors.torch import save_file

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
CONVOLUTIONS = ["conv1", "conv2", "conv_shortcut", "time_emb_proj", "conv"]
TEXT = ["q_proj", "v_proj", "fc1"]
RANK = 4


def trained(module, targets, **settings):
    """Adds an adapter to `module`, and gives its tensors by PEFT's names."""
    config = peft.LoraConfig(target_modules=targets, **{"r": RANK, "lora_alpha": RANK} | settings)
    peft.inject_adapter_in_model(config, module.requires_grad_(False)).requires_grad_(False)
    for name, parameter in module.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.4)
        elif "magnitude" in name:
            parameter *= 1 + 0.2 * torch.randn_like(parameter)
    return dict(peft.get_peft_model_state_dict(module))


def train(pipeline, targets=ATTENTION, **settings):
    """By part. The pipeline keeps the adapters, and so is the oracle."""
    wanted = {"unet": targets, "transformer": targets, "text_encoder": TEXT}
    if type(getattr(pipeline, "text_encoder_2", None)).__name__.startswith("CLIP"):
        wanted["text_encoder_2"] = TEXT
    present = {name: getattr(pipeline, name, None) for name in wanted}
    return {name: trained(part, wanted[name], **settings) for name, part in present.items() if part}


def in_peft_style(parts):
    return {f"{part}.{key}": each for part, held in parts.items() for key, each in held.items()}


def in_kohya_style(parts, alpha=RANK):
    first = "te1_text_model" if "text_encoder_2" in parts else "te_text_model"
    starts = {"unet": "unet", "text_encoder": first, "text_encoder_2": "te2_text_model"}
    ends = {"A": "lora_down.weight", "B": "lora_up.weight", "magnitude_vector": "dora_scale"}
    tensors = {}
    for part, held in parts.items():
        for key, tensor in held.items():
            path, _, piece = key.removeprefix("text_model.").partition(".lora_")
            layer = f"lora_{starts[part]}_{path.replace('.', '_')}"
            if "magnitude" in piece:  # one for each output, as LyCORIS shapes that
                tensor = tensor.reshape(-1, *[1] * max(1, tensor.ndim - 1))
            tensors[f"{layer}.{ends[piece.removesuffix('.weight')]}"] = tensor
            tensors[f"{layer}.alpha"] = torch.tensor(float(alpha))
    return tensors


def save(tensors, path, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, path, metadata)
    return path
