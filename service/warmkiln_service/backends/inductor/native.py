"""The kernels' C interface: declared to AOTInductor, and called with no plan around them."""

import ctypes
from pathlib import Path
from typing import Any

from torch import Tensor

from warmkiln_service.backends.inductor.runtime import from_handle, to_handles

# How AOTInductor passes each type of an operator's schema.
_C_TYPES: dict[str, tuple[str, Any]] = {
    "Tensor": ("AtenTensorHandle", ctypes.c_void_p),
    "Optional[Tensor]": ("AtenTensorHandle*", ctypes.c_void_p),
    "int": ("int64_t", ctypes.c_int64),
    "float": ("double", ctypes.c_double),
    "bool": ("int32_t", ctypes.c_int32),
}


def _symbol(kernel: Any, device_type: str = "cpu") -> str:
    return f"aoti_torch_{device_type}_{kernel._opname}"


def _types(kernel: Any) -> list[str]:
    return [str(argument.type) for argument in kernel._schema.arguments]


def declaration(kernel: Any, device_type: str = "cpu") -> str:
    parameters = ", ".join(_C_TYPES[name][0] for name in _types(kernel))
    return f"AOTITorchError {_symbol(kernel, device_type)}({parameters}, AtenTensorHandle*)"


class NativeKernels:
    def __init__(self, library: Path) -> None:
        self._code = ctypes.CDLL(str(library))

    def __call__(self, kernel: Any, *arguments: object) -> Tensor:
        values: list[Any] = []
        handles = []
        defaults = (each.default_value for each in kernel._schema.arguments[len(arguments) :])
        for name, argument in zip(_types(kernel), (*arguments, *defaults), strict=True):
            if isinstance(argument, Tensor):
                handles.append(ctypes.c_void_p(*to_handles([argument])))
                values.append(handles[-1] if name == "Tensor" else ctypes.byref(handles[-1]))
            else:
                values.append(_C_TYPES[name][1](argument))
        result = ctypes.c_void_p()
        status = self._code[_symbol(kernel)](*values, ctypes.byref(result))
        for handle in handles:
            from_handle(handle)  # frees it
        if status:
            raise ValueError(f"the kernel {kernel._opname} refused its arguments")
        return from_handle(result)
