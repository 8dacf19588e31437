"""A process's memory, by the kernel's account."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.1


def counter(pid: int, name: str) -> int:
    """In bytes. VmHWM is the peak of all that is resident, and RssAnon leaves out mapped files."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{name}:"))


def of_children(pid: int) -> int:
    """The resident bytes of all that a process has started: a build and its compilers."""
    total = 0
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # it ended as it was read
            total += child.memory_info().rss
    return total


@contextmanager
def watch(read: Callable[[], int]) -> Iterator[list[int]]:
    samples = [read()]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            samples.append(read())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()
