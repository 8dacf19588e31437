"""A file with one module's tensors or with a whole model's, as its header describes it."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from warmkiln_service.models.formats import accounting, folder, gguf_files, tensor_files
from warmkiln_service.models.formats.conversion import Conversion
from warmkiln_service.models.formats.sections import FileTensor, Section
from warmkiln_service.models.mapped import Stored
from warmkiln_service.models.quantized.packed_tensors import joined

# What a whole checkpoint puts before the names of each module's tensors.
DENOISER = r"(model\.)?diffusion_model\."
VAE = r"first_stage_model\.|vae\."
CONTROLNET = r"control_model\."
TEXT_ENCODER = (
    r"(cond_stage_model|conditioner\.embedders\.\d)\.(transformer|model)\."
    r"|text_encoders\.\w+\.transformer\."
)
_PREFIX = re.compile("|".join((DENOISER, VAE, CONTROLNET, TEXT_ENCODER)))
_INERT = re.compile(
    "|".join(
        (
            r"^model_ema\.|^embedding_manager\.|(^|\.)loss\.",  # the trainer's
            # The noise schedule, which the config has too, and what samplers work out from it.
            r"^(betas|logvar|lvlb_weights|posterior_\w+|\w*alphas_cumprod\w*|ddim_\w+)$",
            r"^(denoiser\.|model_sampling\.)?(log_)?sigmas$",
            r"(position_ids|logit_scale|attn_mask)$",
            r"^cond_stage_model\.text_projection$",  # no pipeline projects that encoder
            r"^lora_(unet|te\d?)_",  # left by a merge, and no tool applies them
            r"^(v_pred|ztsnr)$",  # `scheduler_settings` reads them
        )
    )
)
_LORA_SIDE = re.compile(r"(?<=lora[._])(down|up|A|B)\b")
_OTHER_SIDE = {"down": "up", "up": "down", "A": "B", "B": "A"}


class SingleFile:
    """Opening one reads no weights, unless it is a pickle of the oldest kind."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.gguf = gguf_files.read(path) if gguf_files.is_gguf(path) else None
        stored, self.metadata = (
            (self.gguf.tensors, self.gguf.metadata) if self.gguf else tensor_files.mapped(path)
        )
        tensor_files.refuse_lora(path, stored)
        self._tensors = joined(stored, path, self.metadata)

    @property
    def config_beside(self) -> Path | None:
        beside = self.path.with_suffix("")
        return beside.absolute() if beside != self.path and beside.is_dir() else None

    def sections(self, prefixes: str) -> list[Section]:
        """Those that have one of these prefixes, in the order of their names."""
        found = (each for each in self._sections.values() if re.fullmatch(prefixes, each.prefix))
        return sorted(found, key=lambda each: each.prefix)

    def section(self, prefixes: str) -> Section:
        """The first of those, or else all that has no prefix."""
        return next(iter(self.sections(prefixes)), self._sections[""])

    def find(self, last_name: str) -> Stored | None:
        """A marker or a tokenizer, whichever prefix it has."""
        named = self._tensors.items()
        return next((each for name, each in named if name.rpartition(".")[2] == last_name), None)

    def scheduler_settings(self) -> dict[str, object]:
        """What the file, or the YAML beside it, says of how the model was trained."""
        tensors = self._tensors
        settings = dict[str, object]()
        stated = self.metadata.get("modelspec.prediction_type")
        if "v_pred" in tensors or stated == "v" or self.yaml_says("parameterization", "v"):
            settings["prediction_type"] = "v_prediction"
        elif stated == "epsilon":
            settings["prediction_type"] = "epsilon"
        signal = tensors.get("alphas_cumprod")
        if "ztsnr" in tensors or (signal and 0 in signal.read().flatten()[-1:].float()):
            settings["rescale_betas_zero_snr"] = True
        return settings

    def yaml_says(self, key: str, value: str) -> bool:
        yaml = self.path.with_suffix(".yaml")
        line = re.compile(rf"""^[ \t]*{key}:[ \t]*["']?{value}["']?[ \t]*(#.*)?$""", re.M | re.I)
        return yaml.is_file() and bool(line.search(folder.read_text(yaml)))

    def check_all_is_in(self, conversion: Conversion) -> None:
        """For a file that is used for one module. A whole checkpoint may stand for that."""
        self.refuse_unused(conversion.accounted_for, prefix=conversion.prefix)

    def refuse_unused(
        self, accounted_for: Collection[str], markers: Collection[str] = (), prefix: str = ""
    ) -> None:
        """Of the tensors with that prefix. `markers` are the last names of some that were read."""
        names = (name for name in self._tensors if name.startswith(prefix))
        unused = [
            name
            for name in accounting.unaccounted(names, accounted_for, _INERT)
            if name.rpartition(".")[2] not in markers and not self._is_stray(name)
        ]
        fix = "set `config` to that of a model that has them, or use a plain checkpoint"
        accounting.refuse(self.path, "tensor", unused, fix)

    def _is_stray(self, name: str) -> bool:
        """Half of a LoRA's pair, which can change nothing."""
        other = _LORA_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name)
        return other != name and other not in self._tensors

    @cached_property
    def _sections(self) -> Mapping[str, Section]:
        groups: dict[str, dict[str, FileTensor]] = {"": {}}
        for name, stored in self._tensors.items():
            prefix = found[0] if (found := _PREFIX.match(name)) else ""
            groups.setdefault(prefix, {})[name.removeprefix(prefix)] = FileTensor(name, stored)
        return {
            prefix: Section(self.path, prefix, tensors, self.metadata)
            for prefix, tensors in groups.items()
        }


def origins(sections: Iterable[Section]) -> set[str]:
    """The whole names of their tensors."""
    return {each.origin for section in sections for each in section.tensors.values()}
