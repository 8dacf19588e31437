"""Single-file checkpoints. Each is converted once to diffusers' layout, then loads as a folder."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders import single_file_utils as conversions

from warmkiln.errors import FailedPreconditionError, WarmkilnError, quoted
from warmkiln.manifests import key_digest
from warmkiln_service.error_text import gist
from warmkiln_service.models import accounting, folder, gguf_files, tensor_files
from warmkiln_service.models.conversion import DENOISER_MARK, convert, keeps_types
from warmkiln_service.models.mapped import Stored, map_safetensors
from warmkiln_service.models.packed_tensors import joined
from warmkiln_service.models.parts import digest_config
from warmkiln_service.models.sources import Source
from warmkiln_service.models.weight_store import WeightStore

log = logging.getLogger(__name__)

_RECORD_FILE = "conversion.json"
# A file that has a part has a tensor whose name starts so. A denoiser is always expected.
_TEXT_MARKS = "cond_stage_model.", "conditioner.", "text_encoders.clip"
_MARKS: Mapping[str, tuple[str, ...]] = {
    "AutoencoderKL": ("first_stage_model.", "vae.", "decoder."),
    "CLIPTextModel": _TEXT_MARKS,
    "CLIPTextModelWithProjection": _TEXT_MARKS,
    "T5EncoderModel": ("text_encoders.t5xxl.",),
}
_INERT = re.compile(
    "|".join(
        (
            r"^model_ema\.|^embedding_manager\.|(^|\.)loss\.",  # the trainer's
            # The noise schedule, which the config has too.
            r"^(betas|logvar|lvlb_weights|posterior_\w+|\w*alphas_cumprod\w*)$",
            r"^denoiser\.(log_)?sigmas$",
            r"(position_ids|logit_scale|attn_mask)$",
            # No pipeline projects the first text encoder, or runs SD 2's last layer.
            r"^(cond_stage_model\.|conditioner\.embedders\.0\.transformer\.).*text_projection",
            r"^text_encoders\.clip_l\..*text_projection",
            r"^cond_stage_model\.model\.transformer\.resblocks\.23\.",
            r"^text_encoders\.t5xxl\.transformer\.(shared|encoder\.embed_tokens)\.",  # one is taken
            r"^(model\.diffusion_model\.)?norm_final\.weight$",  # Z-Image's makers never read it
            r"^lora_(unet|te\d?)_",  # left by a merge, and no tool applies them
        )
    )
)
_SAMPLING_MARKERS = "v_pred", "ztsnr"
_EDM_MARKERS = "edm_mean", "edm_std"
_WITHOUT_WRAPPER = re.compile(r"^(cond_stage_model\.transformer\.)(?=embeddings|encoder|final_)")
_LORA_SIDE = re.compile(r"(?<=lora[._])(down|up|A|B)\b")
_OTHER_SIDE = {"down": "up", "up": "down", "A": "B", "B": "A"}


def _contents_of(path: Path) -> tuple[Mapping[str, Stored], Mapping[str, str]]:
    if not gguf_files.is_gguf(path):
        if (header := tensor_files.check(path)) is not None:
            return map_safetensors(path, header), header.get(tensor_files.METADATA) or {}
        file = tensor_files.read(path)
        return {name: Stored.of(each) for name, each in file.tensors.items()}, file.metadata
    if (found := gguf_files.read(path, path)).is_language_model:
        raise FailedPreconditionError(
            f"{path} is a GGUF of a language model ({quoted(found.architecture)}), and draws "
            "nothing: give a diffusion model's file, and set this one as its `text_encoder`"
        )
    return found.tensors, {}


class SingleFile:
    def __init__(self, path: Path, weight_store: WeightStore) -> None:
        self.path = path
        self._weight_store = weight_store
        self._stored, self._metadata = _contents_of(path)
        self._used: set[str] = set()
        tensor_files.refuse_lora(path, self._stored)

    @cached_property
    def _tensors(self) -> dict[str, Stored]:
        """NovelAI's file and its merges name CLIP's tensors as an old transformers did."""
        named = self._stored.items()
        tensors = {_WITHOUT_WRAPPER.sub(r"\1text_model.", name): each for name, each in named}
        return joined(tensors, self.path, self._metadata)

    @property
    def config_beside(self) -> Path | None:
        beside = self.path.with_suffix("")
        return beside.absolute() if beside != self.path and beside.is_dir() else None

    def config(self, locate: Callable[[str], Source], given: str, usual: str = "") -> Source:
        """A file has no config or tokenizer. They come from a folder, or from the hub."""
        if given or self.config_beside:
            return locate(given or str(self.config_beside))
        sizes = {
            name: torch.empty(each.shape, device="meta") for name, each in self._stored.items()
        }
        found = conversions.fetch_diffusers_config(sizes)
        name = usual or found["pretrained_model_name_or_path"]
        try:
            return locate(name)
        except WarmkilnError as error:
            raise FailedPreconditionError(
                f"{self.path} needs configs: put them in a folder beside it named "
                f"{self.path.stem}, or set the model's `config`. "
                f"Those of {name} were tried: {error}"
            ) from error

    def has(self, kind: Any) -> bool:
        """A language model, or a VAE of a newer kind, is always downloaded by itself."""
        is_apart = hasattr(kind, "config_class") or kind.__name__.startswith("Autoencoder")
        marks = _MARKS.get(kind.__name__, () if is_apart else ("",))
        return any(name.startswith(marks) for name in self._tensors)

    def scheduler_settings(self) -> dict[str, object]:
        """What the file, or the YAML beside it, says of how the model was trained."""
        tensors, settings = self._stored, dict[str, object]()
        stated = self._metadata.get("modelspec.prediction_type")
        if "v_pred" in tensors or stated == "v" or self._yaml_says("parameterization", "v"):
            settings["prediction_type"] = "v_prediction"
        elif stated == "epsilon":
            settings["prediction_type"] = "epsilon"
        signal = tensors.get("alphas_cumprod")
        if "ztsnr" in tensors or (signal and 0 in signal.read().flatten()[-1:].float()):
            settings["rescale_betas_zero_snr"] = True
        return settings

    def converted(self, kind: Any, config: Source) -> Source:
        """The folder of one part. `config` is that part's in the config folder."""
        settings = folder.read_json(config.fetched(with_weights=False) / "config.json")
        if kind.__name__ == "ControlNetModel" and self._yaml_says("global_average_pooling", "true"):
            settings["global_pool_conditions"] = True
        digest = self._weight_store.pin(self.path, copy=False)[1]
        recipe = {"config": digest_config(settings), "by": diffusers.__version__}
        recipe |= {"types": "kept"} if keeps_types(kind) else {}
        done = self._weight_store.conversions(digest) / key_digest(recipe | {"kind": kind.__name__})
        if (used := self._recorded_use(done)) is None:
            log.info("converting the %s of %s, once", kind.__name__, self.path)
            partial = done.with_suffix(".partial")
            for stale in filter(Path.exists, (partial, done)):
                shutil.rmtree(stale)
            partial.mkdir(parents=True)
            (partial / "config.json").write_text(json.dumps(settings))
            used = self._convert(kind, partial)
            if self._weight_store.pin(self.path, copy=False)[1] != digest:
                raise FailedPreconditionError(
                    f"{self.path} changed while it was being read: wait until it is written"
                )
            partial.rename(done)
            record = {"version": 1, "used": used, "digests": self._digests(done)}
            (done / _RECORD_FILE).write_text(json.dumps(record))
        self._used.update(used)
        return replace(config, path=done, mutable=False, variant="", repository=None)

    def check_all_is_used(self, left_out: Iterable[Any], is_edm: bool) -> None:
        """After its parts are converted. `left_out` are the classes of the unwanted ones."""
        marks = tuple(mark for kind in left_out for mark in _MARKS.get(kind.__name__, ()))
        read = {*self._used, *_SAMPLING_MARKERS, *(_EDM_MARKERS if is_edm else ())}
        self._refuse_unused((name for name in self._tensors if not name.startswith(marks)), read)

    def check_add_on_is_used(self) -> None:
        """A whole checkpoint may stand for its VAE or its ControlNet."""
        is_whole = any(name.startswith(DENOISER_MARK) for name in self._tensors)
        own = tuple({f"{name.partition('.')[0]}." for name in self._used}) if is_whole else ""
        self._refuse_unused((name for name in self._tensors if name.startswith(own)), self._used)

    def _refuse_unused(self, names: Iterable[str], used: set[str]) -> None:
        unused = [n for n in accounting.unaccounted(names, used, _INERT) if not self._is_stray(n)]
        fix = "set `config` to that of a model that has them, or use a plain checkpoint"
        accounting.refuse(self.path, "tensor", unused, fix)

    def _is_stray(self, name: str) -> bool:
        """Half of a LoRA's pair, which can change nothing."""
        other = _LORA_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name)
        return other != name and other not in self._tensors

    def _convert(self, kind: Any, place: Path) -> list[str]:
        try:
            used = convert(kind, self._tensors, place)
        except OSError:
            raise
        except Exception as error:  # each converter fails in its own way
            raise FailedPreconditionError(
                f"{self.path} does not hold the {kind.__name__} that its config describes "
                f"({type(error).__name__}: {gist(error)}): "
                "check that it is a whole checkpoint, and set `config` to that of its base model"
            ) from error
        whole_numbers = [name for name in used if not self._tensors[name].dtype.is_floating_point]
        quantised = accounting.unaccounted(whole_numbers, (), _INERT)
        accounting.refuse(self.path, "quantised tensor", quantised, "use a file in fp8 or wider")
        return used

    def _recorded_use(self, done: Path) -> list[str] | None:
        """None unless that conversion is there, as it was written."""
        try:
            record = json.loads((done / _RECORD_FILE).read_bytes())
            return list(record["used"]) if record["digests"] == self._digests(done) else None
        except (FileNotFoundError, ValueError):
            return None

    def _digests(self, done: Path) -> dict[str, str]:
        files = (each for each in done.iterdir() if each.name != _RECORD_FILE)
        return {each.name: self._weight_store.pin(each, copy=False)[1] for each in files}

    def _yaml_says(self, key: str, value: str) -> bool:
        yaml = self.path.with_suffix(".yaml")
        line = re.compile(rf"""^[ \t]*{key}:[ \t]*["']?{value}["']?[ \t]*(#.*)?$""", re.M | re.I)
        return yaml.is_file() and bool(line.search(folder.read_text(yaml)))
