"""Prometheus metrics, under vLLM's names."""

from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stanchion.engine.engine import Engine, Observer
from stanchion.engine.generation import Generation
from stanchion.types.request import FinishReason

# fmt: off
FIRST_TOKEN_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5,
                       7.5, 10, 20, 40, 80, 160, 640, 2560)
TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10,
                 20, 40, 80)
REQUEST_BUCKETS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960,
                   1920, 7680)
# fmt: on


def register_metrics(registry: CollectorRegistry, engine: Engine, model_name: str) -> None:
    labels = {"model_name": model_name, "engine": "0"}
    engine.observer = RequestMetrics(registry, labels, engine.admission.max_length)
    registry.register(EngineMetrics(engine, labels))
    ProcessCollector(registry=registry)


class RequestMetrics(Observer):
    """Counts each choice as a request, as vLLM does."""

    def __init__(self, registry: CollectorRegistry, labels: dict[str, str], length: int) -> None:
        def counter(name: str, about: str, *extra: str) -> Counter:
            return Counter(f"vllm:{name}", about, [*labels, *extra], registry=registry)

        def histogram(name: str, about: str, buckets: Sequence[float]) -> Histogram:
            family = Histogram(f"vllm:{name}", about, labels, registry=registry, buckets=buckets)
            return family.labels(**labels)

        def seconds(name: str, about: str, buckets: Sequence[float] = REQUEST_BUCKETS) -> Histogram:
            return histogram(f"{name}_seconds", about, buckets)

        sizes = [n for power in range(10) for m in (1, 2, 5) if (n := m * 10**power) <= length]
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached or not").labels(**labels)
        self._generated = counter("generation_tokens", "Generated tokens").labels(**labels)
        ended = counter("request_success", "Finished requests", "finished_reason")
        self._ended = {r: ended.labels(*labels.values(), r) for r in get_args(FinishReason)}
        self._first = seconds("time_to_first_token", "Arrival to first token", FIRST_TOKEN_BUCKETS)
        self._gaps = [
            seconds(name, "Time between outputs", TOKEN_BUCKETS)
            for name in ("inter_token_latency", "time_per_output_token")  # new and old
        ]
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

    def generated(self, generation: Generation, count: int, now: float) -> None:
        self._generated.inc(count)
        if generation.last_token_at is None:
            self._prompt.inc(len(generation.job.prompt))
            self._first.observe(now - generation.arrived_at)
        else:
            for histogram in self._gaps:
                histogram.observe(now - generation.last_token_at)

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
    """Read from the scheduler when scraped, so they cost a step nothing."""

    def __init__(self, engine: Engine, labels: dict[str, str]) -> None:
        self._engine, self._labels = engine, labels

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._counters()

    def _gauge(self, name: str, about: str, value: float, **extra: object) -> Metric:
        family = GaugeMetricFamily(name, about, labels=[*self._labels, *extra])
        family.add_metric([*self._labels.values(), *map(str, extra.values())], value)
        return family

    def _gauges(self) -> Iterator[Metric]:
        scheduler, device = self._engine.scheduler, self._engine.device
        pool, config = scheduler.pool, scheduler.config
        yield self._gauge("vllm:num_requests_running", "Running", len(scheduler.running))
        yield self._gauge("vllm:num_requests_waiting", "Queued", len(scheduler.waiting))
        for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
            yield self._gauge(name, "Share of the cache in use, from 0 to 1", pool.used / pool.size)
        yield self._gauge(
            "vllm:cache_config_info",
            "The cache's settings",
            1,
            block_size=config.cache.page_size,
            num_gpu_blocks=pool.size,
            enable_prefix_caching=config.prefix_caching,
        )
        yield self._gauge("stanchion:engine_info", "The back end", 1, backend=device.backend)
        weights = GaugeMetricFamily(
            "stanchion:weight_bytes", "Weights held", labels=[*self._labels, "rank"]
        )
        for rank, held in enumerate(device.rank_bytes or [device.weight_bytes]):
            weights.add_metric([*self._labels.values(), str(rank)], held)
        yield weights

    def _counters(self) -> Iterator[Metric]:
        stats = self._engine.scheduler.stats
        for name, about, value in (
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
        ):
            family = CounterMetricFamily(name, about, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), value)
            yield family
        family = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafts accepted, by position",
            labels=[*self._labels, "position"],
        )
        speculation = self._engine.scheduler.config.speculation
        for position in range(speculation.tokens if speculation else 0):
            count = stats.accepted_by_position[position]
            family.add_metric([*self._labels.values(), str(position)], count)
        yield family
