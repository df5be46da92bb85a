"""Good requests among bad ones, a greedy client, disconnects and worker kills. None may change.

python -m benchmarks.soak [--minutes 10] [--model MODEL]
"""

import argparse
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil

from benchmarks.greedy import CASES, CHAT, COMPLETE, SCORED, Greed, greedy_client
from benchmarks.models import REAL
from benchmarks.serving import NGRAM, Server, eventually, serve

# A small pool, so that cached pages are evicted all the time.
FLAGS = (*NGRAM, "--max-model-len", 512, "--num-gpu-blocks-override", 48)
STEM = "The tide came in, the tide went out, and the harbour master wrote it all down. "
GOOD = [
    {"prompt": STEM * n + "Then", "seed": n, "temperature": n % 2, "logprobs": 1}
    | {"max_tokens": 40 + 10 * n, "ignore_eos": True}
    for n in range(12)
]
BAD = [
    {"prompt": ""},
    {"prompt": [10**9]},
    {"prompt": "\ud83d"},
    {"prompt": [5] * 600},
    {"temperature": float("nan")},
    {"allowed_token_ids": [2], "min_tokens": 3},
]
GREEDY = [
    Greed(CHAT, lambda: SCORED | {"n": 1024, "max_tokens": 300}),
    Greed(CHAT, lambda: SCORED | {"n": 8, "max_tokens": 300, "stream": True}, 2, None),
    Greed(COMPLETE, lambda: {"prompt": "a" * 10**6}, 100, None, 0.5),
    CASES["many prompts"],
    CASES["brackets"],
]
GREEDY_SECONDS = 3
LEAVING_SECONDS = 2  # or a measure would count the bodies that the server has yet to drop
ALLOWED_GROWTH = 1.05


class Soak:
    def __init__(self, server: Server, seconds: float) -> None:
        self.server = server
        self.wanted = [server.choice(**request) for request in GOOD]
        self.greed = threading.Lock()
        for greed in GREEDY:  # so that the allocator has seen each peak before the first measure
            self.be_greedy(greed)
        self.deadline = time.monotonic() + seconds
        self.counts: Counter[str] = Counter()
        self.memory: list[tuple[int, int]] = []

    def repeat(self, action: Callable[[], None], pause: float) -> None:
        while time.monotonic() < self.deadline:
            action()
            self.counts[action.__name__] += 1
            time.sleep(random.uniform(0.5, 1.5) * pause)

    def good(self) -> None:
        index = random.randrange(len(GOOD))
        assert self.server.choice(**GOOD[index]) == self.wanted[index]

    def streamed(self) -> None:
        index = random.randrange(len(GOOD))
        text = "".join(event["choices"][0]["text"] for event in self.server.stream(**GOOD[index]))
        assert text == self.wanted[index]["text"]

    def bad(self) -> None:
        assert self.server.try_complete(**random.choice(BAD)).status_code == 400
        assert self.server.status("/health") == 200

    def disconnect(self) -> None:
        prompt = random.choices(range(300, 330), k=random.randint(1, 100))
        with closing(self.server.stream(prompt=prompt, max_tokens=400, ignore_eos=True)) as events:
            next(events)

    def greedy(self) -> None:
        self.be_greedy(GREEDY[self.counts["greedy"] % len(GREEDY)])

    def be_greedy(self, greed: Greed) -> None:
        with self.greed:
            with greedy_client(self.server, greed):
                time.sleep(GREEDY_SECONDS)
            time.sleep(LEAVING_SECONDS)

    def kill(self) -> None:
        """Measures first, when the worker is at its oldest and the greedy client is away."""
        for worker in self.server.workers():
            with self.greed, suppress(psutil.NoSuchProcess):
                self.memory.append((worker.parent().memory_info().rss, worker.memory_info().rss))
                worker.kill()

    def run(self) -> None:
        roles = [(self.good, 0), (self.good, 0), (self.streamed, 0), (self.streamed, 0)]
        roles += [(self.bad, 0.1), (self.disconnect, 0.3), (self.greedy, 0.1), (self.kill, 20)]
        with ThreadPoolExecutor(len(roles)) as pool:
            for role in [pool.submit(self.repeat, *role) for role in roles]:
                role.result()
        print("RESULT", dict(self.counts))
        for name in ("vllm:num_preemptions", "vllm:spec_decode_num_accepted_tokens"):
            print("RESULT", name, self.server.metric(f"{name}_total"))
        for name in ("vllm:kv_cache_usage_perc", "stanchion:request_memory_bytes"):
            eventually(lambda name=name: self.server.metric(name) == 0)
        third = max(1, len(self.memory) // 3)
        for name, sizes in zip(("server", "worker"), zip(*self.memory, strict=True), strict=True):
            early, late = statistics.median(sizes[:third]), statistics.median(sizes[-third:])
            print(f"RESULT {name}: {early / 1e6:.0f} MB early on, {late / 1e6:.0f} MB late")
            assert late < ALLOWED_GROWTH * early


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--model", default=REAL["135M"])
    given = parser.parse_args()
    with serve(given.model, *FLAGS) as running:
        Soak(running, given.minutes * 60).run()
