"""What keeps each turn of the event loop short, however many requests are open."""

import asyncio
import gc
import mmap
import re
import signal
import sys
import weakref
from contextlib import closing

import pytest

from stanchion.server.heap import OPEN_BLOCKS, OPEN_BYTES, SPARE_BLOCKS, SPARE_BYTES, Heap
from stanchion.server.pacer import CALLS_IN_A_TURN, Pacer
from tests.support import templates
from tests.support.garbage import uncollected
from tests.support.server import eventually, serve

CHAT = "/v1/chat/completions"
TALK = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
UNCOLLECTED = """
import gc, signal, sys
from stanchion.cli.main import main
KINDS = "Answer", "Connection", "Exchange", "Job", "Reply", "ReplyReader", "RequestResponseCycle"
def report(*_):
    print("ALIVE", sum(type(each).__name__ in KINDS for each in gc.get_objects()), flush=True)
signal.signal(signal.SIGUSR1, report)
gc.disable()
gc.collect = lambda: 0
sys.exit(main())
"""


def test_a_burst_is_spread_over_turns_in_order():
    async def check():
        pacer, called, counts = Pacer(), [], [0]
        for _ in range(2):  # it starts again once it has run dry
            for number in range(1000):
                pacer.call(lambda number=number: called.append(number))
            while len(called) < 1000:
                await asyncio.sleep(0)
                assert len(called) - counts[-1] <= CALLS_IN_A_TURN
                counts.append(len(called))
            assert called == list(range(1000))
            called.clear()

    asyncio.run(check())


def fresh_memory(size):
    """From the system: malloc may hand out what earlier tests left resident."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


@pytest.mark.parametrize(
    ("contents", "crowd"),
    [
        (lambda: [object() for _ in range(3 * SPARE_BLOCKS)], 3 * SPARE_BLOCKS // OPEN_BLOCKS),
        pytest.param(
            lambda: fresh_memory(2 * SPARE_BYTES),
            2 * SPARE_BYTES // OPEN_BYTES,
            marks=pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
        ),
    ],
    ids=["many", "large"],
)
def test_garbage_is_collected_once_what_is_open_has_twice_not_explained_it(contents, crowd):
    class Cycle:
        def __init__(self):
            self.own, self.contents = self, contents()

    gc.collect()
    with uncollected():
        open_counts = [crowd, crowd, 0, crowd, 0, 0]
        heap, garbage = Heap(iter(open_counts).__next__), weakref.ref(Cycle())
        for _ in open_counts[:-1]:
            heap.collect_if_grown()
            assert garbage()
        heap.collect_if_grown()
        assert not garbage()


def test_requests_are_freed_without_a_collection_however_they_end(tiny):
    def alive():
        before = len(server.log())
        server.process.send_signal(signal.SIGUSR1)
        return int(eventually(lambda: re.search(r"ALIVE (\d+)\n", server.log()[before:]))[1])

    flags = "--chat-template", templates.QWEN3, "--reasoning-parser", "qwen3", "--threads", 1
    flags += "--request-memory-bytes", "32M"
    with serve(tiny, *flags, command=(sys.executable, "-c", UNCOLLECTED, "serve")) as server:
        server.http.headers["Connection"] = "close"
        for is_stream in False, True:
            with closing(server.send(CHAT, **TALK, n=300, stream=is_stream)):
                eventually(lambda: server.metric("vllm:num_requests_running"))
                assert alive() > 300
            for fields, status in ({}, 200), ({"n": 0}, 400), ({"guided_regex": "["}, 400):
                reply = server.post(CHAT, **TALK, **fields, max_tokens=3, stream=is_stream)
                assert reply.status_code == status
        # This one outgrows the budget unread, so its error is never worded.
        before = server.metric("vllm:request_success_total")
        with closing(server.send(CHAT, **TALK, n=256, stream=True, logprobs=True, top_logprobs=20)):
            eventually(lambda: server.metric("vllm:request_success_total") == before + 256)
            assert server.metric("vllm:generation_tokens_total") < 256 * 500
        eventually(lambda: alive() == 0, 20)
