"""Single-file checkpoints. Each is converted once to diffusers' layout, then loads as a folder."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders import single_file_utils as conversions
from torch import nn

from warmkiln.errors import FailedPreconditionError, WarmkilnError
from warmkiln.manifests import key_digest
from warmkiln_service.error_text import gist
from warmkiln_service.models import folder, tensor_files
from warmkiln_service.models.parts import digest_config
from warmkiln_service.models.snapshots import Snapshots
from warmkiln_service.models.sources import Source

log = logging.getLogger(__name__)

_V_PREDICTION = re.compile(r"""^\s*parameterization:\s*["']?v["']?\s*(#.*)?$""", re.MULTILINE)
# A file that has a part has a tensor whose name starts so. Other parts are always expected.
_TEXT_MARKS = "cond_stage_model.", "conditioner.", "text_encoders.clip"
_MARKS: Mapping[str, tuple[str, ...]] = {
    "AutoencoderKL": ("first_stage_model.", "vae.", "decoder."),
    "CLIPTextModel": _TEXT_MARKS,
    "CLIPTextModelWithProjection": _TEXT_MARKS,
    "T5EncoderModel": ("text_encoders.t5xxl.",),
}


class SingleFile:
    def __init__(self, path: Path, snapshots: Snapshots) -> None:
        self.path = path
        self._snapshots = snapshots
        tensor_files.refuse_lora(path, self._contents.tensors)

    @cached_property
    def _contents(self) -> tensor_files.TensorFile:
        return tensor_files.read(self.path)

    def config(self, locate: Callable[[str], Source], given: str, usual: str = "") -> Source:
        """A file has no config or tokenizer. They come from a folder, or from the hub."""
        beside = self.path.with_suffix("")
        if given or (beside != self.path and beside.is_dir()):
            return locate(given or str(beside.absolute()))
        found = conversions.fetch_diffusers_config(self._contents.tensors)
        name = usual or found["pretrained_model_name_or_path"]
        try:
            return locate(name)
        except WarmkilnError as error:
            raise FailedPreconditionError(
                f"{self.path} needs configs: put them in a folder beside it named {beside.name}, "
                f"or set the model's `config`. Those of {name} were tried: {error}"
            ) from error

    def has(self, kind: Any) -> bool:
        marks = _MARKS.get(kind.__name__, ("",))
        return any(name.startswith(marks) for name in self._contents.tensors)

    def scheduler_settings(self) -> dict[str, object]:
        """What the file, or the YAML beside it, says of how the model was trained."""
        tensors, yaml = self._contents.tensors, self.path.with_suffix(".yaml")
        settings: dict[str, object] = {}
        stated = self._contents.metadata.get("modelspec.prediction_type")
        in_yaml = yaml.is_file() and _V_PREDICTION.search(folder.read_text(yaml))
        if "v_pred" in tensors or stated == "v" or in_yaml:
            settings["prediction_type"] = "v_prediction"
        elif stated == "epsilon":
            settings["prediction_type"] = "epsilon"
        if "ztsnr" in tensors:
            settings["rescale_betas_zero_snr"] = True
        return settings

    def converted(self, kind: Any, config: Source) -> Source:
        """The folder of one part. `config` is that part's in the config folder."""
        settings = folder.read_json(config.fetched(with_weights=False) / "config.json")
        digest = self._snapshots.pin(self.path, copy=False)[1]
        recipe = {"config": digest_config(settings), "by": diffusers.__version__}
        done = self._snapshots.conversions(digest) / key_digest(recipe | {"kind": kind.__name__})
        if not done.exists():
            log.info("converting the %s of %s, once", kind.__name__, self.path)
            partial = done.with_suffix(".partial")
            if partial.exists():
                shutil.rmtree(partial)
            partial.mkdir(parents=True)
            (partial / "config.json").write_text(json.dumps(settings))
            self._convert(kind, partial).save_pretrained(partial)
            if self._snapshots.pin(self.path, copy=False)[1] != digest:
                raise FailedPreconditionError(
                    f"{self.path} changed while it was being read: wait until it is written"
                )
            partial.rename(done)
        return replace(config, path=done, mutable=False, variant="", repository=None)

    def _convert(self, kind: Any, config: Path) -> Any:
        tensors = dict(self._contents.tensors)
        options = {"config": str(config), "local_files_only": True, "torch_dtype": torch.float32}
        try:
            if kind.__name__.startswith("CLIP"):
                module = conversions.create_diffusers_clip_model_from_ldm(kind, tensors, **options)
            elif kind.__name__.startswith("T5"):
                convert = conversions.create_diffusers_t5_model_from_checkpoint
                module = convert(kind, tensors, **options)
                module.tie_weights()
            else:
                module = kind.from_single_file(tensors, **options)
            _check_filled(module)
        except Exception as error:  # each converter fails in its own way
            raise FailedPreconditionError(
                f"{self.path} does not hold the {kind.__name__} that its config describes "
                f"({type(error).__name__}: {gist(error)}): "
                "check that it is a whole checkpoint, and set `config` to that of its base model"
            ) from error
        return module


def _check_filled(module: nn.Module) -> None:
    if missing := [name for name, tensor in module.named_parameters() if tensor.is_meta]:
        raise ValueError(f"{len(missing)} tensors are missing, such as {missing[0]}")
