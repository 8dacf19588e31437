"""Peak resident memory and time for one image, in each offload mode and in diffusers' own."""

import argparse
import base64
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from warmkiln import Client
from warmkiln_hosting.allocator import ask_for_huge_pages, keep_freed_memory
from warmkiln_service.config.settings import Settings
from warmkiln_service.system.processes import ServerProcess

PROMPT, GUIDANCE = "a red circle", 5.0
MODES = "balanced", "group", "sequential", "model", "none"
PEERS = "diffusers", "diffusers-disk-offload", "diffusers-group-offload"


def evict_from_the_page_cache(folder: Path) -> None:
    """So that no row starts with what another has read."""
    os.sync()
    for file in folder.rglob("*.safetensors"):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak(pid: int) -> int:
    from warmkiln_service.bench import memory

    return memory.counter(pid, "VmHWM")


def warmkiln(mode: str, given: argparse.Namespace) -> dict:
    flags = [f"--model=bench={given.model}", "--device=cpu", "--precision=fp32", "--backend=eager"]
    flags.append(f"--offload={mode}")
    flags += [] if mode in ("none", "model") else [f"--memory-budget={given.budget}"]
    request = {"width": given.side, "height": given.side, "guidance_scale": GUIDANCE, "seed": 1}
    with (
        tempfile.NamedTemporaryFile() as log,
        ServerProcess(["serve", *flags], given.data_dir, Path(log.name)) as server,
        Client(server.address) as kiln,
    ):
        kiln.generate("a square", **request | {"width": 64, "height": 64}, steps=1)
        started = time.perf_counter()
        result = kiln.generate(PROMPT, **request, steps=given.steps)
        return {
            "seconds": time.perf_counter() - started,
            "peak_rss_bytes": peak(server.process.pid),
            "offload_seconds": result.timings.offload_seconds,
            "warnings": result.warnings,
            "png": result.files[0],
        }


def peer(name: str, given: argparse.Namespace) -> dict:
    command = [sys.executable, __file__, *sys.argv[1:], f"--peer={name}"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        return {"failed": f"status {run.returncode}: {run.stderr.strip().splitlines()[-1:]}"}
    row = json.loads(run.stdout.splitlines()[-1])
    return row | {"png": base64.b64decode(row["png"])}


def be_the_peer(given: argparse.Namespace, scratch: Path) -> None:
    import accelerate
    import torch
    from diffusers.hooks import apply_group_offloading

    from warmkiln_service.bench.reference import diffusers_pipeline

    keep_freed_memory()
    pipeline, cpu = diffusers_pipeline(given.model, given.data_dir), torch.device("cpu")
    modules = {n: m for n, m in pipeline.components.items() if isinstance(m, torch.nn.Module)}
    for name, module in modules.items():
        if given.peer == "diffusers-disk-offload":
            accelerate.disk_offload(module, scratch / name, cpu)
        elif given.peer == "diffusers-group-offload":
            options = {"offload_type": "leaf_level", "offload_to_disk_path": str(scratch / name)}
            apply_group_offloading(module, cpu, **options)

    def draw(prompt: str, side: int, steps: int) -> bytes:
        noise, file = torch.Generator().manual_seed(1), io.BytesIO()
        options = {"width": side, "height": side, "guidance_scale": GUIDANCE, "generator": noise}
        pipeline(prompt, num_inference_steps=steps, **options).images[0].save(file, "png")
        return file.getvalue()

    draw("a square", 64, 1)
    setting_up = peak(os.getpid())
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    started = time.perf_counter()
    png = base64.b64encode(draw(PROMPT, given.side, given.steps)).decode()
    row = {"seconds": time.perf_counter() - started, "drawing_peak_rss_bytes": peak(os.getpid())}
    row["peak_rss_bytes"] = max(setting_up, peak(os.getpid()))
    print("\n" + json.dumps(row | {"png": png}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:sdxl", choices=["random:sdxl", "random:sd15"])
    parser.add_argument("--side", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--budget", default="3GB", help="for the modes that stream")
    parser.add_argument("--rows", nargs="+", default=[*MODES, *PEERS[1:]], choices=MODES + PEERS)
    parser.add_argument("--data-dir", type=Path, default=Settings().data_dir)
    parser.add_argument("--peer", choices=PEERS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    ask_for_huge_pages()
    if given.peer:
        with tempfile.TemporaryDirectory(dir=given.data_dir) as scratch:
            be_the_peer(given, Path(scratch))
        return

    from warmkiln_service.bench.measures import psnr

    # Apart, so that the memory that it takes to write the weights counts against no row.
    fetch = "fetch", f"--model=bench={given.model}", f"--data-dir={given.data_dir}"
    subprocess.run([sys.executable, "-m", "warmkiln", *fetch], stdout=sys.stderr, check=True)
    rows, reference = [], b""
    for name in ("diffusers", *given.rows):
        evict_from_the_page_cache(given.data_dir)
        row = {"name": name} | (peer if name in PEERS else warmkiln)(name, given)
        if png := row.pop("png", b""):
            row |= {"psnr": psnr(png, reference)} if reference else {}
            reference = reference or png
        print(row, file=sys.stderr, flush=True)
        rows.append(row)
    settings = {key: vars(given)[key] for key in ("model", "side", "steps", "budget")}
    print(json.dumps({"format_version": 1, **settings, "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
