"""An ONNX Runtime session that reads torch's tensors where they are."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from warmkiln.errors import BuildFailedError
from warmkiln_service.backends.onnxruntime.providers import (
    CPU,
    OnnxRuntimeOptions,
    Provider,
    provider_chain,
)

_ERRORS_ONLY = 3


class Session:
    def __init__(
        self,
        model: Path,
        weights: Mapping[str, Tensor],
        provider: Provider,
        options: OnnxRuntimeOptions,
        device: torch.device,
    ) -> None:
        """The session copies `weights`, which take the place of the model's external data."""
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = _ERRORS_ONLY
        settings.intra_op_num_threads = torch.get_num_threads()
        # Each session has threads of its own, which would spin while the next engine runs.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        if provider is not CPU and not options.allow_cpu_nodes:
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        arrays = [each.numpy() for each in weights.values()]
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in arrays]
        settings.add_external_initializers(list(weights), values)
        chain = provider_chain(provider, options, device)
        try:
            self._session = onnxruntime.InferenceSession(model, settings, chain, enable_fallback=0)
        except Exception as error:  # its errors share no base class
            raise BuildFailedError(
                f"{provider.name} did not take the graph ({_gist(error, model)}): check its "
                "options and libraries with `warmkiln doctor`, or set onnxruntime.allow_cpu_nodes"
            ) from error
        # One that cannot load its libraries is left out with only a warning.
        if self._session.get_providers()[0] != provider.name:
            raise BuildFailedError(f"{provider.name} did not load: run `warmkiln doctor`")
        self._device = device
        self._memory = device if provider.in_torch_memory else torch.device("cpu")
        self.inputs = self._session.get_inputs()
        self.outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        binding = self._session.io_binding()
        place = (self._memory.type, self._memory.index or 0)
        held = [each.to(self._memory).contiguous() for each in tensors]
        for port, each in zip(self.inputs, held, strict=True):
            binding.bind_input(port.name, *place, _numpy_type(each), each.shape, each.data_ptr())
        for name in self.outputs:
            binding.bind_output(name, *place)
        if self._memory.type != "cpu":
            torch.accelerator.synchronize(self._memory)  # the session has a stream of its own
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        # A copy, because the next run may reuse this memory while torch's stream still reads it.
        return [_tensor_of(each).to(self._device, copy=True) for each in binding.get_outputs()]


def _tensor_of(value: Any) -> Tensor:
    return torch.from_numpy(value.numpy()) if value.device_name() == "cpu" else from_dlpack(value)


def _numpy_type(tensor: Tensor) -> Any:
    return torch.empty(0, dtype=tensor.dtype).numpy().dtype.type


def _gist(error: Exception, model: Path) -> str:
    return " ".join(str(error).replace(str(model), model.name).split())[-300:]
