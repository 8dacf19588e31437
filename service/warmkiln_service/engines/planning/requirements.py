"""A call that a request makes, with every engine that could serve it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from warmkiln_service.engines.choosing.records import Loras, Need
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.pipeline.call import Call


@dataclass(frozen=True, eq=False)
class Requirement:
    specs: tuple[EngineSpec, ...]  # in the order that `Need` asks for
    is_selected: bool = True  # the settings give its component an engine, so responses list it
    needs_factors: bool = False  # it stands for requests whose LoRAs are not merged

    @property
    def usual(self) -> EngineSpec:
        return self.specs[0]

    @property
    def call(self) -> Call:
        return self.usual.call

    @property
    def has_engine(self) -> bool:
        return self.usual.has_engine

    @property
    def runs_on_an_engine(self) -> bool:
        """A machine may be able to build a plan, and not to run it."""
        return self.has_engine and not self.usual.eager_reason

    @property
    def has_factors(self) -> bool:
        return any(each.takes_factors for each in self.specs)

    @property
    def identity(self) -> Hashable:
        return self.usual.identity, self.needs_factors

    def as_need(self, loras: Loras | None = None) -> Need:
        return Need(
            variants=tuple(each.variant for each in self.specs),
            shape=self.call.shape,
            sides=tuple(side for size in self.call.signature.values() for side in size),
            part=self.call.part,
            loras=Loras(can_merge=False) if self.needs_factors else loras,
        )


def distinct(requirements: Iterable[Requirement]) -> list[Requirement]:
    return list({each.identity: each for each in requirements}.values())
