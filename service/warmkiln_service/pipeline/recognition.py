"""What a model that came with no configs was taken to be."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Recognition:
    published: str  # the name of the model
    flavor: str
    flavor_from: str
    files: Mapping[str, str]  # by part, for those that are not in the model's own file
    distilled: bool

    def __str__(self) -> str:
        how = "as usual" if self.flavor_from == "usual" else f"by its {self.flavor_from}"
        paired = (f"its {part} is {file}" for part, file in self.files.items())
        few_steps = ", distilled" if self.distilled and self.flavor != "distilled" else ""
        return "; ".join(
            [f"{self.published}, of the flavor {self.flavor} {how}{few_steps}", *paired]
        )
