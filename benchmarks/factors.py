"""Twenty rank-32 LoRAs in turn on FLUX.2 klein's denoiser, through gRPC: memory, and a switch.

So that a request takes seconds, the prompt has 16 tokens, the image is 64x64, and the text encoder
has few weights. None of that changes a switch. `blocks.py` times a step with a LoRA.
Run it as `python -m benchmarks.factors`.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from diffusers import Flux2KleinPipeline, Flux2Transformer2DModel

from tests.support import loras
from tests.support.servers import inference_server
from warmkiln import Client
from warmkiln_hosting.allocator import keep_freed_memory
from warmkiln_service.bench import memory
from warmkiln_service.config.settings import Settings
from warmkiln_service.models.add_ons.lora.factors import linear_layers
from warmkiln_service.models.formats.modules import empty_module
from warmkiln_service.models.sources.weight_store import open_weight_store
from warmkiln_service.models.weights import CPU
from warmkiln_service.pipeline.loading.loader import Loader

COUNT, RANK, TOKENS = 20, 32, 16
OWN_STAGES = "text", "denoise", "decode", "image_encoding"


def write_files(klein: Path, home: Path) -> None:
    (model := home / "model").mkdir()
    for each in (each for each in klein.iterdir() if each.name != "text_encoder"):
        (model / each.name).symlink_to(each)
    sizes = {"hidden_size": 2560, "intermediate_size": 16, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 272}
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, **heads))
    encoder.save_pretrained(model / "text_encoder")
    layers = linear_layers(empty_module(Flux2Transformer2DModel, klein / "transformer"))
    for number in range(COUNT):
        tensors = {
            f"transformer.{path}.lora_{side}.weight": torch.randn(size).div(50).bfloat16()
            for path, each in layers.items()
            for side, size in {
                "A": (RANK, each.in_features),
                "B": (each.out_features, RANK),
            }.items()
            if "blocks" in path
        }
        loras.save(tensors, home / "loras" / f"{number}.safetensors")


def measure(kiln: Client) -> dict:
    def beside_the_work(*names: str) -> float:
        """The caller's wait, less the stages that any request has."""
        started = time.perf_counter()
        result = kiln.generate(**request, loras=list(names), miss_policy="fail")
        seconds = time.perf_counter() - started
        assert result.engines[0].lora_method == ("factors" if names else "")
        return seconds - sum(getattr(result.timings, f"{each}_seconds") for each in OWN_STAGES)

    request = {"prompt": "a", "width": 64, "height": 64, "steps": 1}
    kiln.compile(requests=[request | {"loras": ["0"]}])
    plain = [beside_the_work() for _ in range(4)][1:]
    before = memory.counter(os.getpid(), "VmRSS")
    first, again = ([beside_the_work(str(each)) for each in range(COUNT)] for _ in range(2))
    return {
        "resident_bytes_before": before,
        "resident_bytes_after": memory.counter(os.getpid(), "VmRSS"),
        **{
            f"{name}_seconds": {"median": statistics.median(each), "most": max(each)}
            for name, each in {"no_lora": plain, "first_read": first, "switch": again}.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    data_dir, encode = parser.parse_args().data_dir, Flux2KleinPipeline.encode_prompt

    def briefly(pipeline, **options):
        return encode(pipeline, **options | {"max_sequence_length": TOKENS})

    keep_freed_memory()
    with open_weight_store(data_dir) as store:
        klein = Loader(store, CPU).locate("random:klein").path.absolute()
    with tempfile.TemporaryDirectory(dir=data_dir) as folder:
        write_files(klein, home := Path(folder))
        settings = {"models": {"klein": str(home / "model")}, "lora_dir": home / "loras"}
        with (
            patch.object(Flux2KleinPipeline, "encode_prompt", briefly),
            inference_server(home / "data", **settings, components=["denoiser"]) as address,
            Client(address) as kiln,
        ):
            files = sum(each.stat().st_size for each in (home / "loras").iterdir())
            print(json.dumps({"file_bytes": files} | measure(kiln), indent=2))


if __name__ == "__main__":
    main()
