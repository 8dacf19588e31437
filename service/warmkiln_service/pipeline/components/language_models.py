"""The language model that reads a chat prompt. Its pipeline's own code runs beside it."""

from dataclasses import dataclass
from typing import Any, cast

from warmkiln_service.config.recipe import Precision
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.components import Component
from warmkiln_service.pipeline.components.transformers import with_first_tensor
from warmkiln_service.pipeline.proxies.modules import as_if_fp32
from warmkiln_service.pipeline.shape import Shape


@dataclass(frozen=True, eq=False)
class _Beside(Component):
    def _run_at(self, precision: Precision, module: Any, inputs: Any) -> Any:
        return self.run(as_if_fp32(module, module.device, DTYPES[precision]), inputs)


# Its one input is a function of the module, because a pipeline may hook into that.
LANGUAGE_MODEL = _Beside(
    name="text_encoder",
    part="text_encoder",
    kind=None,
    stage="text",
    gather=lambda work: {"work": work},
    run=lambda module, inputs: with_first_tensor(cast(Any, inputs["work"])(module)),
    blank=None,
    reply=lambda outputs: outputs["result"],
    own_shape=lambda shape: Shape(0, 0, 1, None, 0),
    inert_config=("dtype", "architectures"),
    variant="language model",
    blocks=(
        "MistralDecoderLayer",
        "Qwen2_5_VLDecoderLayer",
        "Qwen3DecoderLayer",
        "Qwen3VLTextDecoderLayer",
    ),
    is_plain=False,
)
