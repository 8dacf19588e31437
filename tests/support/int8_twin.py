"""What rotated int8 means, by comfy-kitchen's own layer."""

import re
from functools import partial

import torch
from comfy_kitchen.backends.eager import quantization as theirs


def _forward(layer, held, group, tokens):
    return theirs.int8_linear(
        tokens, *held, layer.bias, torch.float32, convrot=True, convrot_groupsize=group
    )


def rounded(module, pattern, group=None):
    """Changes the linear layers whose paths have the pattern, and whose widths fit a group."""
    for path, layer in module.named_modules():
        if not (isinstance(layer, torch.nn.Linear) and re.search(pattern, path)):
            continue
        groups = [group] if group else [256, 64, 16]
        if size := next((each for each in groups if layer.in_features % each == 0), None):
            held = theirs.quantize_int8_convrot_weight(layer.weight.data, size)
            layer.forward = partial(_forward, layer, held, size)
    return module
