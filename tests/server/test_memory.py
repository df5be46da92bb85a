"""Requests that are valid and large, against the memory budget."""

import json
import platform
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stanchion.types import limits
from tests.support import faulty
from tests.support.server import eventually, serve
from tests.support.tiny import EOS, token_ids

FLAG, BUDGET = "--request-memory-bytes", 16 << 20
HELD, WAITING = "stanchion:request_memory_bytes", "stanchion:waiting_for_memory"
TALK = [{"role": "user", "content": "Hi"}]
# It reserves all that one request may.
WIDE = {"n": 64, "temperature": 1, "seed": 1, "logprobs": 20, "max_tokens": 1000, "stop": "e"}


@pytest.fixture(scope="module")
def tight(tiny, tmp_path_factory):
    cues = tmp_path_factory.mktemp("cues")
    flags, env = (FLAG, BUDGET, "--threads", 1), {"FAULT_CUES": str(cues)}
    with serve(tiny, *flags, command=faulty.SERVE, env=env) as running:
        running.paused = cues / "paused"
        running.complete()
        running.idle_bytes = running.peak_bytes()
        yield running


def test_past_the_budget_requests_wait_and_streams_show_signs_of_life(tight, server):
    def first_line(**fields):
        body = {"prompt": "a", "stream": True} | fields
        with tight.http.stream("POST", "/v1/completions", json=body) as reply:
            return next(reply.iter_lines())

    tight.paused.touch()
    with ThreadPoolExecutor(4) as pool:
        try:
            whole = [pool.submit(tight.complete, **WIDE) for _ in range(2)]
            eventually(lambda: tight.metric(WAITING) == 1)
            for_memory, for_a_token = pool.submit(first_line, **WIDE), pool.submit(first_line)
            eventually(lambda: tight.metric(WAITING) == 2)
            assert for_memory.result() == for_a_token.result() == ": keep-alive"
        finally:
            tight.paused.unlink()
        first, second = (reply.result()["choices"] for reply in whole)
    assert first == second == server.complete(**WIDE)["choices"]
    eventually(lambda: tight.metric(HELD) == tight.metric(WAITING) == 0)


def test_only_a_request_that_cannot_fit_is_refused_and_by_the_limits_name(tight):
    endless = WIDE | {"stop": None, "ignore_eos": True}
    before = tight.metric("stanchion:steps_total")
    for reply in tight.try_complete(**endless), tight.try_complete(user="u" * (BUDGET // 8)):
        assert reply.status_code == 400 and FLAG in reply.json()["error"]["message"]
    assert tight.metric("stanchion:steps_total") == before
    # This one might have stopped early, so it runs until it has outgrown the limit.
    outgrown = tight.try_complete(**WIDE | {"stop": None, "logit_bias": {EOS: -100}})
    assert outgrown.status_code == 400 and FLAG in outgrown.text
    assert tight.metric("stanchion:steps_total") > before


def test_large_bodies_take_turns(tight):
    with ThreadPoolExecutor(7) as pool:
        replies = [pool.submit(tight.complete, user="u" * 1_300_000) for _ in range(7)]
    assert len({reply.result()["choices"][0]["text"] for reply in replies}) == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators keep less")
def test_the_memory_of_bodies_goes_back_to_the_system(server):
    def resident():
        return psutil.Process(server.process.pid).memory_info().rss

    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000\r\n\r\n"
    address, before = (server.http.base_url.host, server.http.base_url.port), resident()
    with ExitStack() as connections:
        for _ in range(200):
            connections.enter_context(socket.create_connection(address)).sendall(
                head + bytes(400_000)
            )
        eventually(lambda: resident() > before + 40e6)
        server.complete(prompt=token_ids(500))  # what it leaves in the cache lies above the bodies
    eventually(lambda: resident() < before + 20e6)


def near(limit):
    return st.sampled_from([1, 2, limit // 16, limit])


@settings(max_examples=40)
@given(
    prompts=near(limits.MAX_PROMPTS),
    length=near(500),
    fields=st.fixed_dictionaries(
        {"n": near(limits.MAX_N), "max_tokens": near(500)},
        optional={
            "logprobs": near(20),
            "prompt_logprobs": near(20),
            "stop": near(limits.MAX_STOP_STRINGS).map(lambda n: ["s" * 1024] * n),
            "bad_words": near(limits.MAX_BAD_WORDS).map(lambda n: list(map(str, range(n)))),
        }
        | dict.fromkeys(("echo", "stream", "ignore_eos", "return_token_ids"), st.just(True)),
    ),
)
def test_no_product_of_limits_takes_much_more_than_the_budget(tight, prompts, length, fields):
    """Each request is left unread for a moment, and then given up."""
    body = {"prompt": [token_ids(length)] * prompts} | fields
    with closing(tight.send("/v1/completions", **body)) as connection:
        time.sleep(0.2)
        assert tight.try_complete(max_tokens=1).status_code == 200
        with suppress(BlockingIOError):
            assert connection.recv(12, socket.MSG_DONTWAIT)[-3:] in (b"200", b"400")
    eventually(lambda: tight.metric(HELD) == 0)
    assert tight.peak_bytes() - tight.idle_bytes < 5 * BUDGET


def test_a_stream_that_is_read_late_loses_nothing(server):
    request = WIDE | {"n": 8, "stop": None, "ignore_eos": True, "return_tokens_as_token_ids": True}
    before = server.metric("vllm:generation_tokens_total")
    events = server.stream(**request)
    parts = [next(events)["choices"][0]]
    eventually(lambda: server.metric("vllm:generation_tokens_total") == before + 8000)
    parts += [event["choices"][0] for event in events]
    assert len(parts) < 8000  # the backlog was packed
    for choice in server.complete(**request)["choices"]:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        for name, values in choice["logprobs"].items():
            assert [value for part in own for value in part["logprobs"][name]] == values


def test_a_long_reply_is_written_as_it_is_read_even_after_sigterm(tiny):
    body = {"messages": TALK, "n": 64, "max_tokens": 200, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 20}
    with serve(tiny, "--threads", 1) as server:
        server.complete()
        before = server.peak_bytes()
        with server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            server.process.terminate()
            eventually(lambda: server.status("/ready") == 503)
            time.sleep(3)  # longer than the server waits once it has drained
            grown = server.peak_bytes() - before
            content = reply.read()
        assert len(json.loads(content)["choices"]) == 64 and grown < len(content)
        assert server.process.wait(60) == 0
