"""The one thread that runs every engine and module, so that they never fight for the device."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import torch

from warmkiln_service.models.weights import CPU

T = TypeVar("T")


class DeviceThread:
    """First come, first served. A ThreadPoolExecutor's futures slow the hand-over of each step."""

    def __init__(self, threads: int, device: torch.device = CPU) -> None:
        self.device = device
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closing = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="device")
        self._thread.start()
        self.call(partial(torch.set_num_threads, threads))  # new threads follow it too
        if device.type != "cpu":
            self.call(partial(torch.accelerator.set_device_index, device))

    def call(self, work: Callable[[], T]) -> T:
        """Waits for the tasks ahead of it, and for its result."""
        reply: SimpleQueue[tuple[T] | BaseException] = SimpleQueue()
        self.post(partial(_attempt, work, lambda result: reply.put((result,)), reply.put))
        outcome = reply.get()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """For a caller with no thread to wait on."""
        future: Future[T] = Future()

        def task() -> None:
            if future.set_running_or_notify_cancel():
                _attempt(work, future.set_result, future.set_exception)

        self.post(task)
        return future

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._tasks.put(None)
        self._thread.join()

    def post(self, task: Callable[[], None]) -> None:
        """`task` must raise nothing."""
        with self._closing:
            if self._is_closed:
                raise RuntimeError("the device's thread has ended")
            self._tasks.put(task)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # or else the last engine to run could not be unloaded


def _attempt(
    work: Callable[[], T], succeed: Callable[[T], None], fail: Callable[[BaseException], None]
) -> None:
    try:
        succeed(work())
    except BaseException as error:  # noqa: BLE001 - the caller raises it
        fail(error)
