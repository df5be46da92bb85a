"""Start-up, idle cost, recovery, and the pauses that load causes.

python -m benchmarks.latency [start idle restart pause health step queue freeze]
"""

import itertools
import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.models import REAL, folder_of
from benchmarks.workloads import TOKENS
from stanchion.core.scheduler import Scheduler
from stanchion.types.config import CacheShape, SchedulerConfig
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Drawn
from tests.support.server import Server, serve

MODEL = REAL["135M"]


def start() -> str:
    seconds = []
    for _ in range(5):
        launched = time.perf_counter()
        with serve(MODEL, wait=False) as server:
            server.complete(max_tokens=1)
            seconds.append(time.perf_counter() - launched)
    return (
        f"launch to first token: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f}"
    )


def idle() -> str:
    with serve(MODEL) as server:
        server.complete()
        family = [psutil.Process(server.process.pid), *server.workers()]
        for process in family:
            process.cpu_percent()
        time.sleep(10)
        cpu, memory = (
            sum(p.cpu_percent() for p in family),
            sum(p.memory_info().rss for p in family),
        )
    return f"idle: {cpu:.1f}% of a core, {memory / 1e6:.0f} MB"


def longest_gap(server: Server, disturb: object, tokens: int) -> float:
    """Between the tokens of a stream, with `disturb` called once it has begun."""
    times = []
    with ThreadPoolExecutor(1) as pool:
        for _ in server.stream(max_tokens=tokens, ignore_eos=True):
            times.append(time.perf_counter())
            if len(times) == 5:
                disturbance = pool.submit(disturb)
        disturbance.result()
    return max(b - a for a, b in itertools.pairwise(times))


def restart() -> str:
    with serve(MODEL) as server:
        gaps = [longest_gap(server, lambda: server.workers()[0].kill(), 20) for _ in range(5)]
    return f"a stream's pause when its worker is killed: at most {max(gaps):.1f} s"


def freeze() -> str:
    with serve(MODEL) as server:
        gap = longest_gap(server, lambda: server.workers()[0].suspend(), 20)
    return f"a stream's pause when its worker freezes: {gap:.0f} s"


def pause() -> str:
    with serve(MODEL) as server:
        prompt = random.choices(TOKENS, k=4096)
        gap = longest_gap(server, lambda: server.complete(prompt=prompt, max_tokens=1), 150)
    return f"a stream's pause beside a 4,096-token prompt: at most {gap:.2f} s"


def health() -> str:
    heavy = [
        ("/v1/completions", {"prompt": [1] * 8_000_000}),
        (
            "/v1/completions",
            {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(10**6)), 1)},
        ),
        ("/v1/completions", {"prompt": "a", "user": [[0]] * 490_000}),
        ("/v1/completions", {"prompt": ["a b c"] * 2048, "n": 2, "stream": True, "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a" * 900}] * 16_000}),
        ("/tokenize", {"prompt": "word " * 400_000}),
    ]
    bodies = [(path, json.dumps(body, separators=(",", ":"))) for path, body in heavy * 2]
    with serve(folder_of("tiny-dual-chunk")) as server, ThreadPoolExecutor(len(bodies)) as pool:
        sent = [pool.submit(server.http.post, path, content=body) for path, body in bodies]
        waits = []
        while not all(reply.done() for reply in sent):
            waits.append(server.http.get("/health").elapsed.total_seconds())
            time.sleep(0.02)
        assert all(reply.result().status_code != 500 for reply in sent)
    return f"/health beside {len(bodies)} of the heaviest bodies: at most {max(waits):.2f} s"


def step() -> str:
    """The model does next to no work, so the time is that of Python and messaging."""
    with serve(folder_of("minimal"), "--threads", 1) as server:
        server.complete(prompt=[5])
        began = time.perf_counter()
        for _ in range(10):
            server.complete(prompt=[5], max_tokens=200, ignore_eos=True)
    return f"a whole step of a minimal model: {(time.perf_counter() - began) / 2:.2f} ms"


def queue() -> str:
    micros = []
    for waiting in (100, 1000, 10_000):
        config = SchedulerConfig(
            cache=CacheShape(8 * waiting, 16, 8192 if waiting > 100 else 4096),
            vocab_size=49152,
            max_sequences=16,
            step_tokens=256,
            balance_rows=10,
        )
        scheduler, token = Scheduler(config), Drawn(5, 0.0, 1, [], [])

        def refill(scheduler: Scheduler = scheduler, waiting: int = waiting) -> None:
            while len(scheduler.waiting) < waiting:
                prompt = random.choices(TOKENS, k=100)
                scheduler.add(Request(prompt, GREEDY, random.randint(1, 8)))

        seconds = []
        for _ in range(waiting + 2000):  # long enough to fill the prefix cache too
            refill()
            began = time.perf_counter()
            for work in scheduler.schedule():
                scheduler.commit(work, [token] * len(work.draws))
            scheduler.take_updates()
            seconds.append(time.perf_counter() - began)
        micros.append(statistics.median(seconds[-2000:]) * 1e6)
    listed = ", ".join(f"{time:.0f}" for time in micros)
    return f"scheduling a step with 100, 1,000 and 10,000 waiting: {listed} microseconds"


MEASURES = {f.__name__: f for f in (start, idle, restart, pause, health, step, queue, freeze)}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASURES:
        print("RESULT", MEASURES[name](), flush=True)
