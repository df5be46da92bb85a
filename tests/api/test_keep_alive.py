"""A stream that has nothing to say shows life, in a way that its clients count."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic

from tests.support import faulty, templates
from tests.support.agents import QUESTION
from tests.support.server import eventually

# Two such bodies fit the memory below, so a third must wait.
HEAVY = {"user": "x" * 1_000_000}
FLAGS = ("--request-memory-bytes", 16 << 20, "--reasoning-parser", "qwen3", "--threads", 1)
THOUGHT = "1" * 300
CHAT = {"messages": QUESTION, "max_tokens": 400}
RESPONSE = {"input": "Rain?", "max_output_tokens": 400}


def test_every_kind_of_wait_shows_life(tiny, tmp_path):
    """In thinking that is not shown, before the first token, and in the queue for memory."""
    seen = {}

    def watch(name, path, **body):
        lines = seen[name] = []
        with server.http.stream("POST", path, json=body | {"stream": True}) as reply:
            for line in filter(None, reply.iter_lines()):
                if not line.startswith("event:"):
                    lines.append(json.loads(line[6:]) if line.startswith("data: {") else line)

    def types(name):
        return [line["type"] if isinstance(line, dict) else line for line in seen.get(name, [])[:]]

    def response(**fields):
        with server.openai().responses.stream(model="", **RESPONSE, **fields) as stream:
            return stream.get_final_response().output_text

    def message(**fields):
        with claude.messages.stream(model="", **CHAT, **fields) as stream:
            return stream.get_final_message().content[1].text

    with (
        faulty.serve_scripted(tiny, tmp_path, "--chat-template", templates.QWEN3, *FLAGS) as server,
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as claude,
        ThreadPoolExecutor(10) as pool,
    ):
        server.dictate(f"{THOUGHT}</think>Yes.")
        (tmp_path / "slow").touch()
        omitted = {"type": "adaptive", "display": "omitted"}
        runs = [pool.submit(watch, "thinking", "/v1/messages", **CHAT, thinking=omitted)]
        eventually(lambda: "content_block_start" in types("thinking"))
        (tmp_path / "paused").touch()
        try:
            runs.append(pool.submit(watch, "chat", "/v1/chat/completions", **CHAT, **HEAVY))
            runs.append(pool.submit(watch, "prompt", "/v1/responses", **RESPONSE, **HEAVY))
            eventually(lambda: server.metric("vllm:num_requests_waiting") >= 2)
            runs.append(pool.submit(watch, "memory", "/v1/responses", **RESPONSE, **HEAVY))
            texts = [
                pool.submit(read, extra_body=body)
                for read in (response, message)
                for body in ({}, HEAVY)
            ]
            eventually(lambda: len(types("memory")) > 1)
            assert {"ping", "content_block_delta"} <= set(types("thinking"))
            assert types("chat")[0] == ": keep-alive"
            assert types("prompt")[:3] == ["response.created", "response.in_progress", "keepalive"]
            assert types("memory")[:2] == ["response.created"] * 2
        finally:
            (tmp_path / "slow").unlink()
            (tmp_path / "paused").unlink()
        assert [run.result() for run in runs + texts] == [None] * 4 + ["Yes."] * 4
    assert [event["sequence_number"] for event in seen["prompt"]] == list(
        range(len(seen["prompt"]))
    )
    assert types("memory")[-1] == "response.completed"
    assert not any(event.get("delta", {}).get("thinking") for event in seen["thinking"])
