import re
import shutil
import socket
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support import faulty, templates
from tests.support.agents import QUESTION
from tests.support.server import NGRAM, eventually, serve
from tests.support.tiny import make_checkpoint, token_ids


def fingerprint(model, *flags):
    with serve(model, *flags) as running:
        return running.complete()["system_fingerprint"]


def test_the_fingerprint_changes_only_when_results_can(server, tiny, tmp_path):
    usual = server.complete()["system_fingerprint"]
    copy = shutil.copytree(tiny, tmp_path / "model")
    assert fingerprint(copy, *NGRAM, "--block-size", 8, "--dtype", "half") == usual
    assert fingerprint(copy, "--dtype", "float32") != usual
    weights = load_file(copy / "model.safetensors")
    weights["lm_head.weight"][100, 30] += 1
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    assert fingerprint(copy) != usual


def test_load_and_the_log_show_what_is_going_on(tiny, tmp_path):
    (tmp_path / "slow").touch()
    env = {"FAULT_CUES": str(tmp_path), "VLLM_LOG_STATS_INTERVAL": "0.1"}
    with serve(tiny, "--enable-log-requests", *NGRAM, command=faulty.SERVE, env=env) as server:
        request = {"prompt": "confidential", "max_tokens": 1000, "allowed_token_ids": [50]}
        with closing(server.stream(**request)) as events:
            name = next(events)["id"]
            assert server.http.get("/load").json() == {"server_load": 1}
            line = r"generation throughput: [1-9][\d.]+ tokens/s, Running: 1 reqs, Waiting: 0 reqs"
            eventually(lambda: re.search(line, server.log()) and "acceptance" in server.log())
        eventually(lambda: server.http.get("/load").json() == {"server_load": 0})
        for _ in range(20):
            server.complete(max_tokens=1)
            assert server.http.get("/load").json() == {"server_load": 0}
        assert name in server.log() and "confidential" not in server.log()


def test_flags_set_defaults_that_a_request_overrides(server, tiny):
    flags = ["--override-generation-config.top_k", 1, "--chat-template", templates.QWEN3]
    with serve(tiny, *flags, "--default-chat-template-kwargs.enable_thinking", "false") as set_up:
        assert set_up.choice(temperature=1) == server.choice()
        request = {"messages": QUESTION, "max_tokens": 1, "return_prompt_text": True}
        assert "</think>" in set_up.ok("/v1/chat/completions", **request)["prompt_text"]
        eager = set_up.ok("/v1/chat/completions", **request, reasoning_effort="high")
        assert "</think>" not in eager["prompt_text"]


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def test_scoring_a_full_window_never_holds_its_logits(tmp_path):
    """All of them would take a gigabyte."""
    model = make_checkpoint(tmp_path, vocab_size=32768, max_position_embeddings=8192)
    with serve(model, "--no-enable-chunked-prefill", "--num-gpu-blocks-override", 512) as server:
        pids = [server.process.pid, *(worker.pid for worker in server.workers())]
        before = sum(map(peak_megabytes, pids))
        choice = server.choice(prompt=token_ids(8191), max_tokens=1, echo=True, logprobs=1)
        assert len(choice["logprobs"]["token_logprobs"]) == 8192
        assert sum(map(peak_megabytes, pids)) - before < 150


@pytest.mark.parametrize("framing", [b"Transfer-Encoding: chunked", b"Content-Length: 16000000"])
def test_bytes_that_have_not_arrived_take_no_room(server, framing):
    address = server.http.base_url.host, server.http.base_url.port
    with ExitStack() as waiting:
        for _ in range(40):
            client = waiting.enter_context(socket.create_connection(address))
            client.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\n%b\r\n\r\n" % framing)
        eventually(lambda: server.http.get("/load").json() == {"server_load": 40})
        chunks = iter([b'{"prompt": "x"', b" " * 100_000, b"}"])
        assert server.http.post("/tokenize", content=chunks).status_code == 200
    eventually(lambda: server.http.get("/load").json() == {"server_load": 0})
