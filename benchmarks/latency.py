"""Start-up, idle cost, recovery, and the pauses that load causes.

python -m benchmarks.latency [start idle restart pause greedy step queue freeze]
python -m benchmarks.latency greedy 'wide prompts'    # one case of benchmarks/greedy.py
"""

import gc
import itertools
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.greedy import CASES, CHAT, EMBED, Greed, chat_of_images, greedy_client
from benchmarks.models import REAL, folder_of
from benchmarks.serving import Server, serve
from benchmarks.workloads import TOKENS
from stanchion.core.config import SchedulerConfig
from stanchion.core.scheduler import Scheduler
from stanchion.types.cache import CacheGroup, CacheShape
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Drawn

MODEL = REAL["135M"]
GREEDY_FLAGS = ("--threads", 1, "--kv-cache-memory-bytes", "1G")
LEAVING_SECONDS = 0.5
GREEDY_ROW = "a small request {:.2f} s, /health {:.2f} s, the server's process {:.0f} MB"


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


def greedy() -> str:
    """Each case has a new server, so that the peak of memory is its own."""
    rows = {}
    for name in [name for name in CASES if name in sys.argv] or CASES:
        with server_for(CASES[name]) as server:
            rows[name] = *waits_beside(server, CASES[name]), server.peak_bytes() / 1e6
        print(f"RESULT {name}:", GREEDY_ROW.format(*rows[name]), flush=True)
    worst = map(max, zip(*rows.values(), strict=True))
    return f"beside the worst of {len(rows)} greedy clients: {GREEDY_ROW.format(*worst)}"


@contextmanager
def server_for(greed: Greed) -> Iterator[Server]:
    runner = "pooling" if greed.path == EMBED else "auto"
    with TemporaryDirectory() as scratch:
        if greed.shows_images:
            from tests.support.vision import make_vision_checkpoint  # transformers loads slowly

            model = make_vision_checkpoint("idefics3", Path(scratch))
        else:
            model = folder_of("tiny-dual-chunk")
        with serve(model, *GREEDY_FLAGS, "--runner", runner) as server:
            yield server


def waits_beside(server: Server, greed: Greed) -> list[float]:
    """The longest of a small request and of /health, from its arrival until after it has left."""
    if greed.path == EMBED:
        small = partial(server.ok, EMBED, input="The ferry")
    elif greed.shows_images:
        small = partial(server.ok, CHAT, **chat_of_images(1, 64))
    else:
        small = partial(server.complete, max_tokens=2)
    small()
    gc.freeze()  # or thousands of sockets would set off a long collection in this process
    asks, done = (small, lambda: server.http.get("/health").raise_for_status()), threading.Event()
    with ThreadPoolExecutor(len(asks)) as pool:
        try:
            with greedy_client(server, greed):
                waits = [pool.submit(longest_wait, ask, done) for ask in asks]
                time.sleep(greed.seconds)
            time.sleep(LEAVING_SECONDS)
        finally:
            done.set()
    return [wait.result() for wait in waits]


def longest_wait(ask: Callable[[], object], done: threading.Event) -> float:
    longest = 0.0
    while not done.wait(0.02):
        began = time.perf_counter()
        ask()
        longest = max(longest, time.perf_counter() - began)
    return longest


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
            cache=CacheShape((CacheGroup(16, 1),), (8 * waiting,), 8192 if waiting > 100 else 4096),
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
            scheduler.commit(scheduler.schedule(), repeat(token))
            scheduler.take_updates()
            seconds.append(time.perf_counter() - began)
        micros.append(statistics.median(seconds[-2000:]) * 1e6)
    listed = ", ".join(f"{time:.0f}" for time in micros)
    return f"scheduling a step with 100, 1,000 and 10,000 waiting: {listed} microseconds"


MEASURES = {f.__name__: f for f in (start, idle, restart, pause, greedy, step, queue, freeze)}

if __name__ == "__main__":
    for name in [name for name in sys.argv[1:] if name not in CASES] or MEASURES:
        print("RESULT", MEASURES[name](), flush=True)
