"""A call of `random:klein`'s denoiser, for the benchmarks that time it alone."""

import torch

MODEL, TOKENS = "random:klein", 512


def inputs_for(side: int, dtype: torch.dtype, text_tokens: int = TOKENS) -> dict:
    noise, tokens = torch.Generator().manual_seed(0), side // 16
    return {
        "hidden_states": torch.randn(1, tokens**2, 128, generator=noise).to(dtype),
        "encoder_hidden_states": torch.randn(1, text_tokens, 7680, generator=noise).to(dtype),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, tokens, tokens, 1)))[None],
        "txt_ids": torch.cartesian_prod(*map(torch.arange, (1, 1, 1, text_tokens)))[None],
    }
