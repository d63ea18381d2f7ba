"""What the requests of one app share: the service once it is warm, the queue's places, and the metrics."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cosyexport.serving.protocol import ApiError
from cosyexport.serving.service import Service
from cosyexport.serving.settings import Settings

BUCKETS_S = 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2, 5, 10, 30, 60


class State:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.service: Service | None = None
        self.draining = False
        self.active = 0  # changed on the event loop alone
        # A thread for each place, so that no request waits for another's.
        self.threads = ThreadPoolExecutor(settings.max_queue, "cosyexport-request")
        self.metrics = Metrics(self)

    def ready_service(self) -> Service:
        if self.service is None or self.draining:
            raise ApiError(503, f"The server is {'shutting down' if self.draining else 'warming up'}. Try again.")
        return self.service

    @contextmanager
    def place(self) -> Iterator[None]:
        if self.active >= self.settings.max_queue:
            raise ApiError(429, f"{self.active} requests are already running or waiting. Try again shortly.")
        self.active += 1
        try:
            yield
        finally:
            self.active -= 1


class Metrics:
    def __init__(self, state: State) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_CacheCollector(state))
        self.requests = Counter("cosyexport_requests", "Speech requests that ended.", ["status"], registry=registry)
        self.audio = Counter("cosyexport_audio_seconds", "Audio made.", registry=registry)
        self.cut_off = Counter("cosyexport_cut_off", "Requests whose talker reached its limit.", registry=registry)
        self.first_audio, self.duration = (
            Histogram(f"cosyexport_{name}_seconds", meaning, ["mode"], buckets=BUCKETS_S, registry=registry)
            for name, meaning in (("first_audio", "Time to the first audio."), ("request", "Time to the last audio."))
        )
        for name, meaning, read in (
            ("active_requests", "Requests running or waiting.", lambda: state.active),
            ("max_queue", "The limit of active requests.", lambda: state.settings.max_queue),
            ("ready", "1 while requests are taken.", lambda: state.service is not None and not state.draining),
        ):
            Gauge(f"cosyexport_{name}", meaning, registry=registry).set_function(read)


class _CacheCollector(Collector):
    def __init__(self, state: State) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        if self._state.service is None:
            return
        stats = self._state.service.tts.cache_stats()
        yield CounterMetricFamily("cosyexport_cache_hits", "Blocks of the flow's cache that were reused.", stats.hits)
        yield CounterMetricFamily("cosyexport_cache_misses", "Blocks that had to be solved instead.", stats.misses)
        yield CounterMetricFamily("cosyexport_cache_evictions", "Blocks dropped to make room.", stats.evictions)
        yield GaugeMetricFamily("cosyexport_cache_bytes", "The memory that the cache holds.", stats.size)
        yield GaugeMetricFamily("cosyexport_cache_budget_bytes", "The most that it may hold.", stats.budget)
