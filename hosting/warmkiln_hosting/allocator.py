"""How the processes that we start get memory. Only a command sets this, for its own process.

By default every large temporary is mapped, faulted in page by page, and unmapped, for every step
of a model and every chunk of a blob.
"""

import ctypes
import os
import platform

# glibc's names for mallopt's settings.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8


def ask_for_huge_pages() -> None:
    """torch reads this as it is imported, and child processes inherit it."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def return_freed_memory() -> None:
    """After unloading, or else the heap would keep it. Any code may call this."""
    if hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def keep_freed_memory() -> None:
    _set(_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
    _set(_TRIM_THRESHOLD, 256 << 20)
    _set(_TOP_PAD, 64 << 20)  # keeps an emptied heap mapped


def use_one_heap() -> None:
    """Call it before any thread starts. The top of a thread's own heap cannot be given back."""
    _set(_ARENA_MAX, 1)


def _set(setting: int, value: int) -> None:
    """An operator's own settings win."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not tuned and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(setting, value)
