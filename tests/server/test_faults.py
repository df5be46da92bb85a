"""Dead, frozen and faulty workers, and clients that misbehave."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from tests.support import faulty
from tests.support.server import NGRAM, eventually, has_ended, serve
from tests.support.tiny import token_ids

LONG = {"max_tokens": 1000, "ignore_eos": True}
SAMPLED = {"temperature": 1, "logprobs": 1, "max_tokens": 150, "ignore_eos": True}
NEIGHBOURS = [SAMPLED | {"seed": n, "prompt": token_ids(10 + 30 * n)} for n in range(3)]
RUNNING, RESTARTS = "vllm:num_requests_running", "stanchion:worker_restarts_total"


@contextmanager
def serve_faulty(tiny, cues, *flags, wait=True):
    (cues / "slow").touch()  # so that requests are still running when a fault comes
    env = {"FAULT_CUES": str(cues)}
    with serve(tiny, *flags, command=faulty.SERVE, env=env, wait=wait) as running:
        running.cues = cues
        yield running


@pytest.fixture(scope="module")
def shaky(tiny, tmp_path_factory):
    with serve_faulty(tiny, tmp_path_factory.mktemp("cues"), *NGRAM) as running:
        yield running


@pytest.fixture(scope="module")
def solo(server):
    return [server.choice(**request) for request in NEIGHBOURS]


@contextmanager
def neighbours_finish_unchanged(shaky, solo, restarts):
    before = shaky.metric(RESTARTS)
    with ThreadPoolExecutor(1) as pool:
        choices = pool.submit(shaky.choices_at_once, NEIGHBOURS)
        eventually(lambda: shaky.metric(RUNNING) == len(NEIGHBOURS))
        yield
        assert choices.result() == solo
    assert shaky.metric(RESTARTS) - before == restarts
    assert shaky.metric("vllm:kv_cache_usage_perc") == 0
    assert len(shaky.workers()) == 1


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_stream_goes_on_with_the_same_bits_after_its_worker_is_lost(shaky, solo, blow):
    with neighbours_finish_unchanged(shaky, solo, restarts=1):
        parts = []
        for event in shaky.stream(**NEIGHBOURS[0]):
            parts += event["choices"]
            if len(parts) == 5:
                shaky.workers()[0].send_signal(blow)
    assert "".join(part["text"] for part in parts) == solo[0]["text"]
    scores = [score for part in parts for score in part["logprobs"]["token_logprobs"]]
    assert scores == solo[0]["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    "prompt, cause, restarts",
    [(faulty.RAISE, "on cue", 0), (faulty.CRASH, "signal 11", 3), (faulty.HANG, "no progress", 3)],
    ids=["raises", "crashes", "hangs"],
)
def test_a_request_that_breaks_the_worker_fails_alone(shaky, solo, prompt, cause, restarts):
    before = shaky.metric("stanchion:contained_faults_total")
    with neighbours_finish_unchanged(shaky, solo, restarts):
        reply = shaky.try_complete(prompt=prompt)
    assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
    assert cause in reply.json()["error"]["message"]
    assert shaky.metric("stanchion:contained_faults_total") == before + 1


def test_a_sick_worker_is_replaced_and_nobody_is_blamed(shaky, solo):
    with neighbours_finish_unchanged(shaky, solo, restarts=1):
        (shaky.cues / "sicken").touch()


def test_a_slow_step_that_makes_progress_is_left_alone(shaky, solo):
    with neighbours_finish_unchanged(shaky, solo, restarts=0):
        assert shaky.try_complete(prompt=faulty.CRAWL).status_code == 200


def test_a_worker_that_dies_idle_is_replaced_before_the_next_request(shaky):
    before = shaky.metric(RESTARTS)
    shaky.workers()[0].kill()
    eventually(lambda: shaky.metric(RESTARTS) == before + 1 and shaky.status("/ready") == 200)


def test_when_restarts_keep_failing_requests_end_and_so_does_the_server(tiny, tmp_path):
    with serve_faulty(tiny, tmp_path) as server:
        events = server.stream(**LONG)
        next(events)
        (tmp_path / "broken").touch()
        server.workers()[0].kill()
        assert list(events)[-1]["error"]["code"] == 503
        assert server.status("/health") == 503
        assert server.process.wait(60) == 1
        assert "restarts failed in a row: the worker exited with status 3" in server.log()


def test_even_a_frozen_worker_ends_when_its_server_is_killed(tiny):
    with serve(tiny) as server:
        (worker,) = server.workers()
        worker.suspend()
        server.process.kill()
        eventually(lambda: has_ended(worker))


def open_request(server, **fields):
    return server.send("/v1/completions", **LONG | {"prompt": "Hi"} | fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_work_and_frees_its_pages(shaky, stream):
    generated = "vllm:generation_tokens_total"
    before = shaky.metric(generated)
    with closing(open_request(shaky, stream=stream)):
        eventually(lambda: shaky.metric(generated) > before)
    eventually(lambda: shaky.metric(RUNNING) == shaky.metric("vllm:kv_cache_usage_perc") == 0)
    assert shaky.metric(generated) - before < 500


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_a_request_that_has_another_pipelined_behind_it(shaky, stream, is_late):
    generated = "vllm:generation_tokens_total"
    before, logged = shaky.metric(generated), len(shaky.log())
    body = json.dumps(LONG | {"prompt": "Hi", "stream": stream}).encode()
    request = b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with socket.create_connection(("127.0.0.1", shaky.http.base_url.port)) as connection:
        connection.sendall(request if is_late else request * 2)
        eventually(lambda: shaky.metric(generated) > before)
        if is_late:
            connection.sendall(request)
    eventually(lambda: shaky.metric(RUNNING) == shaky.metric("vllm:kv_cache_usage_perc") == 0)
    assert shaky.metric(generated) - before < 500
    assert "Traceback" not in shaky.log()[logged:]


def test_a_reader_that_stops_reading_holds_up_nobody(server, solo):
    before = server.metric("vllm:generation_tokens_total")
    # About 15 MB of events, which is more than the sockets can hold.
    with closing(open_request(server, stream=True, n=16, logprobs=20)):
        eventually(lambda: server.metric("vllm:generation_tokens_total") == before + 16_000)
        assert server.choice(**NEIGHBOURS[0]) == solo[0]


def test_past_the_queues_bound_requests_are_told_to_retry(tiny, tmp_path):
    with serve_faulty(tiny, tmp_path, "--max-num-seqs", 1, "--max-num-queued-reqs", 2) as server:
        (tmp_path / "paused").touch()
        connections = [open_request(server) for _ in range(3)]
        eventually(lambda: server.metric("vllm:num_requests_waiting") == 2)
        reply = server.try_complete()
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert server.status("/health") == 200
        for connection in connections:
            connection.close()
        eventually(lambda: server.metric("vllm:num_requests_waiting") == 0)
        (tmp_path / "paused").unlink()
        assert server.try_complete().status_code == 200


def test_while_loading_it_is_healthy_but_not_ready_and_requests_wait(tiny, tmp_path):
    (tmp_path / "loading").touch()
    with serve_faulty(tiny, tmp_path, wait=False) as server, ThreadPoolExecutor(1) as pool:
        early = pool.submit(server.try_complete)
        assert (server.status("/health"), server.status("/ready")) == (200, 503)
        (tmp_path / "loading").unlink()
        assert early.result().status_code == 200
        assert server.status("/ready") == 200


def test_sigterm_lets_running_requests_finish(tiny, tmp_path, solo):
    with serve_faulty(tiny, tmp_path) as server:
        events = server.stream(**NEIGHBOURS[0])
        first = next(events)
        (tmp_path / "paused").touch()
        server.process.terminate()
        eventually(lambda: server.status("/ready") == 503)
        assert (server.status("/health"), server.try_complete().status_code) == (200, 503)
        # The retry needs a new connection to reach another server. The body is read all the same.
        body = b" " * (8 << 20)
        with closing(HTTPConnection("127.0.0.1", server.http.base_url.port)) as connection:
            connection.request("POST", "/v1/completions", body)
            refusal = connection.getresponse()
            assert (refusal.status, refusal.headers["connection"]) == (503, "close")
        # Nor does the refusal wait for a body that stalls, or ask for one.
        for asking in (b"", b"Expect: 100-continue\r\n"):
            with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as stalled:
                head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n%b\r\n"
                stalled.sendall(head % asking)
                assert stalled.recv(12) == b"HTTP/1.1 503"
        (tmp_path / "paused").unlink()
        assert "".join(e["choices"][0]["text"] for e in (first, *events)) == solo[0]["text"]
        assert server.process.wait(60) == 0


def test_a_request_that_outlasts_the_drain_gets_an_error(tiny, tmp_path):
    with serve_faulty(tiny, tmp_path, "--shutdown-timeout", 0) as server:
        events = server.stream(**LONG)
        next(events)
        os.kill(server.process.pid, signal.SIGINT)
        assert "shut down" in list(events)[-1]["error"]["message"]
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


def test_drafts_change_no_stop_limit_or_error(server, shaky):
    (a, b) = server.ok("/tokenize", prompt="QX")["tokens"]
    looping = {"prompt": [a, b] * 8, "allowed_token_ids": [a, b], "bad_words": ["QQ", "XX"]}
    looping |= {"max_tokens": 40, "logprobs": 2}
    before = shaky.metric("vllm:spec_decode_num_accepted_tokens_total")
    for fields in (
        *({"stop": "QX" * 9 + tail} for tail in ("", "Q", "QX", "QXQ", "QXQX")),
        *({"max_tokens": count} for count in range(20, 25)),
        {"stop_token_ids": [a], "min_tokens": 1},
        {"bad_words": ["QQ", "XX", "QX" * 9]},
    ):
        ours, theirs = (s.try_complete(**looping | fields).json() for s in (shaky, server))
        assert ours.get("choices", ours) == theirs.get("choices", theirs)
    assert shaky.metric("vllm:spec_decode_num_accepted_tokens_total") > before + 50


def test_an_error_carries_the_requests_id(server, shaky):
    for path, status in (("/v1/completions", 400), ("/nowhere", 404), ("/health", 405)):
        refusal = server.http.post(path, json={}, headers={"X-Request-Id": "mine"})
        assert (refusal.status_code, refusal.headers["x-request-id"]) == (status, "mine")
    failure = shaky.try_complete(prompt=faulty.RAISE)
    eventually(lambda: f"({failure.headers['x-request-id']}) with 500" in shaky.log())
