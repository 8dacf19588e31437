"""What a LoRA costs on `random:sd15`, and whether a hires request builds anything after Compile."""

import argparse
import json
import re
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from warmkiln import CacheClient, Client, EngineOutcome, Generation
from warmkiln_service.config.settings import Settings
from warmkiln_service.models.sources.hub import Hub
from warmkiln_service.models.sources.source import locate
from warmkiln_service.system.processes import ServerProcess

RANK = 32
# What kohya's trainer touches by default; LoCon adds the residual blocks and the samplers.
USUAL = r"\.attentions\.|self_attn|\.mlp\."
KINDS = {"lora": USUAL, "locon": rf"{USUAL}|\.resnets\.|samplers\."}
HIRES = {"width": 256, "height": 256, "steps": 2, "hires": 2}
READY = {EngineOutcome.ENGINE_OUTCOME_LOADED, EngineOutcome.ENGINE_OUTCOME_REBOUND}


def write_lora(model: Path, layers: str, seed: int, path: Path) -> int:
    """In kohya's style, at fp16. Gives the number of layers."""
    noise, tensors = torch.Generator().manual_seed(seed), {}
    starts = {"unet": "lora_unet_", "text_encoder": "lora_te_text_model_"}
    if (model / "text_encoder_2").exists():
        starts |= {"text_encoder": "lora_te1_text_model_", "text_encoder_2": "lora_te2_text_model_"}
    for part, start in starts.items():
        shapes = {}
        for shard in sorted((model / part).glob("*.safetensors")):
            with safe_open(shard, "pt") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        for name, (outputs, *inputs) in shapes.items():
            if inputs and re.search(layers, name):
                inner = name.removeprefix("text_model.").removesuffix(".weight")
                layer, ones = start + inner.replace(".", "_"), [1] * (len(inputs) - 1)
                for side, shape in {"down": [RANK, *inputs], "up": [outputs, RANK, *ones]}.items():
                    weight = 0.02 * torch.randn(shape, generator=noise)
                    tensors[f"{layer}.lora_{side}.weight"] = weight.half()
                tensors[f"{layer}.alpha"] = torch.tensor(RANK / 2)
    save_file(tensors, path)
    return len(tensors) // 3


def draw(kiln: Client, prompt: str = "a circle", **options: object) -> Generation:
    result = kiln.generate(prompt, seed=1, scheduler="euler", miss_policy="fail", **options)
    if result.warnings or not {use.outcome for use in result.engines} <= READY:
        raise SystemExit(f"it did not run on ready engines: {result.warnings} {result.engines}")
    return result


def switches(kiln: Client, model: Path, folder: Path, layers: str, rounds: int) -> dict:
    """All that a request spends outside the model itself, with a file never seen before."""
    seconds, text = [], []
    for _ in range(rounds):
        number = len(list(folder.iterdir()))
        count = write_lora(model, layers, number, file := folder / f"{number}.safetensors")
        timings = draw(kiln, steps=1, loras=[file.stem]).timings
        drawing = timings.denoise_seconds + timings.decode_seconds + timings.image_encoding_seconds
        seconds.append(round(timings.total_seconds - drawing - timings.text_seconds, 3))
        text.append(round(timings.text_seconds, 3))
    size = file.stat().st_size // 10**6
    return {"layers": count, "file_mb": size, "seconds": seconds, "then_encoding_the_prompt": text}


def step_ratios(kiln: Client, changed: dict, rounds: int, steps: int) -> dict:
    """Two requests run at once, so their steps take turns and meet the same noise."""

    def step(options: dict) -> float:
        return draw(kiln, steps=steps, **options).timings.denoise_seconds / steps

    draw(kiln, steps=1, **changed)
    with ThreadPoolExecutor(2) as callers:
        orders = [1 if turn % 2 else -1 for turn in range(rounds)]
        pairs = [list(callers.map(step, ({}, changed)[::order]))[::order] for order in orders]
    ratios = [round(other / plain, 3) for plain, other in pairs]
    plain = round(statistics.median(each for each, _ in pairs), 3)
    return {"plain_seconds": plain, "median": round(statistics.median(ratios), 3), "ratios": ratios}


def hires(kiln: Client, cache: CacheClient) -> dict:
    def engines() -> tuple[int, int]:
        return len(kiln.list_engines()), cache.stats().entries

    request = HIRES | {"loras": ["0"]}
    before, result = engines(), draw(kiln, **request)
    return {
        "engines_used": len(result.engines),
        "new_engines_and_cache_entries": sum(engines()) - sum(before),
        "compile_wait_seconds": result.timings.compile_wait_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    parser.add_argument("--switches", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=4, help="0 times no steps")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    given = parser.parse_args()
    command = ["serve", "--model=sd15=random:sd15", "--max-builds=2"]
    command += [f"--device={given.device}", f"--precision={given.precision}"]
    with (
        tempfile.NamedTemporaryFile() as log,
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(["cache", "serve"], given.data_dir, Path(log.name)) as store,
        ServerProcess(
            [*command, f"--lora-dir={folder}", f"--cache={store.address}"],
            given.data_dir,
            Path(log.name),
        ) as server,
        Client(server.address) as kiln,
        CacheClient(store.address) as cache,
    ):
        model = locate("random:sd15", given.data_dir / "weights", Hub()).path
        kiln.compile([(512, 512)], requests=[HIRES])
        draw(kiln, steps=1)
        found = {
            f"switch_{kind}": switches(kiln, model, Path(folder), layers, given.switches)
            for kind, layers in KINDS.items()
        }
        changes = {"lora": {"loras": ["0"]}, "previews": {"preview_every": 1}}
        for name, changed in changes.items() if given.rounds else ():
            found[f"step_with_{name}"] = step_ratios(kiln, changed, given.rounds, given.steps)
        found["hires"] = hires(kiln, cache)
        print(json.dumps({"cpu": kiln.server_info().hardware.name, **found}, indent=2))


if __name__ == "__main__":
    main()
