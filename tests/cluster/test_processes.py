"""Two stages of two ranks each, as real processes over gloo."""

import ipaddress
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.support import faulty, faulty_ranks
from tests.support.server import NGRAM, SERVE, eventually, serve
from tests.support.traffic import LONG, MIXED, streamed, whole

GRID = ("--tensor-parallel-size", 2, "--pipeline-parallel-size", 2)
TIGHT = ("--max-num-batched-tokens", 24, "--num-gpu-blocks-override", 21, "--max-model-len", 336)
RESTARTS = "stanchion:worker_restarts_total"


@pytest.fixture(scope="module")
def split(tiny, tmp_path_factory):
    cues = tmp_path_factory.mktemp("cues")
    (cues / "slow").touch()  # so that requests are still running when a fault comes
    flags, env = (*GRID, *NGRAM, *TIGHT, "--served-model-name", "tiny"), {"FAULT_CUES": str(cues)}
    with serve(tiny, *flags, command=faulty_ranks.SERVE, env=env) as running:
        yield running


@contextmanager
def restarts(split, count):
    before, old = split.metric(RESTARTS), split.workers()
    yield
    assert split.metric(RESTARTS) - before == count
    assert len(split.workers()) == 4
    assert not any(rank.is_running() for rank in old)


def test_every_feature_at_once_changes_no_bit(split, server):
    assert split.choices_at_once(2 * MIXED) == 2 * [server.choice(**request) for request in MIXED]
    for name in (
        "vllm:prefix_cache_hits_total",
        "vllm:num_preemptions_total",
        "vllm:spec_decode_num_accepted_tokens_total",
    ):
        assert split.metric(name) > 0
    assert split.metric(RESTARTS) == 0, split.log()


def test_the_metric_shows_each_rank_s_share(split, server):
    text = split.http.get("/metrics").text
    shares = dict(re.findall(r'stanchion:weight_bytes\{.*rank="(\d+)".*\} (\S+)', text))
    assert list(shares) == ["0", "1", "2", "3"]
    assert max(map(float, shares.values())) < 0.4 * server.metric("stanchion:weight_bytes")


def test_ranks_use_loopback_alone(split):
    sockets = [socket for rank in split.workers() for socket in rank.net_connections("inet")]
    assert any(socket.status == psutil.CONN_LISTEN for socket in sockets)
    for socket in sockets:
        assert ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:")).is_loopback


def test_only_the_ranks_of_a_split_model_load_pytorch(split, server):
    def has_pytorch(process):
        return any("libtorch" in area.path for area in process.memory_maps())

    assert all(map(has_pytorch, split.workers()))
    others = [psutil.Process(split.process.pid), *server.workers()]
    assert not any(map(has_pytorch, others))


@pytest.mark.parametrize(
    "rank, blow, cause",
    [(0, signal.SIGKILL, "rank 0 was ended by signal 9"), (3, signal.SIGSTOP, "no progress")],
    ids=["killed", "frozen"],
)
def test_a_stream_goes_on_with_the_same_bits_after_a_rank_is_lost(split, server, rank, blow, cause):
    victim = sorted(split.workers(), key=lambda worker: (worker.create_time(), worker.pid))[rank]
    with restarts(split, 1):
        assert streamed(split, LONG, lambda: victim.send_signal(blow)) == whole(server, LONG)
    assert cause in split.log()


def test_a_request_that_makes_one_rank_raise_fails_alone(split, server):
    with restarts(split, 3), ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(whole, split, LONG)
        eventually(lambda: split.metric("vllm:num_requests_running"))
        reply = split.try_complete(prompt=faulty.RAISE)
        assert neighbour.result() == whole(server, LONG)
    assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
    assert "rank 1 raised ZeroDivisionError: on cue" in reply.json()["error"]["message"]


def test_a_rank_that_cannot_load_names_the_cause(tiny):
    command = [*SERVE, tiny, "--port=0", "--tensor-parallel-size=2", "--quantization=awq"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode != 0
    assert "the checkpoint is not quantised" in ended.stderr.splitlines()[-1]
    assert "Traceback" not in ended.stderr
