"""Which of a model's denoisers a LoRA is for. Its tensors fit both experts alike."""

import re

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.loading.files.file_names import plain
from warmkiln_service.pipeline.model import Model

_EXPERTS = {"high_noise": slice(1), "low_noise": slice(1, 2), "both": slice(2)}


def denoisers_for(model: Model, expert: str, lora: str, warnings: list[str]) -> list[Part]:
    """`lora` is the name of its file."""
    if expert and expert not in _EXPERTS:
        raise InvalidArgumentError(
            f"expert is {quoted(expert)}; {suggestion(expert, _EXPERTS)}", field="expert"
        )
    parts = [model.held[each.part] for each in model.family.denoisers]
    if len(parts) == 1:
        if expert not in ("", "both"):
            raise InvalidArgumentError(
                f"{model.name} has one denoiser, and no experts: leave expert unset", field="expert"
            )
        return parts
    words = plain(lora)
    said = {f"{each}_noise" for each in re.findall(r"\b(high|low) ?noise\b", words)}
    if not expert and len(said) == 1:
        return parts[_EXPERTS[said.pop()]]
    if not expert and re.search(r"\b(high|low)", words):
        warnings.append(
            f"the LoRA {quoted(lora)} was applied to both experts: if it is for one, set its "
            "expert to high_noise or low_noise"
        )
    return parts[_EXPERTS[expert or "both"]]
