"""What one version of a model has done, in Triton's form and in Prometheus's."""

from __future__ import annotations

import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)  # seconds


class Total:
    def __init__(self) -> None:
        self.count, self.seconds = 0, 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.seconds += seconds

    def report(self) -> dict[str, int]:
        return {"count": self.count, "ns": int(self.seconds * 1e9)}


class Statistics:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        self.succeeded, self.failed, self.queued, self.computed = Total(), Total(), Total(), Total()
        self.runs: defaultdict[int, Total] = defaultdict(Total)  # by the samples in one
        self.samples = self.waiting = 0
        self.latencies = [0] * (len(_BUCKETS) + 1)
        self._last = 0.0

    def answered(self, started: float, succeeded: bool) -> None:
        """`started` is a reading of `time.perf_counter`."""
        seconds = time.perf_counter() - started
        with self._lock:
            self._last = time.time()
            (self.succeeded if succeeded else self.failed).add(seconds)
            self.latencies[bisect_left(_BUCKETS, seconds)] += succeeded

    def ran(self, requests: int, samples: int, seconds: float, waited: float) -> None:
        with self._lock:
            self.samples += samples
            self.runs[samples].add(seconds)
            self.computed.add(seconds * requests, requests)
            self.queued.add(waited, requests)

    def report(self) -> dict[str, Any]:
        totals = {"success": self.succeeded, "fail": self.failed, "queue": self.queued, "compute_infer": self.computed}
        unmeasured = {"compute_input": Total().report(), "compute_output": Total().report()}
        with self._lock:
            return {
                "last_inference": int(self._last * 1000),
                "inference_count": self.samples,
                "execution_count": sum(each.count for each in self.runs.values()),
                "inference_stats": {name: each.report() for name, each in totals.items()} | unmeasured,
                "batch_stats": [
                    {"batch_size": size, "compute_infer": self.runs[size].report(), **unmeasured}
                    for size in sorted(self.runs)
                ],
            }


class Metrics(Collector):
    """Made from each model's name, version and statistics."""

    def __init__(self, models: Iterable[tuple[str, str, Statistics]]) -> None:
        self._models = models

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "version"]
        requests = CounterMetricFamily("strop_requests", "Inference requests.", labels=[*labels, "outcome"])
        samples = CounterMetricFamily("strop_samples", "Samples that went through the model.", labels=labels)
        runs = CounterMetricFamily("strop_runs", "Runs of the model. One may answer many requests.", labels=labels)
        queued = CounterMetricFamily("strop_queue_seconds", "Time that requests waited for a run.", labels=labels)
        waiting = GaugeMetricFamily("strop_queue_length", "Requests that wait for a run now.", labels=labels)
        latency = HistogramMetricFamily("strop_request_seconds", "Time to answer with success.", labels=labels)
        for name, version, each in self._models:
            model = [name, version]
            requests.add_metric([*model, "success"], each.succeeded.count)
            requests.add_metric([*model, "failure"], each.failed.count)
            samples.add_metric(model, each.samples)
            runs.add_metric(model, each.report()["execution_count"])
            queued.add_metric(model, each.queued.seconds)
            waiting.add_metric(model, each.waiting)
            bounds = [*map(str, _BUCKETS), "+Inf"]
            latency.add_metric(model, [*zip(bounds, accumulate(each.latencies), strict=True)], each.succeeded.seconds)
        yield from (requests, samples, runs, queued, waiting, latency)
