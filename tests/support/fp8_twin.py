"""What fp8 with a scale for each row means, in plain PyTorch."""

import re

import torch


def _rounded(rows):
    scales = rows.abs().amax(-1, keepdim=True) / 448
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales


def rounded(module, pattern):
    """Changes the linear layers whose paths have the pattern."""
    for path, layer in module.named_modules():
        if isinstance(layer, torch.nn.Linear) and re.search(pattern, path):
            layer.weight.data = _rounded(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, given: _rounded(given[0]))
    return module
