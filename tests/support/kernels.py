"""Calls the C++ kernels as a plan does, with no plan around them."""

import ctypes
import subprocess

from torch import Tensor
from torch.utils.cpp_extension import library_paths

from warmkiln_service.backends.inductor import toolchain
from warmkiln_service.backends.inductor.runtime import from_handle, to_handles


class Kernels:
    def __init__(self, folder, *flags):
        archive, library = toolchain.compile_kernels(folder, *flags), folder / "kernels.so"
        whole = "-Wl,--whole-archive", archive, "-Wl,--no-whole-archive"
        torch_cpu = f"-L{library_paths()[0]}", "-ltorch_cpu"
        link = [toolchain.compiler_name(), "-shared", "-fopenmp", *whole, *torch_cpu, "-o", library]
        subprocess.run(link, check=True)
        self._code = ctypes.CDLL(str(library))

    def call(self, name, *arguments):
        """The result, or None if the kernel refuses."""
        values = [
            ctypes.c_void_p(*to_handles([each]))
            if isinstance(each, Tensor)
            else ctypes.c_int64(each)
            for each in arguments
        ]
        result = ctypes.c_void_p()
        status = self._code[f"aoti_torch_cpu_{name}"](*values, ctypes.byref(result))
        for value in values:
            if isinstance(value, ctypes.c_void_p):
                from_handle(value)  # frees it
        return None if status else from_handle(result)
