"""What an operator sees of each request: the log, the HTTP metrics and the traces."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from stanchion.cli.main import main
from stanchion.server.request_log import cause
from stanchion.types.errors import InvalidRequestError
from tests.support import faulty
from tests.support.agents import NO_TOKEN
from tests.support.server import eventually, serve

STRICT = "{{ raise_exception('Invalid ' + messages[0].content) }}"
TRACE = "0af7651916cd43dd8448eb211c80319c"
PRIVATE = "confidential"
QUOTES = f"""{PRIVATE}' {PRIVATE}" {PRIVATE}\\"""


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.service = [], None

    def Export(self, request, context):
        for resource in request.resource_spans:
            self.service = attributes(resource.resource)["service.name"]
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def watched(tiny, tmp_path_factory):
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, listener)
    endpoint = f"grpc://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    flags = "--otlp-traces-endpoint", endpoint, "--chat-template", STRICT, "--threads", 1
    cues = tmp_path_factory.mktemp("cues")
    env = {"OTEL_BSP_SCHEDULE_DELAY": "20", "VLLM_LOGGING_LEVEL": "debug", "FAULT_CUES": str(cues)}
    with serve(tiny, *flags, command=faulty.SERVE, env=env) as server:
        server.spans, server.cues = collector.spans, cues
        yield server
    listener.stop(None)


def logged(server, pattern):
    return eventually(lambda: re.search(pattern, server.log(), re.MULTILINE))


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


@pytest.mark.parametrize(
    "path, body, wanted",
    [
        ("/v1/completions", {"prompt": [[PRIVATE]]}, "400: prompt"),
        ("/v1/completions", {"prompt": "x", "top_p": 9}, "400: top_p must be between 0 and 1"),
        ("/v1/completions", {"prompt": "x", "n": PRIVATE}, "400: n: Expected `int"),
        ("/v1/completions", {"prompt": "x", "truncation_side": PRIVATE}, "400: truncation_side"),
        ("/v1/completions", {"prompt": "x", "guided_regex": f"({PRIVATE}"}, "400: the grammar"),
        ("/v1/chat/completions", {"messages": [PRIVATE]}, "400: messages"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": PRIVATE}]},
            "400: the chat template refused the messages",
        ),
        ("/v1/completions", {"prompt": "x", "model": PRIVATE}, "404: the model ... does not"),
        ("/v1/completions", {PRIVATE: json.loads("[" * 99 + "]" * 99)}, "400: the field ... is"),
        ("/v2/absent", {}, "404: Not Found"),
    ],
)
def test_a_refusal_is_logged_with_its_cause_and_no_text(watched, path, body, wanted):
    before = len(watched.log())
    assert watched.post(path, **body).is_client_error
    line = rf"WARNING Refused POST {path}( \(\S+\))? with {wanted}"
    eventually(lambda: re.search(line, watched.log()[before:]))
    assert PRIVATE not in watched.log() and PRIVATE not in str(watched.spans)


@pytest.mark.parametrize(
    "message, wanted",
    [
        (f"cannot fetch the image 'https://a/?{PRIVATE}': 404", "cannot fetch the image ..."),
        (
            f"the image in messages: it is damaged: {PRIVATE}",
            "the image in messages: it is damaged",
        ),
        (f"the name {QUOTES!r} is not the model's", "the name ... is not the model's"),
        (f"the name {PRIVATE + ': ' + PRIVATE!r} is long", "the name ..."),
        (f"the name {PRIVATE * 100!r} is long", "the name ..."),
    ],
)
def test_a_cause_keeps_all_but_its_quotations(message, wanted):
    assert cause(InvalidRequestError(message, "messages")) == wanted


def test_a_stream_that_fails_after_its_status_is_logged(watched):
    *_, last = watched.stream(**NO_TOKEN, request_id="late\nERROR forged")
    assert "error" in last
    logged(
        watched, r"Failed POST /v1/completions \(cmpl-late\\nERROR forged\) with 400: .*no token"
    )
    assert watched.try_complete(prompt=faulty.RAISE).status_code == 500
    logged(watched, r"ERROR Failed POST /v1/completions \(cmpl-\w+\) with 500: \w+")


def test_the_access_log_leaves_out_probes_and_queries(watched):
    watched.http.get("/health")
    watched.http.get(f"/v1/models/a%0Ab?key={PRIVATE}")
    logged(
        watched, r'INFO 127.0.0.1:\d+ - "GET /v1/models/a\\nb HTTP/1.1" 404 Not Found in [\d.]+ s$'
    )
    assert "/health" not in watched.log() and PRIVATE not in watched.log()


def test_a_client_that_leaves_is_logged(watched):
    (watched.cues / "paused").touch()
    with closing(watched.send("/v1/completions", prompt="x")):
        eventually(lambda: watched.http.get("/load").json()["server_load"])
    logged(watched, '" 499 Client Closed Request')
    (watched.cues / "paused").unlink()


def test_requests_are_counted_by_route_and_class_of_status(watched):
    watched.ok("/detokenize", tokens=[5])
    watched.post("/detokenize", tokens="x")
    watched.http.request("PURGE", "/made/up")
    text = watched.http.get("/metrics").text
    for line in (
        'http_requests_total{handler="/detokenize",method="POST",status="2xx"} 1.0',
        'http_requests_total{handler="/detokenize",method="POST",status="4xx"} 1.0',
        'http_requests_total{handler="none",method="OTHER",status="4xx"} 1.0',
        'http_request_duration_seconds_count{handler="/detokenize",method="POST"} 2.0',
    ):
        assert line in text
    assert "/ready" not in text
    fine = watched.metric("http_request_duration_highr_seconds_count")
    assert fine == watched.metric("http_requests_total")


def test_a_span_joins_the_callers_trace(watched):
    headers = {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}
    body = {"prompt": [5, 6, 7], "max_tokens": 4, "n": 2, "ignore_eos": True}
    reply = watched.http.post("/v1/completions", json=body, headers=headers).json()
    watched.http.post("/v1/completions", json={"prompt": ""}, headers=headers)

    def joined():
        spans = [span for span in watched.spans if span.trace_id.hex() == TRACE]
        return len(spans) == 2 and spans

    served, refused = eventually(joined)
    assert (served.name, served.parent_span_id.hex()) == ("llm_request", "b7ad6b7169203331")
    seen = attributes(served)
    assert seen["gen_ai.request.id"] == reply["id"]
    assert (seen["gen_ai.usage.prompt_tokens"], seen["gen_ai.usage.completion_tokens"]) == (3, 8)
    times = [seen[f"gen_ai.latency.{n}"] for n in ("time_in_queue", "time_to_first_token", "e2e")]
    assert times[0] > 0 and times == sorted(times)
    assert "prompt is empty" in refused.status.message


@contextmanager
def http_collector(collector):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_port}/v1/traces"
        listener.shutdown()


def test_the_last_spans_leave_at_shutdown_and_the_access_log_can_be_off(tiny):
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        "OTEL_BSP_SCHEDULE_DELAY": "999999",
    }
    flags = "--disable-uvicorn-access-log", "--threads", 1
    with (
        http_collector(collector := Collector()) as endpoint,
        serve(tiny, "--otlp-traces-endpoint", endpoint, *flags, env=env) as server,
    ):
        server.complete()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert len(collector.spans) == 1 and "HTTP/1.1" not in server.log()
        assert collector.service == "stanchion"


def test_the_librarys_variables_ask_for_tls_and_name_the_service(tiny, tmp_path):
    authority, collector, listener = trustme.CA(), Collector(), grpc.server(ThreadPoolExecutor(1))
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    own = authority.issue_cert("127.0.0.1")
    pair = own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()
    otlp_grpc.add_TraceServiceServicer_to_server(collector, listener)
    port = listener.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    listener.start()
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_INSECURE": "false",
        "OTEL_EXPORTER_OTLP_CERTIFICATE": str(tmp_path / "ca.pem"),
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=ferry",
    }
    flags = "--otlp-traces-endpoint", f"grpc://127.0.0.1:{port}", "--threads", 1
    with serve(tiny, *flags, env=env) as server:
        server.complete()
        server.process.terminate()
        server.process.wait(60)
    listener.stop(None)
    assert collector.service == "ferry"


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf", "must be a whole URL"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "100", "an OTEL_ variable is wrong: max_export_batch_size"),
    ],
)
def test_traces_that_cannot_leave_stop_the_start(monkeypatch, capsys, name, value, message):
    monkeypatch.setenv(name, value)
    assert main(["serve", "absent", "--dry-run", "--otlp-traces-endpoint=grpc://127.0.0.1:1"]) == 1
    assert message in capsys.readouterr().err
