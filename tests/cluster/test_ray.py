"""Placement, and a real cluster of two nodes that loses first one and then the other."""

import os
import subprocess
from contextlib import suppress

import psutil
import pytest

import stanchion
from stanchion.cluster.group import Place
from stanchion.cluster.ray import driver_environment
from stanchion.cluster.ray.actor import visible_devices
from stanchion.cluster.ray.placement import (
    Neighbours,
    Node,
    choose_device,
    spread,
    stage_bundle,
    stage_ranks,
)
from stanchion.types.errors import StartupError
from stanchion.types.worker import Grid, WorkerConfig
from tests.support.ray_cluster import two_nodes
from tests.support.server import SERVE, eventually, has_ended, serve
from tests.support.traffic import LONG, streamed, whole

RAY = ("--distributed-executor-backend=ray", "--pipeline-parallel-size=2")


def nodes_with(*resources):
    return [Node(f"{n + 1:056x}", "abc"[n], own) for n, own in enumerate(resources)]


GPU_NODES = nodes_with({"CPU": 64, "GPU": 8}, {"CPU": 64, "GPU": 6}, {"CPU": 4})


def refusal(model, environment, *flags, cwd=None):
    command = [*SERVE, model, "--port=0", *RAY, *flags]
    env = os.environ | environment
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env, cwd=cwd)
    assert ended.returncode != 0
    return ended.stderr.splitlines()[-1]


def busiest_killer(*nodes):
    """Ends the rank that gets a stream, of one on each node. An idle one wakes a few times too."""
    ranks = [node.ranks()[0] for node in nodes]
    enough = {rank: rank.num_ctx_switches().voluntary + 20 for rank in ranks}

    def busy():
        return [rank for rank in ranks if rank.num_ctx_switches().voluntary > enough[rank]]

    return lambda: eventually(busy)[0].kill()


def test_a_cluster_serves_until_its_last_node_is_lost(tiny, server, tmp_path):
    with two_nodes() as (head, other, environment):
        assert "needs 2 GPUs" in refusal(tiny, environment, "--device=cuda")
        assert "ray get-auth-token" in refusal(tiny, environment | {"HOME": str(tmp_path)})
        replicas = ("-dp=2", "-dpb=ray", "--threads=1", "--kv-cache-memory-bytes=16M")
        with serve(tiny, *replicas, env=environment) as fleet:
            assert (len(head.ranks()), len(other.ranks())) == (1, 1)
            moved = streamed(fleet, LONG | {"max_tokens": 600}, busiest_killer(head, other))
            assert moved == whole(server, LONG | {"max_tokens": 600})
            assert fleet.metric("stanchion:streams_moved_total") == 1
        eventually(lambda: not head.ranks() + other.ranks())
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


def test_a_cluster_that_is_set_up_wrongly_is_refused_with_the_cause(tiny, tmp_path):
    with two_nodes() as (_, _, environment):
        # To the nodes, this path is another folder.
        missing = refusal("/proc/self/cwd", environment, cwd=tiny)
        assert "on Ray node 127.0.0.1: the checkpoint's file" in missing

        (release := tmp_path / "stanchion-0.0.1.dist-info").mkdir()
        (release / "METADATA").write_text("Name: stanchion\nVersion: 0.0.1\n")
        mixed = refusal(tiny, environment | {"PYTHONPATH": str(tmp_path)})
        assert f"127.0.0.1 has Stanchion {stanchion.__version__}, and the server has 0.0.1" in mixed

        url = f"http://{environment['RAY_ADDRESS']}"  # Ray explains this one in several lines
        assert "Invalid Ray address" in refusal(tiny, environment | {"RAY_ADDRESS": url})

        unjoined = refusal(tiny, environment | {"RAY_ADDRESS": ""}, "--device=cuda", "-tp=64")
        assert "set RAY_ADDRESS to join" in unjoined


def test_a_private_rays_ranks_end_at_a_restart_and_with_the_server(tiny):
    """They hold the memory that the next ones need, and by themselves leave after a minute."""

    def ranks():
        return [each for each in server.workers() if "stanchion.worker" in each.cmdline()]

    with serve(tiny, *RAY, env={"RAY_ADDRESS": ""}) as server:
        started = server.workers()
        try:
            ranks()[0].kill()
            eventually(lambda: "is back" in server.log(), 120)
            assert all(map(has_ended, started))
            started, second_ranks = server.workers(), ranks()
            server.process.kill()
            eventually(lambda: all(map(has_ended, second_ranks)), 45)
        finally:
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def test_an_address_without_a_port_is_refused(tiny):
    assert "it must be HOST:PORT" in refusal(tiny, {"RAY_ADDRESS": "127.0.0.1"})


@pytest.mark.parametrize(
    "settings, nodes, device",
    [
        ({}, GPU_NODES, "cuda"),
        ({}, nodes_with({"CPU": 1}, {"NPU": 8}), "npu"),
        ({}, nodes_with({"CPU": 1}), "cpu"),
        ({"backend": "native"}, GPU_NODES, "cpu"),
        ({"device": "cpu"}, GPU_NODES, "cpu"),
    ],
)
def test_the_device_defaults_to_the_best_in_the_cluster(settings, nodes, device):
    assert choose_device(WorkerConfig(None, "auto", None, **settings), nodes) == device


def test_a_tensor_group_must_fit_on_one_node():
    assert stage_bundle(Grid(4, 3), "cuda", GPU_NODES) == {"GPU": 4}
    with pytest.raises(StartupError, match=r"needs 14 GPUs, with each 7 on one node.* 8, 6, 0"):
        stage_bundle(Grid(7, 2), "cuda", GPU_NODES)


def test_a_stage_shows_its_ranks_only_the_devices_that_it_reserved():
    reserved = {"GPU": ["2", "3"], "NPU": [], "TPU": []}
    assert visible_devices(reserved) == {"CUDA_VISIBLE_DEVICES": "2,3"}


def test_ranks_know_their_device_and_their_place_on_their_host():
    stages = stage_ranks(Grid(2, 3), ["a", "b", "a"], ("a", 1), Neighbours())
    places = [(r.index, r.device_index, r.host_index, r.host_ranks) for s in stages for r in s]
    assert places[:2] + places[4:] == [(0, 0, 0, 4), (1, 1, 1, 4), (4, 0, 2, 4), (5, 1, 3, 4)]
    assert places[2:4] == [(2, 0, 0, 2), (3, 1, 1, 2)]


def test_the_stages_of_all_replicas_take_the_cpu_nodes_in_turn_and_share_them():
    nodes, places = nodes_with({"CPU": 4}, {}, {"CPU": 4}), []
    for place in Place.every(Grid(1, 1), 3):
        (options,), neighbours = spread(place, nodes)
        (host,) = (n.address for n in nodes if n.id == options["scheduling_strategy"].node_id)
        ((rank,),) = stage_ranks(place.grid, [host], (host, 1), neighbours)
        places.append((host, rank.host_index, rank.host_ranks))
    assert places == [("a", 0, 2), ("c", 0, 1), ("a", 1, 2)]


def test_replicas_on_private_rays_see_different_devices(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    environments = map(driver_environment, Place.every(Grid(2, 1), 2))
    assert [each["CUDA_VISIBLE_DEVICES"] for each in environments] == ["4,5", "6,7"]
