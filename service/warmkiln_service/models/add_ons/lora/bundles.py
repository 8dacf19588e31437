"""Embeddings that were trained with a LoRA, and saved in its file."""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from warmkiln.errors import FailedPreconditionError

MAX_BUNDLED = 256
UNNAMED = ""  # ai-toolkit saves one with no name
# AUTOMATIC1111's end as an embedding's own file does, and OneTrainer's with the encoder.
_KEY = re.compile(
    r"bundle_emb\.(?P<name>.+?)\.(?P<piece>string_to_(?:param|token)\..+|[^.]+)"
    r"|(?P<bare>emb_params|clip_l|clip_g)"
)
Bundles = Mapping[str, Mapping[str, Tensor]]  # the tensors of each, by its name


def taken_from(label: str, tensors: Mapping[str, Tensor]) -> tuple[Bundles, dict[str, Tensor]]:
    """Its embeddings, and its other tensors. One is checked only when a prompt names it."""
    bundled = defaultdict[str, dict[str, Tensor]](dict)
    rest = {}
    for key, tensor in tensors.items():
        if found := _KEY.fullmatch(key):
            bundled[found["name"] or UNNAMED][found["piece"] or found["bare"]] = tensor
        else:
            rest[key] = tensor
    if len(bundled) > MAX_BUNDLED:
        raise FailedPreconditionError(
            f"{label} has {len(bundled)} embeddings in it: save it with at most {MAX_BUNDLED}"
        )
    return dict(bundled), rest
