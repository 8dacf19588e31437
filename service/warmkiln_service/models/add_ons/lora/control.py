"""Control LoRAs. They look like LoRAs, but need a picture that no pipeline here gives them."""

import re
from collections.abc import Mapping, Sequence

from warmkiln.errors import FailedPreconditionError

_INPUT = re.compile(r"(img_in|x_embedder)\.lora[._](A|down)(\.\w+)?\.weight$")
_WITH_A_PICTURE = 128  # FLUX.1's 64 channels, and as many again
# FLUX.2 has 128 channels of its own, and none of these layers.
_ONLY_IN_FLUX_1 = re.compile(r"vector_in|text_embedder|blocks[._]\d+[._](img_mod|norm1)[._]lin")
_STABILITY_MARKER = "lora_controlnet"


def refuse(label: object, sizes: Mapping[str, Sequence[int]]) -> None:
    """`sizes` are those of a file's tensors."""
    inputs = (list(size[1:]) for name, size in sizes.items() if _INPUT.search(name))
    if [_WITH_A_PICTURE] in inputs and any(map(_ONLY_IN_FLUX_1.search, sizes)):
        raise FailedPreconditionError(
            f"{label} is a FLUX.1 control LoRA, such as Depth or Canny, and warmkiln gives FLUX no "
            "control picture: leave it out, or use a ControlNet with an SD or SDXL model"
        )
    if _STABILITY_MARKER in sizes:
        raise FailedPreconditionError(
            f"{label} is one of Stability's Control-LoRAs, which are not served: "
            "use a whole ControlNet for SDXL, as one of `controlnets`"
        )
