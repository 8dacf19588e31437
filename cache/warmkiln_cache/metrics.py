"""A store's figures, as Prometheus reads them."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmkiln_cache import reports
from warmkiln_cache.store import Store

_PREFIX = "warmkiln_cache_"
_GAUGES = {
    "entries": "Keys that have a manifest",
    "max_entries": "The limit on entries",
    "pinned_entries": "Entries that are kept from eviction",
    "stored_bytes": "The size of the blobs and manifests",
    "max_bytes": "The limit on that size",
}
_COUNTERS = {
    "hits": ("hits", "Lookups that found an entry"),
    "evictions": ("evictions", "Entries removed to make room"),
    "read_bytes": ("bytes_read", "Blob bytes sent"),
    "written_bytes": ("bytes_written", "Blob bytes stored"),
    "saved_seconds": ("compile_seconds_saved", "The build times of the entries that hits found"),
}


@dataclass(frozen=True, eq=False)
class StoreMetrics(Collector):
    store: Store

    def collect(self) -> Iterator[Metric]:
        stats = reports.stats_as_known(self.store)
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(_PREFIX + name, meaning, getattr(stats, name))
        for name, (field, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + name, meaning, getattr(stats, field))
        for name, label, meaning in (
            ("misses", "reason", "Lookups that found no entry"),
            ("mismatches", "field", "Key fields in which a miss differed from the nearest entry"),
        ):
            counts = CounterMetricFamily(_PREFIX + name, meaning, labels=[label])
            for value, count in getattr(stats, name).items():
                counts.add_metric([value], count)
            yield counts
        builds = GaugeMetricFamily(f"{_PREFIX}builds", "The fleet's builds", labels=["state"])
        failed = sum(bool(each.failure) for each in stats.builds)
        builds.add_metric(["failed"], failed)
        builds.add_metric(["running"], len(stats.builds) - failed)
        yield builds
