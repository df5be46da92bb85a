"""One OpenTelemetry span for each request that has a body, with vLLM's name and attributes."""

import os
import time
from collections.abc import Iterator

from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from starlette.datastructures import Headers

from stanchion.api.routes import ROUTES
from stanchion.engine.reply import Reply
from stanchion.server.exchange import Exchange
from stanchion.server.request_log import cause, printable
from stanchion.types.errors import StartupError

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
EXPORT_SECONDS = 2  # a collector that is down must not keep the server past its grace

Attributes = Iterator[tuple[str, str | float]]


class Traces:
    """Spans leave from a bounded queue on a thread, so no request waits for the collector."""

    def __init__(self, endpoint: str) -> None:
        name = OTELResourceDetector().detect().attributes.get("service.name") or "stanchion"
        try:
            # It sends what is left at exit.
            provider = TracerProvider(resource=Resource.create({"service.name": name}))
            provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        except ValueError as error:
            problem = f"--otlp-traces-endpoint or an OTEL_ variable is wrong: {error}"
            raise StartupError(problem) from None
        self._tracer = provider.get_tracer("stanchion")

    def record(self, exchange: Exchange) -> None:
        if exchange.route not in ROUTES or exchange.scope["method"] != "POST":
            return
        ended = time.time_ns()
        span = self._tracer.start_span(
            "llm_request",
            extract(Headers(scope=exchange.scope)),
            SpanKind.SERVER,
            dict(_attributes(exchange)),
            start_time=ended - round(exchange.seconds * 1e9),
        )
        if exchange.failure:
            span.set_attribute("error.type", exchange.failure.kind)
            span.set_status(StatusCode.ERROR, cause(exchange.failure))
        span.end(ended)


def _exporter(endpoint: str) -> SpanExporter:
    match _setting("PROTOCOL") or "grpc":
        case "grpc":
            # The library takes https:// as secure whatever `insecure` says.
            insecure = endpoint.startswith("http://") or _setting("INSECURE").lower() != "false"
            return over_grpc.OTLPSpanExporter(endpoint, insecure=insecure, timeout=EXPORT_SECONDS)
        case "http/protobuf":
            if not endpoint.lower().startswith(("http://", "https://")):
                raise StartupError(
                    "with the protocol http/protobuf, --otlp-traces-endpoint must be a whole URL,"
                    " such as http://collector:4318/v1/traces"
                )
            return over_http.OTLPSpanExporter(endpoint, timeout=EXPORT_SECONDS)
        case other:
            raise StartupError(f"{PROTOCOL} must be grpc or http/protobuf, got {other!r}")


def _setting(name: str) -> str:
    general = os.getenv(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general


def _attributes(exchange: Exchange) -> Attributes:
    yield "http.route", exchange.route
    yield "http.response.status_code", exchange.status
    yield "gen_ai.latency.e2e", exchange.seconds
    if exchange.id:
        yield "gen_ai.request.id", printable(exchange.id)
    if exchange.reply is not None and exchange.reply.jobs:
        yield from _generation(exchange.reply, exchange.started_at)


def _generation(reply: Reply, arrived: float) -> Attributes:
    job = reply.jobs[0]
    yield "gen_ai.request.max_tokens", job.request.max_tokens
    yield "gen_ai.request.n", job.params.n
    yield "gen_ai.request.temperature", job.params.temperature
    yield "gen_ai.request.top_p", job.params.top_p
    yield "gen_ai.usage.prompt_tokens", sum(len(job.prompt) for job in reply.jobs)
    yield "gen_ai.usage.completion_tokens", reply.generated
    start, first, last = reply.scheduled_at, reply.first_token_at, reply.last_token_at
    if start and first and last:
        yield "gen_ai.latency.time_in_queue", start - arrived
        yield "gen_ai.latency.time_to_first_token", first - arrived
        yield "gen_ai.latency.time_in_model_prefill", first - start
        yield "gen_ai.latency.time_in_model_decode", last - first
        yield "gen_ai.latency.time_in_model_inference", last - start
