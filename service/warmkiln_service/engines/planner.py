"""Which engines a request or a profile needs, on each backend that its model may use."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from warmkiln_service.backends import EAGER
from warmkiln_service.backends.base import Backend, Shared, Span
from warmkiln_service.engines.keys import (
    SCHEMA_VERSION,
    Need,
    environment_fields,
    need_for,
    over_profile,
)
from warmkiln_service.engines.selection import Selection
from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.calls import Call
from warmkiln_service.pipeline.job import Outline
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.shape import Profile
from warmkiln_service.pipeline.shape_trace import rehearse
from warmkiln_service.recipe import Recipe

_REMEMBERED_SHAPES = 1024


class Needs:
    def __init__(self, selection: Selection, backends: Mapping[str, Sequence[Backend[Any]]]):
        """`backends` is by model: none, one, or several for `fastest` to choose from."""
        self._selection = selection
        self._backends = backends
        in_use = {each.name: each for several in backends.values() for each in several}
        fingerprints: dict[str, Mapping[str, str]] = {EAGER: {}}
        for backend in in_use.values():
            fingerprints[backend.name] = backend.fingerprint()
            fingerprints |= {each.name: each.fields for each in backend.manner.shared}
        self._environments = {n: environment_fields(n, each) for n, each in fingerprints.items()}
        self.of = functools.lru_cache(_REMEMBERED_SHAPES)(self._rehearse)

    def selected(self, needs: Iterable[Need]) -> list[Need]:
        chosen = (n for n in needs if self._selection.compiles(n.model, n.call.component))
        return list({need.digest: need for need in chosen}.values())

    def to_compile(self, outline: Outline, with_encoder: bool) -> list[Need]:
        needs = list(self.of(outline))
        if with_encoder and outline.task == "text" and "image" in outline.model.traits.tasks:
            from_image = self.of(replace(outline, task="image"))
            needs += (need for need in from_image if need.call.component.name == "vae_encoder")
        return self.selected(needs)

    def to_cover(self, outline: Outline, profile: Profile, with_encoder: bool) -> list[Need]:
        """A component that is the same all through the profile gets an exact engine."""
        general = profile.general(outline.model.traits.size_multiple)
        shapes = profile.min, profile.opt, profile.max, general
        rehearsed = (self.to_compile(replace(outline, shape=s), with_encoder) for s in shapes)
        needs = []
        for least, best, most, traced in zip(*rehearsed, strict=True):
            own = Profile(least.call.shape, best.call.shape, most.call.shape)
            span = Span(least.call.signature, most.call.signature, traced.call.signature)
            needs.append(best if span.least == span.most else self._need(best.call, own, span))
        return needs

    def like(self, earlier: Need, model: Model, part: Part) -> Need | None:
        """The same engine for other weights, if they have the same architecture and need one."""
        if model.family is not earlier.model.family:
            return None
        call = replace(earlier.call, model=model, part=part)
        need = self._need(call, earlier.profile, earlier.span)
        is_alike = need.key["architecture"] == earlier.key["architecture"]
        return need if is_alike and need.has_engine else None

    def _rehearse(self, outline: Outline) -> tuple[Need, ...]:
        """Every component that a request runs, selected for an engine or not."""
        return tuple(map(self._need, rehearse(outline)))

    def _need(self, call: Call, profile: Profile | None = None, span: Span | None = None) -> Need:
        if runtime := call.model.family.runtime:
            need = need_for(call, Recipe(target="other"), self._environments[EAGER])
            (precision, *_) = (each.precision for each in call.part.value.graphs.values())
            own = {"backend": runtime, "precision": precision}
            return replace(need, plan_key={**need.plan_key, **own})
        backends = self._backends.get(call.model.name)
        if not backends or not self._selection.compiles(call.model, call.component):
            return need_for(call, self._selection.recipe(call), self._environments[EAGER])
        first, *rivals = (self._on(each, call, profile, span) for each in backends)
        if reason := first.berth.obstacle_to_engines():
            need = need_for(call, self._selection.recipe(call), self._environments[EAGER])
            return replace(need, eager_reason=reason)
        return replace(first, rivals=tuple(rivals))

    def _on(
        self, backend: Backend[Any], call: Call, profile: Profile | None, span: Span | None
    ) -> Need:
        asked = replace(self._selection.recipe(call, backend), for_profile=bool(span))
        recipe = backend.adapt(asked, call.component.name)

        def keyed(name: str, is_graph: bool = False) -> Need:
            need = need_for(
                call, recipe.of_graph() if is_graph else recipe, self._environments[name]
            )
            return over_profile(need, profile, span) if profile and span else need

        def key_of(shared: Shared) -> Mapping[str, str]:
            if shared.is_graph:
                return keyed(shared.name, is_graph=True).plan_key
            common = {"schema_version": str(SCHEMA_VERSION), "component": "all"}
            return {**common, "backend": shared.name, **shared.fields}

        shared = tuple((key_of(each), each.files) for each in backend.manner.shared)
        return replace(keyed(backend.name), shared=shared)
