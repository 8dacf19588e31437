"""Reads an upscaler's file. spandrel tells its architecture, from tensors that were read safely."""

import copy
import json
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warmkiln.errors import FailedPreconditionError
from warmkiln.manifests import key_digest
from warmkiln_hosting.error_text import gist
from warmkiln_service.models.architecture import architecture_of, without_weights
from warmkiln_service.models.formats import tensor_files
from warmkiln_service.models.mapped import offload
from warmkiln_service.models.parts import Part
from warmkiln_service.models.precision import named_tensors
from warmkiln_service.models.weights import Weights
from warmkiln_service.pipeline.components.upscalers import UpscalerNet, home_of

TILE = 256
MAX_FILE_BYTES = 2 << 30
_LEAST_SIDE = 8
_CONVOLUTIONAL = "ESRGAN", "Compact", "SPAN"  # one trace of their code serves every size
# Trainers save several sets of weights in one file. The first of these that it has is the one.
_WRAPPERS = "model_state_dict", "params_ema", "params-ema", "params", "model", "net"
_SAME = 1e-4
_FIX = "give an upscaler that spandrel knows, such as an ESRGAN or a Real-ESRGAN"


def load_upscaler(
    file: Path, digest: str, label: Path, device: torch.device, offload_dir: Path
) -> Part:
    """`file` is a copy that will not change, and `label` is the operator's own."""
    described = _described(_tensors_in(file, label), label)
    config = _config_of(described, label)
    try:
        net = UpscalerNet(**config).eval().requires_grad_(False)
        pixels = torch.rand(1, config["channels"], *[_trial_side(config)] * 2)
        expected = described(pixels.clone())  # first, as some work out weights as they run
        net.net.load_state_dict(described.model.state_dict())
        difference = (net(pixels).clamp(0, 1) - expected).abs().max()
    except Exception as error:  # each architecture fails in its own way
        raise _unserved(label, described, f"did not run ({gist(error)})") from error
    if not difference <= _SAME:
        raise _unserved(label, described, "needs more than a picture, or gives NaN")
    meta_module = without_weights(UpscalerNet, architecture_of(net))
    sources = offload(named_tensors(net).items(), offload_dir)
    return Part(meta_module, key_digest({"file": digest}), Weights(meta_module, sources, device))


def _tensors_in(file: Path, label: Path) -> dict[str, Tensor]:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise FailedPreconditionError(f"{label} is over {MAX_FILE_BYTES >> 30} GiB: {_FIX}")
    tensors = tensor_files.parse(file.read_bytes(), str(label)).tensors
    for start in (f"{each}." for each in _WRAPPERS):
        inner = {n.removeprefix(start): each for n, each in tensors.items() if n.startswith(start)}
        # The first ESRGANs number their layers under "model".
        if inner and not all(name[0].isdigit() for name in inner):
            return inner
    return tensors


def _described(tensors: dict[str, Tensor], label: Path) -> Any:
    try:
        import spandrel
    except ImportError as error:
        raise FailedPreconditionError(
            f"upscalers need {error.name}: pip install 'warmkiln[upscale]'"
        ) from None
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            plain = spandrel.canonicalize_state_dict(tensors)
            return spandrel.ModelLoader().load_from_state_dict(plain).eval()
    except spandrel.UnsupportedModelError:
        raise FailedPreconditionError(f"{label} is no upscaler of a known kind: {_FIX}") from None
    except Exception as error:  # it resembles one, and each architecture fails in its own way
        raise FailedPreconditionError(
            f"{label} is not the upscaler that it resembles ({gist(error)}): {_FIX}"
        ) from error


def _config_of(described: Any, label: Path) -> dict[str, Any]:
    channels = described.input_channels
    if described.purpose not in ("SR", "Restoration"):
        raise _unserved(label, described, "is for faces or for inpainting")
    if channels != described.output_channels or channels not in (1, 3):
        problem = f"turns {channels} channels into {described.output_channels}"
        raise _unserved(label, described, problem)
    needs = described.size_requirements
    least = max(needs.minimum, _LEAST_SIDE)
    least += -least % needs.multiple_of
    return {
        "home": home_of(described.model),
        "name": type(described.model).__name__,
        "hyperparameters": _as_json(described.model.hyperparameters),
        "spandrel_version": version("spandrel"),
        "scale": described.scale,
        "channels": channels,
        "tile": max(TILE + -TILE % needs.multiple_of, least),
        "least_side": least,
        "size_multiple": needs.multiple_of,
        "takes_any_size": described.architecture.id in _CONVOLUTIONAL,
        "force_upcast": not described.supports_half,
        "needs_fp32": not (described.supports_bfloat16 and _runs_narrow(described, least)),
    }


def _runs_narrow(described: Any, side: int) -> bool:
    """spandrel says so of some, such as SwinIR, that mix a mask in fp32 into their work."""
    pixels = torch.zeros(1, described.input_channels, side, side, dtype=torch.bfloat16)
    try:
        with torch.no_grad():
            copy.deepcopy(described.model).to(pixels.dtype)(pixels)
    except Exception:  # noqa: BLE001 - if it fails in fp32 too, the trial says so
        return False
    return True


def _as_json(hyperparameters: dict[str, Any]) -> Any:
    """As a build gets them. A layer's class is left to its default, which the trial checks."""
    plain = {name: each for name, each in hyperparameters.items() if not callable(each)}
    return json.loads(json.dumps(plain))


def _trial_side(config: dict[str, Any]) -> int:
    return int(config["least_side"]) * (2 if config["least_side"] < 16 else 1)


def _unserved(label: Path, described: Any, problem: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{label} is a {described.architecture.name} that {problem}: {_FIX}"
    )
