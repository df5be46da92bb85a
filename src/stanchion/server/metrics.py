"""Prometheus metrics, under vLLM's names."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from stanchion.api.service import Service
from stanchion.engine.engine import Observer
from stanchion.engine.generation import Generation
from stanchion.engine.status import ReplicaStatus
from stanchion.types.request import FinishReason

# fmt: off
FIRST_TOKEN_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5,
                       7.5, 10, 20, 40, 80, 160, 640, 2560)
TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10,
                 20, 40, 80)
REQUEST_BUCKETS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960,
                   1920, 7680)
# fmt: on
LABELS = "model_name", "engine"

Labels = tuple[str, str]  # their values for one replica
Family = GaugeMetricFamily | CounterMetricFamily


class Sample(NamedTuple):
    name: str
    about: str
    value: float
    extra: Mapping[str, object] = {}  # labels


def register_metrics(registry: CollectorRegistry, service: Service) -> None:
    engine, model = service.engine, service.model.names[0]
    labels = [(model, str(replica.index)) for replica in engine.fleet.replicas]
    engine.observer = RequestMetrics(registry, labels, engine.admission.max_length)
    registry.register(EngineMetrics(service, labels))
    ProcessCollector(registry=registry)


class RequestMetrics(Observer):
    """Counts each choice as a request, as vLLM does, for the replica that it is on at the time."""

    def __init__(self, registry: CollectorRegistry, labels: list[Labels], length: int) -> None:
        families = Families(registry)
        self._replicas = [ReplicaMetrics(families, own, length) for own in labels]
        self._gaps = Gaps(labels)
        registry.register(self._gaps)

    def generated(self, generation: Generation, now: float) -> None:
        if generation.last_token_at is None:
            self._replicas[generation.replica].began(generation, now)
        else:
            self._gaps.observe(generation.replica, now - generation.last_token_at)

    def finished(self, generation: Generation, reason: FinishReason, now: float) -> None:
        self._replicas[generation.replica].finished(generation, reason, now)


class Gaps(Collector):
    """Between a choice's outputs. The library's histograms take locks, too dear for each token."""

    def __init__(self, labels: list[Labels]) -> None:
        self._labels, self._sums = labels, [0.0] * len(labels)
        self._counts = [[0] * (len(TOKEN_BUCKETS) + 1) for _ in labels]

    def observe(self, replica: int, seconds: float) -> None:
        self._counts[replica][bisect.bisect_left(TOKEN_BUCKETS, seconds)] += 1
        self._sums[replica] += seconds

    def collect(self) -> Iterator[Metric]:
        bounds = [*(str(float(bound)) for bound in TOKEN_BUCKETS), "+Inf"]
        for name in ("inter_token_latency", "time_per_output_token"):  # new and old
            about = "Time between outputs"
            family = HistogramMetricFamily(f"vllm:{name}_seconds", about, labels=LABELS)
            for labels, counts, total in zip(self._labels, self._counts, self._sums, strict=True):
                family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
            yield family


class Families:
    """Makes each metric once, for all replicas."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.counter = cache(partial(Counter, registry=registry))
        self.histogram = cache(partial(Histogram, labelnames=LABELS, registry=registry))


class ReplicaMetrics:
    def __init__(self, families: Families, labels: Labels, length: int) -> None:
        def counter(name: str, about: str, **extra: str) -> Counter:
            family = families.counter(f"vllm:{name}", about, (*LABELS, *extra))
            return family.labels(*labels, *extra.values())

        def histogram(name: str, about: str, buckets: Sequence[float]) -> Histogram:
            return families.histogram(f"vllm:{name}", about, buckets=tuple(buckets)).labels(*labels)

        def seconds(name: str, about: str, buckets: Sequence[float] = REQUEST_BUCKETS) -> Histogram:
            return histogram(f"{name}_seconds", about, buckets)

        sizes = [n for power in range(10) for m in (1, 2, 5) if (n := m * 10**power) <= length]
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached or not")
        self._ended = {
            reason: counter("request_success", "Finished requests", finished_reason=reason)
            for reason in get_args(FinishReason)
        }
        self._first = seconds("time_to_first_token", "Arrival to first token", FIRST_TOKEN_BUCKETS)
        self._pace = seconds("request_time_per_output_token", "Mean time a token", TOKEN_BUCKETS)
        self._total = seconds("e2e_request_latency", "Arrival to finish")
        self._queue = seconds("request_queue_time", "Arrival to first step")
        self._prefill = seconds("request_prefill_time", "First step to first token")
        self._decode = seconds("request_decode_time", "First token to last")
        self._inference = seconds("request_inference_time", "First step to last token")
        self._prompt_size = histogram("request_prompt_tokens", "Prompt length", sizes)
        self._reply_sizes = [
            histogram(name, "Reply length", sizes)
            for name in ("request_generation_tokens", "request_max_num_generation_tokens")
        ]

    def began(self, generation: Generation, now: float) -> None:
        self._prompt.inc(len(generation.job.prompt))
        self._first.observe(now - generation.arrived_at)

    def finished(self, generation: Generation, reason: FinishReason, now: float) -> None:
        self._ended[reason].inc()
        self._total.observe(now - generation.arrived_at)
        self._prompt_size.observe(len(generation.job.prompt))
        for histogram in self._reply_sizes:
            histogram.observe(generation.generated)
        start, first = generation.scheduled_at, generation.first_token_at
        last = generation.last_token_at
        if start and first and last:
            self._queue.observe(start - generation.arrived_at)
            self._prefill.observe(first - start)
            self._decode.observe(last - first)
            self._inference.observe(last - start)
            if generation.generated > 1:
                self._pace.observe((last - first) / (generation.generated - 1))


class EngineMetrics(Collector):
    """Read from the engine when scraped, so they cost a step nothing."""

    def __init__(self, service: Service, labels: list[Labels]) -> None:
        self._service, self._engine, self._labels = service, service.engine, labels

    def collect(self) -> Iterator[Metric]:
        status, families = self._engine.status(), dict[str, Family]()
        for index, replica in enumerate(status.replicas):
            waiting = status.waiting_on(index, len(self._service.budget.waiting))
            gauges = (*self._load(replica, waiting), *self._settings(), *self._budget(index))
            for kind, samples in (
                (GaugeMetricFamily, gauges),
                (CounterMetricFamily, self._counters(replica)),
            ):
                for name, about, value, extra in samples:
                    if name not in families:
                        families[name] = kind(name, about, labels=[*LABELS, *extra])
                    values = [*self._labels[index], *map(str, extra.values())]
                    families[name].add_metric(values, value)
        yield from families.values()

    def _load(self, replica: ReplicaStatus, waiting: int) -> Iterator[Sample]:
        yield Sample("vllm:num_requests_running", "Running", replica.running)
        yield Sample("vllm:num_requests_waiting", "Queued", waiting)
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
            yield Sample(name, "Share of the cache in use, from 0 to 1", replica.cache_usage)
        yield Sample("stanchion:replica_up", "1 if its workers can serve", replica.is_up)

    def _settings(self) -> Iterator[Sample]:
        config, device = self._engine.steps, self._engine.device
        settings = {
            "block_size": config.cache.groups[0].page_size,
            "num_gpu_blocks": config.cache.pages[0],
            "enable_prefix_caching": config.prefix_caching,
        }
        yield Sample("vllm:cache_config_info", "The cache's settings", 1, settings)
        yield Sample("stanchion:engine_info", "The back end", 1, {"backend": device.backend})
        for rank, held in enumerate(device.rank_bytes or [device.weight_bytes]):
            yield Sample("stanchion:weight_bytes", "Weights held", held, {"rank": rank})

    def _budget(self, index: int) -> Iterator[Sample]:
        if index == 0:  # there is one for the whole server
            budget = self._service.budget
            held = budget.size - budget.free
            yield Sample("stanchion:request_memory_bytes", "Reserved by requests", held)
            yield Sample("stanchion:waiting_for_memory", "Requests", len(budget.waiting))

    def _counters(self, replica: ReplicaStatus) -> Iterator[Sample]:
        stats, offload = replica.stats, replica.offload
        for name, about, value in (
            ("vllm:generation_tokens", "Generated tokens", replica.served.generated_tokens),
            ("vllm:num_preemptions", "Requests put back in the queue", stats.preemptions),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up", stats.prefix_queries),
            ("vllm:prefix_cache_hits", "Prompt tokens found", stats.prefix_hits),
            ("vllm:gpu_prefix_cache_queries", "Prompt tokens looked up", stats.prefix_queries),
            ("vllm:gpu_prefix_cache_hits", "Prompt tokens found", stats.prefix_hits),
            ("vllm:spec_decode_num_drafts", "Spans with drafts", stats.drafts),
            ("vllm:spec_decode_num_draft_tokens", "Tokens drafted", stats.draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Drafts accepted", stats.accepted_tokens),
            ("stanchion:steps", "Steps executed", stats.steps),
            ("stanchion:computed_tokens", "Rows computed", stats.computed_tokens),
            ("stanchion:prefill_chunks", "Prompt chunks before the last", stats.prefill_chunks),
            ("stanchion:rows_run_ahead", "Rows sent before their token", stats.rows_run_ahead),
            ("stanchion:worker_restarts", "Workers lost", stats.worker_restarts),
            ("stanchion:contained_faults", "Requests ended by a fault", stats.contained_faults),
            ("stanchion:streams_moved", "Given to another replica", stats.streams_moved),
            ("vllm:external_prefix_cache_queries", "Tokens sought in the stores", offload.queries),
            ("vllm:external_prefix_cache_hits", "Tokens restored", offload.hits),
            ("vllm:kv_offload_store_bytes", "Pages saved", offload.saved_bytes),
            ("vllm:kv_offload_load_bytes", "Pages restored", offload.restored_bytes),
            ("stanchion:kv_offload_failures", "Pages damaged or not copied", offload.failures),
        ):
            yield Sample(name, about, value)
        speculation = self._engine.steps.speculation
        for position in range(speculation.tokens if speculation else 0):
            yield Sample(
                "vllm:spec_decode_num_accepted_tokens_per_pos",
                "Drafts accepted, by position",
                stats.accepted_by_position[position],
                {"position": position},
            )
