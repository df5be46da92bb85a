"""What replicas gain, what they cost the prefix cache, and what one server process can carry.

    python -m benchmarks.replicas [speed chats ceiling cost]

`speed` needs two idle cores. The others use stand-in workers, which compute nothing.
"""

import random
import selectors
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack

import psutil

from benchmarks.models import REAL
from benchmarks.parallel import compare
from benchmarks.serving import Server, serve
from benchmarks.workloads import Workload

MODEL = REAL["135M"]
STAND_IN = (sys.executable, "-m", "benchmarks.stand_in", "serve")
WORDS = range(300, 10000)
CHATS, TURNS, SYSTEM_TOKENS, TURN_TOKENS = 24, 6, 200, 60
STREAMS, SECONDS, READ_BYTES = 512, 4, 1 << 20


def speed() -> None:
    compare(MODEL, {"two replicas": {"data_parallel_size": 2}}, requests=64, rounds=21)


def stand_ins(replicas: int) -> AbstractContextManager[Server]:
    flags = "-dp", replicas, "--threads", 1, "--kv-cache-memory-bytes", "16G"
    quiet = "--disable-uvicorn-access-log", "--disable-log-stats"
    return serve(MODEL, *flags, *quiet, "--max-num-batched-tokens", 1024, command=STAND_IN)


def chat(server: Server, seed: int) -> None:
    rng = random.Random(seed)
    history = random.Random(-1).choices(WORDS, k=SYSTEM_TOKENS)
    for _ in range(TURNS):
        time.sleep(rng.uniform(0, 0.3))
        history += rng.choices(WORDS, k=rng.randint(1, 2 * TURN_TOKENS))
        reply = server.choice(prompt=history, max_tokens=rng.randint(8, 64), return_token_ids=True)
        history += reply["token_ids"]


def chats() -> None:
    for replicas in 1, 2, 4:
        with stand_ins(replicas) as server, ThreadPoolExecutor(CHATS) as pool:
            list(pool.map(chat, [server] * CHATS, range(CHATS)))
            hits, queries = (
                server.metric(f"vllm:prefix_cache_{name}_total") for name in ("hits", "queries")
            )
        print(f"{replicas} replicas: {hits / queries:.1%} of prompt tokens came from the cache")


def ceiling() -> None:
    with stand_ins(2) as server:
        for is_stream in True, False:
            wall, busy = _carried(server, is_stream)
            kind = "streamed" if is_stream else "whole replies"
            print(f"{kind}: {wall:.0f} tokens/s, and {busy:.0f} for each second of its CPU time")


def _carried(server: Server, is_stream: bool) -> tuple[float, float]:
    process = psutil.Process(server.process.pid)

    def reading() -> tuple[float, float, float]:
        tokens = server.metric("vllm:generation_tokens_total")
        return tokens, time.perf_counter(), sum(process.cpu_times()[:2])

    def read_for(seconds: float) -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            time.sleep(0.05)  # many events to a read, so that this client takes little of a core
            for key, _ in selector.select(0):
                key.data.recv(READ_BYTES)

    with ExitStack() as cleanup:
        selector = cleanup.enter_context(selectors.DefaultSelector())
        for seed in range(STREAMS):
            body = {"prompt": [WORDS[seed]], "max_tokens": 2000, "stream": is_stream}
            connection = server.send("/v1/completions", **body)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, READ_BYTES)
            selector.register(cleanup.enter_context(connection), selectors.EVENT_READ, connection)
        read_for(1)
        before = reading()
        read_for(SECONDS)
        tokens, wall, busy = (new - old for old, new in zip(before, reading(), strict=True))
    return tokens / wall, tokens / busy


def cost() -> None:
    """Of the race's requests, in CPU time that the server's process takes from the kernels."""
    with serve(MODEL, "--threads", 1, "--kv-cache-memory-bytes", "16G", command=STAND_IN) as server:
        process = psutil.Process(server.process.pid)

        def micros(load: Workload) -> float:
            before = sum(process.cpu_times()[:2])
            load.tokens_per_second(server.url, random.getrandbits(32))
            return (sum(process.cpu_times()[:2]) - before) * 1e6 / load.requests

        micros(Workload(64, 64, 32, 300))  # a token's text is worked out when it is first seen
        request = micros(Workload(512, 16, 32, 1))
        print(f"a request of one token: {request:.0f} microseconds")
        for streams in 1, 16:
            token = (micros(Workload(streams, streams, 32, 1001)) - request) / 1000
            print(f"each further token, {streams} at a time: {token:.0f} microseconds")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (speed, chats, ceiling, cost)}
    for name in sys.argv[1:] or cases:
        cases[name]()
