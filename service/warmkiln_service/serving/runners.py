"""What runs each of a request's calls: an engine or eager PyTorch, with its LoRAs merged in."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from warmkiln_service.backends.base import BakedInError, Tensors
from warmkiln_service.engines.entries import EngineOutcome, EngineUse
from warmkiln_service.engines.keys import EngineSpec
from warmkiln_service.engines.manager import EngineManager
from warmkiln_service.memory.placed_modules import PlacedModule
from warmkiln_service.memory.request_memory import RequestMemory
from warmkiln_service.memory.residency import Allocation, NoRoomError, Reservation, Residency
from warmkiln_service.models.lora.merging import Patch
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.working_memory import in_tiles, tile_for, working_bytes
from warmkiln_service.scheduling.batching import BatchEngine, NamedRunner
from warmkiln_service.serving.merged_sets import MergedSet, MergedSets, name_of
from warmkiln_service.serving.run import Run

BatchEngineUses = Mapping[
    str, Mapping[int, EngineUse]
]  # by a need's digest, and then by batch size


class _Caller:
    """Makes one of a request's calls, and keeps `use` true to what ran."""

    def __init__(
        self, memory: RequestMemory, spec: EngineSpec, use: EngineUse, placed: PlacedModule
    ) -> None:
        self.use, self.placed, self.working = use, placed, spec.working_bytes
        self._memory, self._spec, self._tile = memory, spec, tile_for(spec.call)
        self._subject = f"the {spec.call.component.name} of {spec.model.name}"
        self._how = "layer by layer" + (" and in tiles, which may show seams" if self._tile else "")

    @property
    def allocation(self) -> Allocation[Any]:
        return self.use.engine or self.placed.eager

    def __call__(self, inputs: Tensors) -> Tensors:
        attempt = partial(self._attempt, inputs)
        return self._memory.retrying(self._spec.digest, self._subject, self._how, attempt)

    def _attempt(self, inputs: Tensors, low_memory: bool) -> Tensors:
        if low_memory and self.placed.weights:
            self._go_eager(f"it ran out of memory, so it ran {self._how}")
        if self.use.engine:
            try:
                with self._memory.using(self.placed, self.use.engine, self.working) as engine:
                    return engine(inputs)
            except BakedInError as error:
                self._go_eager(f"it has a LoRA, and {error}")
        spec, tile = self._spec, self._tile if low_memory else 0
        working = working_bytes(spec.call, spec.bytes_a_value, tile) if tile else self.working
        with self._memory.eager(self.placed, working, low_memory) as module:
            used = in_tiles(module, tile) if tile else module
            return spec.call.component.run_eager(used, self.placed.precision, inputs)

    def _go_eager(self, reason: str) -> None:
        self.use = EngineUse(self._spec, EngineOutcome.EAGER, reason=reason, loras=self.use.loras)


class Runners:
    def __init__(self, residency: Residency, engines: EngineManager, max_bytes: int | None) -> None:
        self.residency = residency
        self.merged = MergedSets(residency, max_bytes)
        self._engines = engines

    def for_run(
        self,
        run: Run,
        specs: Sequence[EngineSpec],
        uses: Mapping[str, EngineUse],
        batch_engines: BatchEngineUses,
    ) -> tuple[dict[Call, NamedRunner], Callable[[], list[EngineUse]]]:
        """The second says what ran. Call it on the request's thread: it may wait for memory."""
        runners, callers = {}, dict[Call, _Caller]()
        patches = {spec.call: run.job.patches.get(spec.call.part, ()) for spec in specs}
        sets = self.merged.for_request(
            (n.placed, patches[n.call]) for n in specs if patches[n.call]
        )
        for spec in specs:
            use, merged = (
                uses.get(spec.digest) or EngineUse(spec, EngineOutcome.EAGER),
                sets.get(spec.call.part),
            )
            name = use.spec.digest if use.plan else f"eager {spec.digest}"
            name += name_of(patches[spec.call])
            callers[spec.call] = _Caller(run.memory, spec, *self._patched(run, spec, use, merged))
            engines = {
                size: BatchEngine(
                    each.spec.digest, partial(self._run_batch, run, spec, each, size, merged)
                )
                for size, each in batch_engines.get(spec.digest, {}).items()
            }
            batch_key = _batch_key_of(spec, patches[spec.call])
            runners[spec.call] = NamedRunner(name, callers[spec.call], batch_key, engines)
        allocations = {each.allocation: each.placed for each in callers.values()}
        allocations |= {each.eager: each for each in run.job.model.uncompiled_modules}
        working = max(each.working + each.placed.placement.window for each in callers.values())
        run.memory.arrive(allocations, working, run.stop_if_cancelled)

        def told() -> list[EngineUse]:
            # Two models can share a need, and only the first has the LoRAs.
            ran = {spec.digest: callers[spec.call].use for spec in reversed(specs)}
            digests = {spec.call: spec.digest for spec in specs}
            for (call, key, size), count in run.state.shared.items():
                use = ran[digests[call]]
                ran[digests[call]] = replace(use, shared=(*use.shared, (key, size, count)))
            return [ran[digest] for digest in uses]

        return runners, told

    def load_eager_parts(self, engines: Sequence[EngineSpec]) -> None:
        """Those of the same models that are never offloaded, so that no request has to."""
        compiled = {spec.call.part for spec in engines if spec.has_engine}
        for model in dict.fromkeys(spec.model for spec in engines):
            for placed in model.placed_modules.own.values():
                if placed.part not in compiled and placed.placement.lifetime == "kept":
                    reservation = Reservation({placed.eager: "kept"}, "call")
                    with (
                        suppress(NoRoomError),
                        self.residency.reserving(reservation),
                    ):  # a request will warn
                        placed.eager.value()

    def _run_batch(
        self,
        run: Run,
        spec: EngineSpec,
        use: EngineUse,
        size: int,
        merged: MergedSet | None,
        inputs: Tensors,
    ) -> Tensors:
        use, placed = self._patched(run, spec, use, merged)
        working = spec.working_bytes * size // spec.call.shape.batch_size
        assert use.engine, "only loaded engines are offered"
        with run.memory.using(placed, use.engine, working) as engine:
            return engine(inputs)

    def _patched(
        self, run: Run, spec: EngineSpec, use: EngineUse, merged: MergedSet | None
    ) -> tuple[EngineUse, PlacedModule]:
        if not merged:
            return use, spec.placed
        use = replace(use, loras=tuple(patch.name for patch in run.job.patches[spec.call.part]))
        with self.merged.lock:
            if spec.placed not in merged.placed_modules:
                merged.placed_modules[spec.placed] = spec.placed.with_weights(
                    merged.weights, use.loras
                )
            placed, plan = merged.placed_modules[spec.placed], use.plan
            if plan is None:
                return use, placed
            if plan not in merged.engines:
                merged.engines[plan] = self._engines.rebind(use.spec, plan, placed)
                if use.outcome is EngineOutcome.LOADED:
                    use = replace(use, outcome=EngineOutcome.REBOUND)
            return replace(use, engine=merged.engines[plan]), placed


def _batch_key_of(spec: EngineSpec, patches: Sequence[Patch]) -> Hashable:
    if spec.call.component.name != "denoiser":
        return None
    return spec.batch_key, name_of(patches)
