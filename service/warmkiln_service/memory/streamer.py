"""Brings a module's layers their weights as they run, one block at a time."""

import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import torch
from torch import Tensor

from warmkiln_service.config.recipe import Precision
from warmkiln_service.memory.blocks import Block
from warmkiln_service.models.weights import Weights

log = logging.getLogger(__name__)


class WeightStreamer:
    def __init__(
        self,
        weights: Weights,
        precision: Precision,
        devices: Mapping[Block, torch.device],
        prefetch: bool,
        non_blocking: bool,
    ) -> None:
        self._weights = weights
        self._devices = devices
        self._non_blocking = non_blocking
        self._precision = precision
        self._prefetches = prefetch
        # Only during a call: each set of LoRAs that is kept has a streamer, and one runs at a time.
        self._fetcher: ThreadPoolExecutor | None = None
        on_gpu = weights.device.type != "cpu"
        self._stream = torch.Stream(weights.device) if prefetch and on_gpu else None
        # Blocks run in another order than they are defined in, which the first call shows.
        self._after: dict[Block | None, Block | None] = dict(pairwise(devices))
        self._block: Block | None = None
        self._tensors: dict[str, Tensor] = {}
        self._ahead: dict[Block, Future[dict[str, Tensor]]] = {}
        self._seconds = 0.0

    def tensors_of(self, block: Block) -> Mapping[str, Tensor]:
        if block is not self._block:
            self._leave_for(block)
            started = time.perf_counter()
            self._tensors = self._fetched(block) or self._fetch(block)
            if self._prefetches and (following := self._after.get(block)):
                self._fetcher = self._fetcher or ThreadPoolExecutor(1, "prefetch")
                self._ahead[following] = self._fetcher.submit(self._prefetch, following)
            self._seconds += time.perf_counter() - started
        return self._tensors

    def end_call(self) -> float:
        """Lets go of all, and says how long the call waited for its weights."""
        self._leave_for(None)
        self._fetched(None)
        if self._fetcher:
            self._fetcher.shutdown()
            self._fetcher = None
        seconds = self._seconds
        self._seconds = 0
        return seconds

    def _leave_for(self, block: Block | None) -> None:
        if self._stream:  # memory from that stream could be reused while this one still reads it
            torch.accelerator.current_stream(self._weights.device).synchronize()
        self._after[self._block] = block
        self._block = block
        self._tensors = {}

    def _fetched(self, block: Block | None) -> dict[str, Tensor] | None:
        ahead = self._ahead
        self._ahead = {}
        for guess, work in ahead.items():
            if work.exception() is None and guess is block:  # a failure comes again when it is used
                return work.result()
        return None

    def _fetch(self, block: Block) -> dict[str, Tensor]:
        device = self._devices[block]
        log.debug("streaming %s to %s", block.paths[0], device)
        return {
            name: self._weights.read(name, self._precision, device, self._non_blocking)
            for name in block.movable
        }

    def _prefetch(self, block: Block) -> dict[str, Tensor]:
        if not self._stream:
            return self._fetch(block)
        with self._stream:
            tensors = self._fetch(block)
        self._stream.synchronize()
        return tensors
