"""Builds, loads and runs a tiny plan, in a process of its own, as a compiler may crash or hang."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from warmkiln_service.backends.base import BuildSpec, Tensors
from warmkiln_service.backends.inductor import InductorBackend, toolchain
from warmkiln_service.backends.inductor.gpu_toolchain import INSTALL
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.models.weights import Weights
from warmkiln_service.system.plain_paths import plain_name
from warmkiln_service.system.quiet import quiet_libraries

_WIDTH, _SECONDS, _TOLERANCE = 64, 600, 1e-3
_WRONG = "the plan's result is not eager PyTorch's"
# What a build's log may say, each with its cure. The first that it has is taken.
_CURES = (
    (r"no space left|disk quota", "make room in the temporary folder, or set TMPDIR"),
    (r"failed to map segment", "the temporary folder is mounted noexec: set TMPDIR to another"),
    (r"python\.h: no such", "install Python's headers, such as with `apt-get install python3-dev`"),
    (r"\b(cuda\w*\.h|(crt|nv|cuda)/[\w./]+): no such", f"{INSTALL} brings CUDA's headers"),
    (r"failed to find c compiler", "install gcc, or set CC to its path"),
    (r"libcuda\.so|-lcuda", "add the folder of the driver's libcuda.so.1 to LD_LIBRARY_PATH"),
    (r"out of memory", "free some memory on the device"),
    (r"no kernel image|ptxas.*(fatal|error)", "install a build of torch that supports this GPU"),
    (r"no such file or directory: 'ar'", "install binutils"),
    (re.escape(_WRONG), "use another compiler, and report this"),
)


def failure_on(device: torch.device) -> str:
    """With its cure. Empty if the plan ran."""
    with tempfile.TemporaryDirectory(prefix="warmkiln-doctor-") as folder:
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", __name__, str(device), folder],
                env=os.environ | {"TMPDIR": folder, "PYTHONWARNINGS": "ignore"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"a tiny plan was not built in {_SECONDS} s: try again on an idle machine"
    return explained(done.stdout or f"status {done.returncode}") if done.returncode else ""


def explained(log: str) -> str:
    lines = [each.strip() for each in log.splitlines() if each.strip()]
    for pattern, cure in _CURES:
        if said := [each for each in lines if re.search(pattern, each, re.I) and len(each) < 400]:
            return f"a tiny plan failed ({said[-1]}): {cure}"
    cause = next((each for each in lines if "error: " in each), lines[-1])
    return (
        f"a tiny plan failed ({cause[:400]}): {toolchain.compiler_name()} must build C++20 with "
        "OpenMP. Install GCC 11 or later, and set CXX to it"
    )


def _run(module: nn.Module, inputs: Tensors) -> Tensors:
    return {"output": module(inputs["tokens"])}


def _probe(device: torch.device, scratch: Path) -> None:
    def layers() -> nn.Module:
        return nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH), nn.SiLU())

    with torch.device("meta"):
        empty = layers()
    backend = InductorBackend(device)
    tokens = torch.randn(_WIDTH, _WIDTH).to(device)
    recipe = backend.adapt(Recipe(), "denoiser")
    module = layers().to(device).requires_grad_(False)
    (folder := scratch / "plan").mkdir()
    backend.build(BuildSpec(empty, _run, {"tokens": tuple(tokens.shape)}, recipe), folder, scratch)
    engine = backend.bind(backend.load(folder), Weights(module, device=device))
    if not float((engine({"tokens": tokens})["output"] - module(tokens)).abs().max()) < _TOLERANCE:
        sys.exit(_WRONG)


if __name__ == "__main__":
    quiet_libraries()
    sys.path[:] = map(plain_name, sys.path)
    _probe(torch.device(sys.argv[1]), Path(plain_name(sys.argv[2])))
