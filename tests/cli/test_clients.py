"""`stanchion bench serve` and `stanchion chat`."""

import json
import os
import socket
import statistics
import subprocess
import threading
from types import SimpleNamespace

import pytest

from stanchion.cli import bench
from stanchion.cli.bench_report import Timing, summarise
from tests.support.server import STANCHION


def run(line, typed=""):
    command = [*STANCHION, *line.split()]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)


def test_the_figures_follow_their_definitions():
    timings = [Timing(10, 5, [1, 2, 5]), Timing(20, 1, [3]), Timing(9, 9, [9], error="cut")]
    figures = summarise(timings, duration=2)
    wanted = {
        "completed": 2,
        "failed": 1,
        "output_throughput": 3,
        "total_token_throughput": 18,
        "mean_ttft_ms": 2000,
        "p99_ttft_ms": 2980,
        "mean_tpot_ms": 1000,
        "median_itl_ms": 2000,
    }
    assert {name: figures[name] for name in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize("backend", ["vllm", "openai-chat"])
def test_a_benchmark_sends_the_load_that_it_reports(server, tiny, tmp_path, backend):
    before = server.metric("vllm:generation_tokens_total")
    result = run(
        f"""bench serve --backend {backend} --base-url {server.url} --model {tiny}
        --served-model-name tiny --dataset-name random --random-input-len 40 --random-output-len 9
        --num-prompts 6 --request-rate 100 --max-concurrency 2
        --result-filename {tmp_path}/r.json"""
    )
    figures = json.loads((tmp_path / "r.json").read_text())
    assert result.returncode == 0 and f"{figures['p99_itl_ms']:.2f}" in result.stdout
    assert (figures["completed"], figures["total_output_tokens"]) == (6, 54)
    assert server.metric("vllm:generation_tokens_total") - before == 54 + 1
    if backend == "vllm":
        assert figures["total_input_tokens"] == 240


def run_load(monkeypatch, tiny, on_request, **settings):
    """Runs a benchmark on a clock that only sleeping moves, and returns each sleep."""
    sleeps = []

    def send(plan, client, prompt, length, max_tokens):
        if max_tokens > 1:  # not the test request
            on_request()
        return Timing(length, max_tokens, [1, 2])

    clock = SimpleNamespace(sleep=sleeps.append, perf_counter=lambda: sum(sleeps))
    monkeypatch.setattr(bench, "time", clock)
    monkeypatch.setattr(bench, "_send", send)
    plan = bench.Plan(model=str(tiny), random_input_len=2, **settings)
    assert bench._run(plan, None)["completed"] == plan.num_prompts
    return sleeps


def test_requests_leave_with_exponential_gaps_at_the_rate(monkeypatch, tiny):
    first, *gaps = run_load(monkeypatch, tiny, lambda: None, num_prompts=1000, request_rate=4)
    assert first == 0
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.25, 0.25], rel=0.1)


def test_the_gate_keeps_just_so_many_requests_in_flight(monkeypatch, tiny):
    together, senders = threading.Barrier(3, timeout=60), set()

    def on_request():
        senders.add(threading.current_thread())
        together.wait()

    run_load(monkeypatch, tiny, on_request, num_prompts=30, max_concurrency=3, request_rate=100)
    assert len(senders) == 3


def test_a_chat_keeps_its_history(server):
    result = run(f"chat --url {server.url}/v1 --temperature 0 --max-tokens 5", "Hi\n\nAnd?\n")
    messages, printed = [], ""
    for question in "Hi", "And?":
        messages.append({"role": "user", "content": question})
        reply = server.ok("/v1/chat/completions", messages=messages, temperature=0, max_tokens=5)
        messages.append(reply["choices"][0]["message"])
        printed += messages[-1]["content"] + "\n"
    assert result.stdout == printed.replace("\r", "\n")


@pytest.mark.parametrize("command", ["chat --url", "bench serve --base-url"])
def test_a_server_that_is_not_there_is_one_clear_line(command):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = run(f"{command} http://127.0.0.1:{unheard.getsockname()[1]}")
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "cannot talk to http://127.0.0.1" in result.stderr


def test_a_scripted_chat_fails_if_a_question_did(server):
    result = run(f"chat --url {server.url} --model nope", "Hi\n")
    assert result.returncode == 1 and "HTTP 404" in result.stderr


def test_a_chat_ends_quietly_when_its_reader_has_left(server):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*STANCHION, "chat", "--url", server.url, "-q", "Hi", "--max-tokens", "5"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_benchmark_names_the_flags_of_vllms_that_it_lacks():
    result = run("bench serve --port 0 --burstiness 2 --random-range-ratio 0.5 --num-warmups 5")
    assert result.stderr.count("is a flag of vLLM's that Stanchion lacks") == 3
