"""Runs a call on the device thread: reserves its memory, and calls an engine or a module."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from warmkiln_service.backends.base import BakedInError, Tensors
from warmkiln_service.memory.bound_engine import BoundEngine
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.request_memory import RequestMemory
from warmkiln_service.memory.residency import Allocation
from warmkiln_service.models.add_ons.lora.factors import Factors, adding
from warmkiln_service.models.precision import DTYPES
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.working_memory import in_tiles, tile_for, working_bytes


@dataclass(frozen=True)
class EngineRunner:
    memory: RequestMemory
    placed: PlacedModule
    engine: Allocation[BoundEngine]
    working: int  # bytes, beside the weights
    subject: str
    factors: Allocation[Factors] | None = None  # for block plans that take them

    def __call__(self, inputs: Tensors) -> Tensors:
        with ExitStack() as held:
            run = held.enter_context(self.memory.using(self.placed, self.engine, self.working))
            factors = None
            if self.factors:
                factors = held.enter_context(self.memory.using(self.placed, self.factors, 0))
            outputs = run(inputs, factors)
            self.memory.note(run.report, self.subject)
            return outputs


class ComponentRunner:
    """Runs one request's calls of a component on its engine, or else in eager PyTorch."""

    def __init__(
        self,
        call: Call,
        memory: RequestMemory,
        placed: PlacedModule,
        engine: EngineRunner | None,
        working: int,
        factors: Allocation[Factors] | None = None,
    ) -> None:
        """For eager PyTorch, `placed` has the request's LoRAs merged, apart from any `factors`."""
        self.placed = placed
        self.working = working
        self.fallback_reason = ""  # why it did not run as it was meant to
        self._call = call
        self._memory = memory
        self._tile = tile_for(call)
        self._engine = engine
        self._factors = factors
        self._subject = str(call)
        self._how = "layer by layer" + (" and in tiles, which may show seams" if self._tile else "")

    @property
    def allocation(self) -> Allocation[Any]:
        return self._engine.engine if self._engine else self.placed.eager

    def __call__(self, inputs: Tensors) -> Tensors:
        while True:
            with self._memory.attempt(self._call, self._subject, self._how) as low_memory:
                if low_memory and self.placed.weights:
                    self._fall_back(f"it ran out of memory, so it ran {self._how}")
                if self._engine:
                    try:
                        return self._engine(inputs)
                    except BakedInError as error:
                        self._fall_back(f"it has a LoRA, and {error}")
                return self._run_eager(inputs, low_memory)

    def _run_eager(self, inputs: Tensors, low_memory: bool) -> Tensors:
        call = self._call
        precision = self.placed.precision
        tile = self._tile if low_memory else 0
        working = working_bytes(call, DTYPES[precision].itemsize, tile) if tile else self.working
        with self._memory.eager(self.placed, working, low_memory) as module, ExitStack() as held:
            if self._factors:
                factors = held.enter_context(self._memory.using(self.placed, self._factors, 0))
                held.enter_context(adding(module, factors))
            used = in_tiles(module, tile) if tile else module
            return call.component.run_eager(used, precision, inputs)

    def _fall_back(self, reason: str) -> None:
        self._engine = None
        self.fallback_reason = reason
