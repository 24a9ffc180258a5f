"""What the server tells Prometheus."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quarterturn.serve.streams import Streams


class Metrics(Collector):
    def __init__(self, streams: Streams) -> None:
        self._streams, self.registry = streams, CollectorRegistry()
        ours: dict = {"namespace": "quarterturn", "registry": self.registry}
        self.requests = Counter("requests", "Requests answered", ["route", "status"], **ours)
        self.seconds = Histogram("request_seconds", "Time to answer a request", ["route"], **ours)
        self.images = Counter("images", "Images classified", **ours)
        self.queue = Gauge("queue", "Requests being received, waiting or running", **ours)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        slots = self._streams.slots()
        loaded = {slot.name: slot.status for slot in slots if slot.adapter and slot.status}
        yield GaugeMetricFamily("quarterturn_streams", "Streams in all", len(slots))
        yield GaugeMetricFamily("quarterturn_streams_loaded", "Streams in memory", len(loaded))
        unsaved = len(self._streams.save_errors())
        yield GaugeMetricFamily("quarterturn_streams_unsaved", "Streams whose last save failed", unsaved)
        for field, meaning in (("shift", "Size of the shift"), ("alarms", "Alarms of the guard")):
            family = GaugeMetricFamily(f"quarterturn_stream_{field}", meaning, labels=["stream"])
            for name, status in loaded.items():
                if (value := getattr(status, field)) is not None:
                    family.add_metric([name], value)
            yield family


class Measured:
    """Middleware. Requests count under their route's pattern, of which there are few."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.perf_counter(), 500

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, watch)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(time.perf_counter() - began)
