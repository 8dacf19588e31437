"""A model before it is loaded: its family, and where each of its parts is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from warmkiln.errors import FailedPreconditionError, quoted
from warmkiln_service.models.formats import folder
from warmkiln_service.models.formats.conversion import Conversion
from warmkiln_service.models.sources.source import Source
from warmkiln_service.pipeline.families.base import Family
from warmkiln_service.pipeline.recognition import Recognition

# A folder, a section of a single file, or a tokenizer that is yet to be looked for.
Origin = Source | Conversion | Callable[[], Source]


@dataclass(frozen=True)
class Layout:
    family: Family
    parts: Mapping[str, tuple[Any, Origin]]  # with the class of each
    options: Mapping[str, Any]
    scheduler_settings: Mapping[str, object]
    graphs: Mapping[str, tuple[Any, Path]] = field(default_factory=dict)  # modules that are ONNX
    # Gives the config of the VAE that its `vae` setting replaces, if there is one.
    replaced_vae: Callable[[], Mapping[str, Any] | None] = lambda: None
    recognition: Recognition | None = None

    def check_variant(self, variant: str) -> None:
        """A part may lack the variant. If all do, it is a slip that would serve other weights."""
        places = (
            source.fetched(issubclass(kind, torch.nn.Module))
            for kind, source in self.parts.values()
            if isinstance(source, Source)
        )
        files = filter(None, (folder.find_weights(place, variant) for place in places))
        if variant and not any(f".{variant}" in file.suffixes for file in files):
            raise FailedPreconditionError(
                f"it has no weights of the variant {quoted(variant)}: "
                "check the name, or leave `variant` unset"
            )
