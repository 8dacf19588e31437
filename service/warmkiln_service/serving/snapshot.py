"""All that a reload replaces. A call takes the current edition once, and keeps it to its end."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.keys import Need
from warmkiln_service.engines.manager import Supply
from warmkiln_service.engines.planner import Needs
from warmkiln_service.engines.selection import Selection
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.model import Model
from warmkiln_service.recipe import Precision
from warmkiln_service.serving.repository import Catalogue


@dataclass(frozen=True, eq=False)
class Edition:
    settings: Settings
    catalogue: Catalogue
    selection: Selection
    needs: Needs
    supply: Supply

    @property
    def models(self) -> list[Model]:
        return list(self.catalogue.models.loaded.values())

    @property
    def precision(self) -> Precision:
        """Of the default model's denoiser, or of the next model's if that one did not load."""
        model = self.catalogue.models.loaded.get(self.catalogue.default_model) or self.models[0]
        denoiser = model.family.denoiser
        return model.precision_of(model.held[denoiser.part], denoiser)

    def parts(self) -> Iterator[tuple[Model, Part]]:
        """Each model with each part that its requests can use."""
        for model in self.models:
            yield from ((model, each) for each in (*model.held.values(), *self.catalogue.add_ons))

    def heir_to(self, need: Need) -> Need | None:
        """The same engine, in this edition's terms, if anything here has its weights."""
        alike = [(m, part) for m, part in self.parts() if part.hash == need.call.part.hash]
        if (need.model, need.call.part) in alike:
            return need
        for model, part in sorted(alike, key=lambda each: each[0].name != need.model.name):
            return replace(need, call=replace(need.call, model=model, part=part), rivals=())
        return None

    def engines_like(self, earlier: "Edition", kind: str, name: str) -> list[Need]:
        """For a name's new version: the engines that its earlier one has loaded."""
        old, new = (each.catalogue.shelves[kind].loaded.get(name) for each in (earlier, self))
        if not (old and new and (engines := self.supply.engines)):
            return []
        # By the hash of an earlier part: the part that takes its place.
        heirs = {old.hash: new}
        if kind == "model":
            heirs = {part.hash: new.held[n] for n, part in old.held.items() if n in new.held}
        needs = []
        for need in (each.need for each in engines.registry.records() if each.engine):
            model = new if kind == "model" else self.catalogue.models.loaded.get(need.model.name)
            if model and (part := heirs.get(need.call.part.hash)):
                needs.append(self.needs.like(need, model, part))
        return list({need.digest: need for need in needs if need}.values())
