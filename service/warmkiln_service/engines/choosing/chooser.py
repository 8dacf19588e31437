"""The one place that chooses among engines: by precision, LoRA method, backend, and then shape.

A lookup costs a call to the cache and loads what it finds, so facts come one at a time. Where the
chooser lacks one, it returns that question in place of an answer, and the caller asks again.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from warmkiln_service.engines.choosing import coverage
from warmkiln_service.engines.choosing.records import (
    Comparison,
    Decision,
    Facts,
    Need,
    Preparation,
    Question,
    Rules,
    Variant,
)
from warmkiln_service.pipeline.shape import Shape


def for_request(needs: Sequence[Need], facts: Facts, rules: Rules) -> list[Decision] | Question:
    """Never an engine that the request would have to wait for, if another can serve it now."""
    known = _KnownFacts(facts)
    drafts = [_Draft(need, list(need.variants)) for need in needs]
    try:
        for draft in drafts:
            _choose_precision(draft, known, rules)
        for part in dict.fromkeys(need.part for need in needs):
            passes = [each for each in drafts if each.need.part == part]
            takes_factors = _takes_factors(passes, known, rules)
            for draft in passes:
                draft.variants = [e for e in draft.variants if e.takes_factors == takes_factors]
        return [_decide(draft, drafts, known, rules) for draft in drafts]
    except _UnknownFactError as unknown:
        return unknown.question


def ahead_of_requests(need: Need, facts: Facts) -> Preparation | Question:
    """For Compile, dry runs, warm starts and the deploy gate. What is loaded does not count."""
    known = _KnownFacts(facts)
    takes_factors = bool(need.loras and not need.loras.can_merge and _with_factors(need.variants))
    variants = [each for each in need.variants if each.takes_factors == takes_factors]
    try:
        precisions = _of_precisions(need)
        winner = known.winner(precisions) if precisions else variants[0]
        groups = [winner.is_narrow] if winner else [False, True]
        by_precision = [[e for e in variants if e.is_narrow == each] for each in groups]
        left = [_left_of_backends(each, known) for each in by_precision]
        backends = _of_backends(by_precision[0])
        comparisons = [each for each in (precisions, backends) if each]
        undecided = [each for each in comparisons if not known.winner(each)]
    except _UnknownFactError as unknown:
        return unknown.question
    return Preparation(
        variant=left[0][0],
        exact=_exact_form(left[0][0], by_precision[0]),
        possible=tuple(each for group in left for each in group),
        decided=tuple(each for each in comparisons if each not in undecided),
        undecided=undecided[0] if undecided else None,
    )


def for_batches(
    candidates: Sequence[Variant],
    shape: Shape,
    loaded: Sequence[Variant],
    has_loras: bool,
    most_images: int,
) -> dict[int, Variant]:
    """By batch size: the loaded engine on which a call can run together with other requests'."""
    alike = _doing_the_work_of(candidates, loaded)
    if has_loras:  # such a backend would compile again for each set and size, while all wait
        alike = [each for each in alike if not each.copies_weights]
    chosen = {}
    for engine in sorted(alike, key=lambda each: each.shapes.is_exact):  # the last one stays
        for size in coverage.batch_sizes(engine, shape, most_images):
            if size > shape.batch_size:
                chosen[size] = engine
    return chosen


class _UnknownFactError(Exception):
    def __init__(self, question: Question) -> None:
        self.question = question


class _KnownFacts:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._loaded = {each.engine for each in facts.loaded}

    def is_loaded(self, variant: Variant) -> bool:
        return variant.engine in self._loaded

    def is_ready(self, variant: Variant) -> bool:
        """Whether it needs no build."""
        if self.is_loaded(variant):
            return True
        if variant.engine not in self.facts.cached:
            raise _UnknownFactError(variant)
        return self.facts.cached[variant.engine]

    def can_build(self, variant: Variant) -> bool:
        return variant.engine not in self.facts.unbuildable

    def winner(self, comparison: Comparison) -> Variant | None:
        if comparison not in self.facts.winners:
            raise _UnknownFactError(comparison)
        return self.facts.winners[comparison]


@dataclass
class _Draft:
    """A decision as far as it has been made."""

    need: Need
    variants: list[Variant]  # that are still in question
    build: list[Variant] = field(default_factory=list)
    time: list[Comparison] = field(default_factory=list)


def _choose_precision(draft: _Draft, known: _KnownFacts, rules: Rules) -> None:
    """fp32, unless the fleet has timed bf16 as faster."""
    if not (comparison := _of_precisions(draft.need)):
        return
    wide, narrow = comparison.variants
    winner = known.winner(comparison)
    if not winner and rules.may_build and known.can_build(wide):
        draft.time.append(comparison)
    is_narrow = winner is narrow
    # An fp32 engine from before the result serves until its successor is there.
    if is_narrow and known.is_loaded(wide) and not known.is_ready(narrow):
        is_narrow = False
        if rules.may_build:
            draft.build.append(narrow)
    draft.variants = [each for each in draft.variants if each.is_narrow == is_narrow]


def _takes_factors(passes: Sequence[_Draft], known: _KnownFacts, rules: Rules) -> bool:
    """All passes of a part get one answer, as they share one set of weights.

    Factors cost a few percent of each step, and a merged copy a model's worth of memory. So a set
    is merged only if it keeps coming and there is room, or while the plan for factors is not there.
    """
    loras = passes[0].need.loras
    factored = [variant for each in passes if (variant := _with_factors(each.variants))]
    if not loras or not loras.can_be_factors or len(factored) < len(passes):
        return False
    if not loras.can_merge:
        return True
    has_room = factored[0].precision in loras.room_at
    if has_room and loras.requests >= rules.exact_after_requests:
        return False
    for draft, variant in zip(passes, factored, strict=True):
        if not known.is_ready(variant):
            if rules.may_build and not has_room:
                draft.build.append(variant)
            return False
    return True


def _decide(draft: _Draft, drafts: Sequence[_Draft], known: _KnownFacts, rules: Rules) -> Decision:
    candidates = _one_for_each_backend(draft.variants)
    comparison = _of_backends(draft.variants)
    winner = known.winner(comparison) if comparison else candidates[0]
    variant = winner or _first_to_be_ready(candidates, known)
    exact = _exact_form(variant, draft.variants)

    use: Variant | None
    passed_over = None
    if exact and known.is_loaded(exact):
        use = exact
    elif known.is_ready(variant):
        use = variant
        passed_over = exact
    else:
        use = _stand_in(draft, drafts, known)
        passed_over = variant if use else None

    if rules.may_build and passed_over:
        requests = known.facts.passed_over.get(passed_over.engine, 0) + 1
        if requests >= rules.exact_after_requests:
            draft.build.append(passed_over)
    # A shape that another's engine serves may never come again.
    if rules.may_build and comparison and not winner and passed_over is not variant:
        draft.time.append(comparison)
    return Decision(
        variant=variant,
        use=use,
        candidates=candidates,
        build=tuple(draft.build),
        time=tuple(draft.time),
        passed_over=passed_over,
    )


def _first_to_be_ready(candidates: Sequence[Variant], known: _KnownFacts) -> Variant:
    loaded = [each for each in candidates if known.is_loaded(each)]
    buildable = [each for each in candidates if known.can_build(each)]
    return (loaded or buildable or candidates)[0]


def _stand_in(draft: _Draft, drafts: Sequence[_Draft], known: _KnownFacts) -> Variant | None:
    """A loaded engine, such as a profile, whose range has the call's shape."""
    works = _works(draft.variants)
    passes = [each.need for each in drafts if works & _works(each.variants)]
    alike = _doing_the_work_of(draft.variants, known.facts.loaded)
    return coverage.nearest(alike, draft.need, passes)


def _of_precisions(need: Need) -> Comparison | None:
    narrow = [each for each in need.variants if each.is_narrow]
    return Comparison("precision", (need.variants[0], narrow[0])) if narrow else None


def _of_backends(variants: Sequence[Variant]) -> Comparison | None:
    candidates = _one_for_each_backend(variants)
    return Comparison("backend", candidates) if len(candidates) > 1 else None


def _left_of_backends(variants: Sequence[Variant], known: _KnownFacts) -> tuple[Variant, ...]:
    comparison = _of_backends(variants)
    winner = known.winner(comparison) if comparison else None
    return (winner,) if winner else _one_for_each_backend(variants)


def _one_for_each_backend(variants: Sequence[Variant]) -> tuple[Variant, ...]:
    firsts: dict[str, Variant] = {}
    for each in variants:
        firsts.setdefault(each.backend, each)
    return tuple(firsts.values())


def _exact_form(variant: Variant, variants: Sequence[Variant]) -> Variant | None:
    others = (each for each in variants if each is not variant)
    return next((each for each in others if each.backend == variant.backend), None)


def _with_factors(variants: Sequence[Variant]) -> Variant | None:
    return next((each for each in variants if each.takes_factors), None)


def _works(variants: Sequence[Variant]) -> set[Hashable]:
    return {each.work for each in variants}


def _doing_the_work_of(variants: Sequence[Variant], engines: Sequence[Variant]) -> list[Variant]:
    works = _works(variants)
    return [each for each in engines if each.work in works]
