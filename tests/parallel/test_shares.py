"""Who gets which layers, heads and columns, and what the ranks report together."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stanchion.cluster.merge import merge_devices, merge_reports
from stanchion.models import build_model
from stanchion.types.config import Device, EngineConfig, Grid, Rank
from stanchion.types.errors import StartupError
from stanchion.worker import wire
from stanchion.worker.cores import own_cpus
from stanchion.worker.sharding import split_heads
from stanchion.worker.stages import balanced_ends, stage_layers
from tests.support.offline import Offline

SMOLLM2_135M = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
}


def device(**fields):
    defaults = {"backend": "native", "description": "", "weight_bytes": 5, "rank_bytes": (5,)}
    sizes = {"cache_bytes_per_token": 1, "cache_bytes": 1, "step_tokens": 1, "balance_rows": 1}
    return Device(**defaults | sizes | fields)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 40))
def test_a_rank_has_whole_kv_groups_or_a_part_of_one(kv_heads, group, ranks):
    shares = split_heads(kv_heads * group, kv_heads, ranks)
    assert len(shares) == ranks
    assert [head for share in shares for head in share] == list(range(kv_heads * group))
    for share in shares:
        groups = {head // group for head in share}
        assert len(groups) <= 1 or len(share) == len(groups) * group


@given(st.lists(st.integers(1, 50), min_size=1, max_size=7), st.integers(1, 5))
def test_no_other_split_has_a_faster_slowest_stage(costs, stages):
    def slowest(ends):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *ends]))

    ends = balanced_ends(costs, stages)
    assert len(ends) == stages and ends == sorted(ends) and ends.count(len(costs)) == 1
    cuts = itertools.combinations_with_replacement(range(len(costs)), stages - 1)
    assert slowest(ends) == min(slowest([*cut, len(costs)]) for cut in cuts)


def test_the_stage_with_the_head_gets_fewer_layers():
    model = build_model(SMOLLM2_135M)
    assert stage_layers(model, 2) == [range(18), range(18, 30)]
    assert list(map(len, stage_layers(model, 3))) == [12, 12, 6]


@pytest.mark.parametrize("name", ["llama-tied-float16", "qwen3-moe", "awq-64-deepseek"])
def test_tensor_ranks_hold_only_their_shares(family, name):
    folder, _ = family(name)
    whole, split = Offline(folder).device, Offline(folder, grid=Grid(2, 1)).device
    assert max(split.rank_bytes) < 0.7 * whole.weight_bytes


def test_the_ranks_of_a_host_share_its_cores_and_memory(tiny, monkeypatch):
    monkeypatch.setattr("stanchion.ops.host.available_cores", lambda: 6)
    monkeypatch.setattr("stanchion.ops.host.available_memory", lambda: 6 << 20)
    whole, split = (Offline(tiny, threads=None, grid=grid).device for grid in (None, Grid(2, 1)))
    assert (whole.description[:9], split.description[:9]) == ("6 threads", "3 threads")
    assert 2 * split.cache_bytes == whole.cache_bytes
    assert 2 * split.cache_bytes_per_token == whole.cache_bytes_per_token


def test_a_rank_keeps_to_cores_of_its_own_if_there_are_enough():
    cores = [[core, core + 5] for core in range(5)]
    ranks = [Rank(host_ranks=2, host_index=index) for index in range(2)]
    assert [own_cpus(cores, rank, threads=2) for rank in ranks] == [[0, 5, 1, 6], [2, 7, 3, 8]]
    assert own_cpus(cores, ranks[0], threads=3) == []


def test_the_most_crowded_rank_limits_the_cache():
    merged = merge_devices(
        [
            device(cache_bytes_per_token=10, cache_bytes=1000),
            device(cache_bytes_per_token=4, cache_bytes=200),
            device(cache_bytes_per_token=0, cache_bytes=0),
        ]
    )
    assert merged.cache_bytes // merged.cache_bytes_per_token == 50
    assert (merged.weight_bytes, merged.rank_bytes) == (15, (5, 5, 5))


def test_a_step_is_answered_by_the_last_rank_once_all_have_run_it():
    heard = []
    first, last = merge_reports(2, heard.append)
    last(wire.Executed(["a"]))
    last(wire.Executed(["b"]))
    first(wire.Working())
    first(wire.Executed([]))
    assert heard == [wire.Working(), wire.Executed(["a"])]


def test_ranks_on_different_back_ends_are_refused():
    heard = []
    first, last = merge_reports(2, heard.append)
    first(wire.Loaded(device()))
    last(wire.Loaded(device(backend="triton", kind="cuda")))
    assert "(native on cpu, triton on cuda)" in heard[0].reason


def test_one_process_cannot_hold_a_split_model():
    with pytest.raises(StartupError, match="mp or ray for a split model"):
        EngineConfig(model="", tensor_parallel_size=2, distributed_executor_backend="uni")
