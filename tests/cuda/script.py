"""A script on the null driver. It prints what ran each call, and what the driver counted of it."""

import json
import mmap
import os
import sys
import warnings
from pathlib import Path

import diffusers
import torch

import warmkiln
from tests.cuda.null_driver import Counts

DEVICE = torch.device("cuda", 0)


def transformer():
    sizes = {"num_layers": 0, "num_single_layers": 2, "axes_dims_rope": (4, 4, 4, 4)}
    sizes |= {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32}
    return diffusers.Flux2Transformer2DModel(in_channels=32, guidance_embeds=False, **sizes)


def inputs_for(tokens):
    sizes = {"hidden_states": (1, tokens, 32), "encoder_hidden_states": (1, 8, 32)}
    sizes |= {"timestep": (1,), "img_ids": (tokens, 4), "txt_ids": (8, 4)}
    return {n: torch.ones(each, device=DEVICE, dtype=torch.bfloat16) for n, each in sizes.items()}


@torch.no_grad()
def main(data_dir):
    with Path(os.environ["NULL_CUDA_COUNTS"]).open("r+b") as file:
        counts = Counts.from_buffer(mmap.mmap(file.fileno(), 0))
    model, calls = transformer().eval().to(DEVICE, torch.bfloat16), {}
    handle = warmkiln.accelerate(model, wait=True, data_dir=data_dir)

    def call(name, tokens):
        inputs = inputs_for(tokens)
        waits, copies = counts.waits, counts.pageable_copies
        assert model(**inputs).sample.shape == (1, tokens, 32)
        (use,) = handle.engines
        calls[name] = {
            "outcome": warmkiln.EngineOutcome.Name(use.outcome).removeprefix("ENGINE_OUTCOME_"),
            "hardware": use.key_fields["hardware"],
            "stalls": counts.waits - waits + counts.pageable_copies - copies,
        }

    call("first", 16)
    call("another size", 24)
    model.to("cpu").enable_group_offload(DEVICE, num_blocks_per_group=1)
    call("offloaded", 16)
    assert not next(model.single_transformer_blocks.parameters()).is_cuda
    print(json.dumps(calls))


if __name__ == "__main__":
    warnings.simplefilter("error", warmkiln.AccelerationWarning)
    main(sys.argv[1])
