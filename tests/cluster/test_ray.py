"""Placement, and a real cluster of two nodes that loses first one and then the other."""

import os
import subprocess

import pytest

from stanchion.cluster.ray.placement import choose_device, stage_bundle, stage_ranks
from stanchion.types.config import Grid, WorkerConfig
from stanchion.types.errors import StartupError
from tests.support.ray_cluster import two_nodes
from tests.support.server import SERVE, serve
from tests.support.traffic import LONG, streamed, whole

RAY = ("--distributed-executor-backend=ray", "--pipeline-parallel-size=2")
GPU_NODES = [{"CPU": 64, "GPU": 8}, {"CPU": 64, "GPU": 6}, {"CPU": 4}]


def refusal(model, environment, *flags):
    command = [*SERVE, model, "--port=0", *RAY, *flags]
    env = os.environ | environment
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    assert ended.returncode != 0
    return ended.stderr.splitlines()[-1]


def test_a_cluster_serves_until_its_last_node_is_lost(tiny, server):
    with two_nodes() as (head, other, environment):
        assert "needs 2 GPUs" in refusal(tiny, environment, "--device=cuda")
        with serve(tiny, *RAY, env=environment) as split:
            assert (len(head.ranks()), len(other.ranks())) == (1, 1)
            request = LONG | {"max_tokens": 600}

            def kill_mid_stream(node):
                node.ranks()[0].suspend()
                assert split.metric("vllm:num_requests_running") == 1
                node.kill()

            assert streamed(split, request, lambda: kill_mid_stream(other)) == whole(
                server, request
            )
            assert split.metric("stanchion:worker_restarts_total") >= 1
            assert len(head.ranks()) == 2

            events = split.stream(**request)
            next(events)
            kill_mid_stream(head)
            assert list(events)[-1]["error"]["code"] == 503
            assert split.status("/health") == 503
            assert split.process.wait(60) == 1
            assert "no Ray cluster answers at RAY_ADDRESS" in split.log()


def test_an_address_without_a_port_is_refused(tiny):
    assert "it must be HOST:PORT" in refusal(tiny, {"RAY_ADDRESS": "127.0.0.1"})


@pytest.mark.parametrize(
    "settings, nodes, device",
    [
        ({}, GPU_NODES, "cuda"),
        ({}, [{"CPU": 1}, {"NPU": 8}], "npu"),
        ({}, [{"CPU": 1}], "cpu"),
        ({"backend": "native"}, GPU_NODES, "cpu"),
        ({"device": "cpu"}, GPU_NODES, "cpu"),
    ],
)
def test_the_device_defaults_to_the_best_in_the_cluster(settings, nodes, device):
    assert choose_device(WorkerConfig("", "auto", None, **settings), nodes) == device


def test_a_tensor_group_must_fit_on_one_node():
    assert stage_bundle(Grid(4, 3), "cuda", GPU_NODES) == {"GPU": 4}
    with pytest.raises(StartupError, match=r"needs 14 GPUs, with each 7 on one node.* 8, 6, 0"):
        stage_bundle(Grid(7, 2), "cuda", GPU_NODES)


def test_ranks_know_their_device_and_their_place_on_their_host():
    stages = stage_ranks(Grid(2, 3), ["a", "b", "a"], ("a", 1))
    places = [(r.index, r.device_index, r.host_index, r.host_ranks) for s in stages for r in s]
    assert places[:2] + places[4:] == [(0, 0, 0, 4), (1, 1, 1, 4), (4, 0, 2, 4), (5, 1, 3, 4)]
    assert places[2:4] == [(2, 0, 0, 2), (3, 1, 1, 2)]
