"""How the processes that we start get memory. Only a command sets this, for its own process.

By default every large temporary is mapped, faulted in page by page, and unmapped, for every step
of a model and every chunk of a blob.
"""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _TOP_PAD = -1, -3, -2  # glibc's names for mallopt's settings


def ask_for_huge_pages() -> None:
    """torch reads this as it is imported, and child processes inherit it."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def return_freed_memory() -> None:
    """After unloading, or else the heap would keep it. Any code may call this."""
    if hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def keep_freed_memory() -> None:
    """An operator's own settings win."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that a thread's heap can hold
    mallopt(_TRIM_THRESHOLD, 256 << 20)
    mallopt(_TOP_PAD, 64 << 20)  # keeps a thread's emptied heaps mapped
