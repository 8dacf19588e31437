"""A replica's figures, as Prometheus reads them. No label holds a caller's text."""

from collections import Counter as Tally
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmkiln_hosting.telemetry import SECONDS
from warmkiln_service.engines.entries import EngineState
from warmkiln_service.engines.keys.spec import EngineSpec
from warmkiln_service.engines.manager import EngineManager
from warmkiln_service.memory.residency import Residency
from warmkiln_service.serving.catalog.snapshot_manager import SnapshotManager
from warmkiln_service.serving.generation.generator import ImageGenerator, Result


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"warmkiln_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: Iterable[float], *labels: str) -> Histogram:
            return Histogram(
                f"warmkiln_{name}", meaning, labels, registry=registry, buckets=[*buckets]
            )

        self.reloads = counter("reloads", "Reloads that have ended", "result")
        self.sharers = histogram("step_requests", "Requests in a denoiser call", (1, 2, 4, 8, 16))
        self._images = counter("images", "Images made", "model")
        self._uses = counter(
            "engine_uses", "Where engines came from", "model", "component", "outcome"
        )
        self._stages = histogram("stage_seconds", "A request's time in a stage", SECONDS, "stage")
        self._builds = histogram(
            "build_seconds", "Builds", SECONDS[-9:], "component", "backend", "result"
        )
        for result in ("ok", "failed"):  # a series that starts at 1 shows no increase
            self.reloads.labels(result)

    def served(self, result: Result) -> None:
        model = result.job.model.name
        self._images.labels(model).inc(len(result.images))
        for stage, seconds in result.clock.seconds.items():
            self._stages.labels(stage).observe(seconds)
        for use in result.uses:
            spec = use.spec
            self._uses.labels(model, spec.call.component.name, use.outcome.name.lower()).inc()

    def built(self, spec: EngineSpec, result: str, seconds: float) -> None:
        self._builds.labels(spec.call.component.name, spec.backend, result).observe(seconds)


@dataclass(frozen=True, eq=False)
class Gauges(Collector):
    """Read on the scrape's own thread."""

    snapshots: SnapshotManager
    engines: EngineManager
    generator: ImageGenerator
    residency: Residency

    def collect(self) -> Iterator[Metric]:
        snapshot = self.snapshots.current
        admission = self.generator.admission
        running = self.generator.running
        states = {"running": running, "queued": max(0, admission.count - running)}
        yield _gauge("requests", "Requests that have been admitted", "state", states)
        yield GaugeMetricFamily(
            "warmkiln_request_capacity", "The limit on those", admission.capacity
        )
        tally = Tally(each.state for each in self.engines.entries())
        counts = {
            each.name.lower(): tally[each]
            for each in EngineState
            if each is not EngineState.MISSING
        }
        yield _gauge("engines", "Engines that this replica knows", "state", counts)
        if (is_up := self.engines.cache_is_up) is not None:
            yield GaugeMetricFamily("warmkiln_cache_up", "0 during an outage of the cache", is_up)
        budgets = self.residency.limits.budgets
        used = self.residency.residents()[1]
        yield _gauge("memory_budget_bytes", "What the replica may use", "device", budgets)
        taken = {device: used[device] for device in budgets}
        yield _gauge("memory_used_bytes", "What weights, engines and builds take", "device", taken)
        peak = {self.residency.limits.device: self.residency.peak}
        yield _gauge("memory_peak_bytes", "The most so far, with working memory", "device", peak)
        models = GaugeMetricFamily(
            "warmkiln_model_info", "What is served", labels=["model", "hash"]
        )
        for model in snapshot.models:
            models.add_metric([model.name, model.hash], 1)
        yield models


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"warmkiln_{name}", meaning, labels=[label])
    for text, value in values.items():
        family.add_metric([text], value)
    return family
