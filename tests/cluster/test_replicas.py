"""Replicas as real processes."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from stanchion.cluster.group import Place
from stanchion.cluster.process import WorkerProcess, local_ranks
from stanchion.engine.admission import Options
from stanchion.engine.launch import launch
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError, UnavailableError
from stanchion.types.sampling import SamplingParams
from stanchion.types.worker import Grid
from stanchion.worker import wire
from tests.server.test_faults import serve_faulty
from tests.support import faulty
from tests.support.server import eventually, serve
from tests.support.tiny import STORY, token_ids
from tests.support.traffic import LONG, MIXED, whole

UP, RESTARTS = "stanchion:replica_up", "stanchion:worker_restarts_total"
FLAGS = ("-dp", 3, "--threads", 1, "--kv-cache-memory-bytes", "16M", "--max-num-batched-tokens", 32)


@pytest.fixture(scope="module")
def three(tiny, tmp_path_factory):
    with serve_faulty(tiny, tmp_path_factory.mktemp("cues"), *FLAGS) as running:
        yield running


def by_replica(server, name):
    found = re.findall(rf'^{name}{{engine="(\d+)".* (\S+)$', server.http.get("/metrics").text, re.M)
    return [float(value) for _, value in sorted(found)]


def test_streams_go_on_with_the_same_bits_before_their_replicas_are_back(three, server):
    scored = {"prompt": STORY * 4, "prompt_logprobs": 1, "n": 3, "presence_penalty": 0.5}
    requests = [request | {"max_tokens": 120} for request in (*MIXED, LONG | scored)]
    (three.cues / "loading").touch()  # no replacement gets as far as serving
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = [pool.submit(three.complete, **request) for request in requests]
        eventually(lambda: three.metric("vllm:time_to_first_token_seconds_count") == len(MIXED) + 3)
        for worker in three.workers()[:2]:
            worker.kill()
        for reply, request in zip(replies, requests, strict=True):
            assert reply.result()["choices"] == server.complete(**request)["choices"]
    assert (three.metric(UP), three.status("/ready")) == (1, 200)
    assert three.metric("stanchion:streams_moved_total") > 0
    (three.cues / "loading").unlink()
    eventually(lambda: three.metric(UP) == 3)


def test_a_request_that_crashes_workers_is_stopped_before_it_visits_them_all(three, server):
    before = by_replica(three, RESTARTS)
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(whole, three, LONG)
        reply = three.try_complete(prompt=faulty.CRASH)
        assert neighbour.result() == whole(server, LONG)
    assert reply.status_code == 500 and "signal 11" in reply.text
    after = by_replica(three, RESTARTS)
    assert sorted(new - old for old, new in zip(before, after, strict=True)) == [0, 1, 2]


def test_split_replicas_restore_each_others_pages_from_one_folder(tiny, server, tmp_path):
    flags = "-dp", 2, "-tp", 2, "--threads", 1, "--kv-cache-memory-bytes", "16M"
    with serve(tiny, *flags, "--kv-cache-dir", tmp_path) as split:
        split.complete(prompt=token_ids(200))
        eventually(lambda: len(list(tmp_path.glob("*/*/" + "?" * 64))) >= 2 * 12)
        # The prefix is too small a part of this prompt to draw it, and idle replicas take turns.
        longer = {"prompt": [*token_ids(200), *token_ids(700, 1)], "logprobs": 1}
        assert split.choice(**longer) == server.choice(**longer)
        assert by_replica(split, "vllm:external_prefix_cache_hits_total") == [0, 192]


def test_no_two_ranks_of_any_replicas_have_one_device_or_share_of_the_cores():
    ranks = [rank for place in Place.every(Grid(2, 2), 3) for rank in local_ranks(place)]
    assert [rank.index for rank in ranks] == 3 * [0, 1, 2, 3]
    assert [(r.device_index, r.host_index, r.host_ranks) for r in ranks] == [
        (n, n, 12) for n in range(12)
    ]


def test_replicas_with_different_back_ends_are_refused(tiny):
    class Odd(WorkerProcess):
        async def receive(self):
            return wire.Loaded(replace((await super().receive()).device, backend="torch"))

    config = EngineConfig(model=str(tiny), threads=1, data_parallel_size=2)
    with pytest.raises(StartupError, match="replicas chose different back ends"):
        asyncio.run(launch(config, [WorkerProcess(), Odd()]))


def test_sleep_ends_the_workers_and_a_reply_goes_on_after_it_with_the_same_bits(tiny):
    def children():
        return set(psutil.Process().children())

    async def check(engine, others):
        def submit():
            params = SamplingParams(n=4, seed=1, max_tokens=200, ignore_eos=True, logprobs=1)
            jobs = engine.admission.admit([STORY], params, Options())
            return engine.submit(jobs, lambda unread: None, None)

        async def tokens(reply):
            await reply.finished()
            return [list(choice.tokens) for choice in reply.choices()]

        wanted = await tokens(submit())
        await engine.reset_prefix_cache()
        reply = submit()
        while reply.generated < 20:
            await asyncio.sleep(0)
        await engine.sleep()
        assert engine.unfinished and children() == others
        with pytest.raises(UnavailableError, match="asleep"):
            submit()
        await engine.wake_up()
        assert await tokens(reply) == wanted
        assert reply.choices()[0].cached_tokens == 0
        assert not any(replica.stats.worker_restarts for replica in engine.status().replicas)

    async def run():
        others = children()
        engine = await launch(EngineConfig(model=str(tiny), threads=1, data_parallel_size=2))
        try:
            await check(engine, others)
        finally:
            await engine.stop()

    asyncio.run(run())
