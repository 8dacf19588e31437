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
from warmkiln_service.serving.generation.usage import Outcome, Usage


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
        self._images = counter("images", "Images made", "model", "caller")
        self._videos = counter("videos", "Videos made", "model", "caller")
        of_usage = "model", "caller", "outcome"
        self._device_seconds = counter("device_seconds", "The device's time", *of_usage)
        self._pixels = counter("output_pixels", "Pixels made", *of_usage)
        self._uses = counter(
            "engine_uses", "Where engines came from", "model", "component", "outcome", "caller"
        )
        self._stages = histogram(
            "stage_seconds", "A request's time in a stage", SECONDS, "stage", "caller"
        )
        self._builds = histogram(
            "build_seconds", "Builds", SECONDS[-9:], "component", "backend", "result"
        )
        for result in ("ok", "failed"):  # a series that starts at 1 shows no increase
            self.reloads.labels(result)

    def used(self, usage: Usage, outcome: Outcome) -> None:
        labels = usage.model, usage.caller.name, outcome
        self._device_seconds.labels(*labels).inc(usage.device_seconds)
        self._pixels.labels(*labels).inc(usage.output_pixels)

    def served(self, result: Result, usage: Usage) -> None:
        model = result.job.model.name
        caller = usage.caller.name
        made = self._videos if result.videos else self._images
        made.labels(model, caller).inc(len(result.videos or result.images))
        for stage, seconds in result.clock.seconds.items():
            self._stages.labels(stage, caller).observe(seconds)
        for use in result.uses:
            component = use.spec.call.component.name
            self._uses.labels(model, component, use.outcome.name.lower(), caller).inc()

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
        requests = GaugeMetricFamily(
            "warmkiln_requests", "Requests that have been admitted", labels=["state", "caller"]
        )
        for caller in snapshot.settings.callers or [""]:
            running = self.generator.slots.held[caller]
            requests.add_metric(["running", caller], running)
            requests.add_metric(["queued", caller], max(0, admission.held[caller] - running))
        yield requests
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
