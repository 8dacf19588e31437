"""A graph that someone else exported, which has its own types and may have fixed sizes."""

import torch
from torch import Tensor

from warmkiln.errors import FailedPreconditionError, InvalidArgumentError
from warmkiln_service.backends.base import Tensors
from warmkiln_service.backends.onnxruntime.session import Session

_TYPES = {"float": "float32", "double": "float64"}


class ExternalGraph:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.sizes = {each.name: each.shape for each in session.inputs}
        named = {each.name: each.type.removeprefix("tensor(")[:-1] for each in session.inputs}
        self._types = {name: getattr(torch, _TYPES.get(kind, kind)) for name, kind in named.items()}
        self.precision = "fp16" if torch.float16 in self._types.values() else "fp32"

    def __call__(self, inputs: Tensors) -> Tensors:
        if absent := self.sizes.keys() - inputs.keys():
            raise FailedPreconditionError(
                f"the model's ONNX graph takes {', '.join(sorted(absent))}, which its pipeline "
                "does not give: serve the model that it was exported from"
            )
        outputs = self._session([self._fitted(name, inputs[name]) for name in self.sizes])
        return dict(zip(self._session.outputs, (each.float() for each in outputs), strict=True))

    def _fitted(self, name: str, tensor: Tensor) -> Tensor:
        size = self.sizes[name]
        if name == "timestep" and size in ([], [1]):
            tensor = tensor[0].reshape(size)
        sides = zip(size, tensor.shape, strict=False)
        if any(isinstance(fixed, int) and fixed != side for fixed, side in sides):
            raise InvalidArgumentError(
                f"the model's ONNX graph takes a {name} of {size}, and this request makes one of "
                f"{list(tensor.shape)}: use the size, batch and guidance that it was exported for"
            )
        return tensor.to(self._types[name])
